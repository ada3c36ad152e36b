"""What the sections of the survey share: taking turns, and a peer that has its imports done."""

import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from compare import HERE, MOIETY, PEER_ENVIRONMENT

T = TypeVar("T")
Row = list[str]
PLAIN_ENVIRONMENT = dict(os.environ)


def as_peer(function: Callable[..., T], *arguments: Any) -> T:
    """Calls the function in a new process, forked from one that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["peer", "peer_commands"])
    os.environ.update(PEER_ENVIRONMENT, PYTHONPATH=str(HERE))
    try:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.environ.clear()
        os.environ.update(PLAIN_ENVIRONMENT)


def moiety(*arguments: object) -> str:
    command = [str(word) for word in (MOIETY, *arguments, "device=CPU")]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def seconds_of(action: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def in_turn(sides: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """The results of each side."""
    results = [[side() for side in sides] for _ in range(rounds)]
    return [list(column) for column in zip(*results, strict=True)]


def summary(values: Sequence[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(above) / statistics.median(below)
