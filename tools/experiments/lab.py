"""Trains the runs that experiments ask for, once each, and formats their figures."""

import hashlib
import json
import os
import queue
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Line = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: list[Line]
    cpu_s: float  # of the whole command, with its evaluations and its checkpoint

    @property
    def last(self) -> Line:
        return self.metrics[-1]


@dataclass(frozen=True)
class Finished:
    output: str
    cpu_s: float
    wall_s: float


def execute(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Finished:
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        with subprocess.Popen(command, stdout=output, stderr=errors, env=environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status != 0:
            sys.exit(f"failed: {' '.join(command)}\n{errors.read()}")
        return Finished(output.read(), usage.ru_utime + usage.ru_stime, wall_s)


def fingerprint(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


class Lab:
    def __init__(self, program: Path, folder: Path, seeds: Sequence[int], jobs: int) -> None:
        self.program, self.folder, self.seeds = program, folder, seeds
        cores = sorted(os.sched_getaffinity(0))[-jobs:]
        self.jobs = len(cores)
        self.free_cores: queue.SimpleQueue[int] = queue.SimpleQueue()
        for core in cores:
            self.free_cores.put(core)
        self.writing = threading.Lock()

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Calls the function for as many items at once as there are cores to use."""
        with ThreadPoolExecutor(self.jobs) as pool:
            return list(pool.map(function, items))

    def kept(self, measure: Callable[[], Line], *key: str) -> Line:
        """What `measure` gave the first time that it was called with this key."""
        path = self.folder / f"{fingerprint(*key)}.json"
        if not path.exists():
            path.with_suffix(".part").write_text(json.dumps(measure()))
            path.with_suffix(".part").rename(path)
        figures: Line = json.loads(path.read_text())
        return figures

    def file(self, suffix: str, content: bytes) -> Path:
        """A file that is named after its content, so that runs which read it are too."""
        path = self.folder / "inputs" / (hashlib.sha256(content).hexdigest()[:12] + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.writing:
            if not path.exists() or path.read_bytes() != content:
                path.write_bytes(content)
        return path

    def runs(self, config: str, *overrides: str) -> list[Run]:
        """One run of the configuration's text for each seed."""
        return self.each(lambda seed: self.run(config, *overrides, f"seed={seed}"), self.seeds)

    def run(self, config: str, *overrides: str) -> Run:
        folder = self.folder / fingerprint(config, *overrides)
        timing = folder / "cpu_seconds"
        if not timing.exists():
            sys.stderr.write(" ".join(["training", folder.name, *overrides]) + "\n")
            # A run that was cut short starts again, so that its time is that of all its steps.
            shutil.rmtree(folder, ignore_errors=True)
            config_file = self.file(".txtpb", config.encode())
            done = self.moiety("train", str(config_file), *overrides, f"output={folder}")
            if (folder / "status").read_text().strip() != "finished":
                sys.exit(f"{folder} was stopped before its end")
            timing.write_text(str(done.cpu_s))
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return Run(folder, [json.loads(line) for line in lines], float(timing.read_text()))

    def evaluate(self, run: Run, *overrides: str) -> Line:
        """What `moiety eval` prints."""
        path = run.folder / f"eval-{fingerprint(*overrides)}.json"
        if not path.exists():
            path.write_text(self.moiety("eval", str(run.folder), *overrides).output)
        figures: Line = json.loads(path.read_text())
        return figures

    def moiety(self, *arguments: str) -> Finished:
        """Runs on one core, so that CPU time measures work and not waiting threads."""
        core = self.free_cores.get()
        try:
            return execute(["taskset", "-c", str(core), str(self.program), *arguments])
        finally:
            self.free_cores.put(core)


def summary(values: Iterable[float], digits: int = 3, unit: str = "") -> str:
    """The mean over seeds and its sample standard deviation."""
    numbers = list(values)
    deviation = f" ± {statistics.stdev(numbers):,.{digits}f}" if len(numbers) > 1 else ""
    return f"{statistics.fmean(numbers):,.{digits}f}{deviation}{unit}"


def percent(shares: Iterable[float]) -> str:
    return summary((100 * share for share in shares), 1, "%")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)
