"""Runs the jobs on all cores, and writes their results in order."""

import ctypes
import multiprocessing
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from .chats import Chats
from .encoder import Encoder
from .errors import InputError
from .inputs import Job, Layout, read_jobs
from .outputs import Output
from .tally import Tally
from .worker import TUNING_FORMS, Encoded, Form, NeedsRowsError, Worker, form_of, parsed

JOBS_PER_WORKER = 4
PR_SET_PDEATHSIG = 1

own_worker: Worker  # in a worker's process


def start_worker(worker: Worker) -> None:
    global own_worker
    own_worker = worker
    # The main process handles requests to stop, and takes its workers along if it is killed.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def run_job(job: Job) -> Encoded:
    return own_worker.encode(job)


def in_order(pool: ProcessPoolExecutor, jobs: Iterable[Job], window: int) -> Iterator[Encoded]:
    """Unlike `pool.map`, this reads only a window of jobs ahead."""
    running: deque[Future[Encoded]] = deque()
    for job in jobs:
        running.append(pool.submit(run_job, job))
        if len(running) >= window:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


@contextmanager
def progress_bar(size: int) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm  # slow to load

    tqdm.monitor_interval = 0  # its thread would make forking unsafe
    with tqdm(total=size, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update


def first_form(job: Job, layout: Layout) -> Form:
    """That of the first row which has any text."""
    for _, record in job.records:
        with suppress(InputError):
            row = parsed(record)
            form = form_of(row, layout)
            if (
                not isinstance(row, dict)
                or form in TUNING_FORMS
                or {layout.text_field, layout.prompt_field} & row.keys()
            ):
                return form
    return form_of({}, layout)


def convert(
    inputs: list[Path], layout: Layout, encoder: Encoder, output: Output, workers: int
) -> tuple[str, list[str]]:
    """Returns a line that says what it wrote, and notes on what it left out."""
    try:
        return convert_once(inputs, layout, encoder, output, workers)
    except NeedsRowsError:
        return convert_once(inputs, replace(layout, rows=True), encoder, output, workers)


def convert_once(
    inputs: list[Path], layout: Layout, encoder: Encoder, output: Output, workers: int
) -> tuple[str, list[str]]:
    tally = Tally()
    with progress_bar(sum(path.stat().st_size for path in inputs)) as advance:
        jobs = read_jobs(inputs, layout, advance)
        first = next(jobs)
        form = first_form(first, layout)
        chats = Chats(encoder, layout.now)
        end_token = chats.stop_token({}) if form == Form.CONVERSATIONS else encoder.end_token
        worker = Worker(encoder, chats, layout, output.id_type, form, output.prefix.parent)
        # Forked workers share the tokenizer's memory.
        context = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(workers, context, start_worker, (worker,)) as pool:
            results = in_order(pool, chain([first], jobs), JOBS_PER_WORKER * workers)
            totals = output.write(tally.checked(results, inputs), form, encoder, end_token)
    counts = f"{totals.documents:,} rows"
    if form == Form.DOCUMENTS:
        counts = f"{totals.documents:,} documents, as {output.id_type}"
    elif form in (Form.ANSWERS, Form.CONVERSATIONS):
        counts += f", for data.sequence_length={totals.longest - 1} or more"
    names = " and ".join(map(str, output.paths(form)))
    line = f"wrote {names}: {totals.tokens:,} tokens in {counts}; vocabulary {encoder.vocabulary}"
    return line, tally.lines()
