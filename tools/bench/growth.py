"""moiety against itself: what ranks, losses, the batch, the context and time add."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from compare import Workload, moiety_command, time_moiety
from shapes import LONG, Shape, fine, workload_of
from side_by_side import Row, in_turn

HEADER = ["Comparison", "Ratio", "Method"]
FINE = Shape("", "cpu-fine", 8, 512, timed_steps=3)
SHALLOW = replace(FINE, batch=4, changes=fine(), timed_steps=5)
NO_LOSS = ("loss.balance=0",)
ROUTER_LOSSES = tuple(f"loss.{x}=0.01" for x in ("balance", "importance", "router_diversity", "z"))
TWO_RANKS = ("mpirun", "--oversubscribe", "--bind-to", "none", "-np", "2")
Side = Callable[[], float]


def step_seconds(
    shape: Shape, folder: Path, settings: Sequence[str] = (), launcher: Sequence[str] = ()
) -> float:
    rate = time_moiety(workload_of(shape, folder), settings, launcher).tokens_per_s
    return shape.batch * shape.length / rate


def compare_steps(name: str, method: str, above: Side, below: Side, rounds: int) -> Row:
    ratios = [a / b for a, b in zip(*in_turn([above, below], rounds), strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [name, f"**{statistics.median(ratios):.2f}** ({spread})", method]


def metrics_and_residence(work: Workload) -> tuple[list[dict[str, float]], list[int]]:
    """The lines of a run's metrics, and its resident pages every 50 ms from its first step on."""
    output = work.tokens.parent / f"run-{work.length}-{work.steps}"
    pages = []
    with subprocess.Popen(moiety_command(work, output), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if (output / "metrics.jsonl").exists():
                pages.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]))
            time.sleep(0.05)
    lines = (output / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines], pages


def memory_by_context(name: str, folder: Path) -> Row:
    peaks = []
    for length in (2048, 4096, 8192):
        work = workload_of(Shape("", "cpu-coarse", 1, length, LONG, timed_steps=0), folder)
        peaks.append(metrics_and_residence(work)[0][-1]["peak_memory_bytes"] / 1e6)
    growth = (peaks[2] - peaks[1]) / (peaks[1] - peaks[0])
    method = "The pool's peaks are {:.0f}, {:.0f} and {:.0f} MB. Linear is 2, quadratic 4"
    return [name, f"**{growth:.2f}**", method.format(*peaks)]


def memory_over_time(name: str, folder: Path) -> Row:
    tiny = fine(
        hidden_size=64, head_dim=16, moe_intermediate_size=32, num_experts=16, vocab_size=512
    )
    work = workload_of(Shape("", "cpu-fine", 2, 64, tiny, timed_steps=1998), folder)
    pages = metrics_and_residence(work)[1]
    early, late = (pages[len(pages) * tenths // 10] * 4096 / 1e6 for tenths in (1, 9))
    return [
        name,
        f"**{late / early:.3f}**",
        f"A small model has {early:.1f} and {late:.1f} MB resident",
    ]


def cases(folder: Path, rounds: int) -> Iterator[tuple[str, Callable[[], Row]]]:
    def step(shape: Shape, *settings: str, launcher: Sequence[str] = ()) -> Side:
        return partial(step_seconds, shape, folder, settings, launcher)

    shallow = "cpu-fine with 2 layers, 4 × 512"
    steps = {
        "A step on 2 ranks of one thread, to 1 rank of two": (
            "cpu-fine",
            step(FINE, "parallel.threads=1", launcher=TWO_RANKS),
            step(FINE, "parallel.threads=2"),
        ),
        "A step with the four router losses, to none": (
            shallow,
            step(SHALLOW, *ROUTER_LOSSES),
            step(SHALLOW, *NO_LOSS),
        ),
        "A step with `diversity`, to none": (
            shallow,
            step(SHALLOW, *NO_LOSS, "loss.diversity=0.01"),
            step(SHALLOW, *NO_LOSS),
        ),
        "A step of ten times the batch": (
            "cpu-fine with 2 layers, 20 × 512 and 2 × 512",
            step(replace(SHALLOW, batch=20, timed_steps=1)),
            step(replace(SHALLOW, batch=2)),
        ),
    }
    for name, (method, above, below) in steps.items():
        yield name, partial(compare_steps, name, method, above, below, rounds)
    name = "Memory added from 4,096 to 8,192 tokens, to that from 2,048 to 4,096"
    yield name, partial(memory_by_context, name, folder)
    name = "Memory near step 1,800, to that near step 200"
    yield name, partial(memory_over_time, name, folder)
