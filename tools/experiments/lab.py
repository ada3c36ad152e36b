"""Trains the runs that experiments ask for, once each, and formats their figures."""

import hashlib
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Line = dict[str, Any]


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: list[Line]
    cpu_s: float  # of the whole command, with its evaluations and its checkpoint

    @property
    def last(self) -> Line:
        return self.metrics[-1]


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fingerprint(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Lab:
    program: Path
    folder: Path
    seeds: Sequence[int]

    def file(self, suffix: str, content: bytes) -> Path:
        """A file that is named after its content, so that runs which read it are too."""
        path = self.folder / "inputs" / (hashlib.sha256(content).hexdigest()[:12] + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_bytes() != content:
            path.write_bytes(content)
        return path

    def runs(self, config: str, *overrides: str) -> list[Run]:
        """One run of the configuration's text for each seed."""
        return [self.run(config, *overrides, f"seed={seed}") for seed in self.seeds]

    def run(self, config: str, *overrides: str) -> Run:
        folder = self.folder / fingerprint(config, *overrides)
        timing = folder / "cpu_seconds"
        if not timing.exists():
            print("training", folder.name, *overrides, file=sys.stderr, flush=True)
            # A run that was cut short starts again, so that its time is that of all its steps.
            shutil.rmtree(folder, ignore_errors=True)
            config_file = self.file(".txtpb", config.encode())
            before = children_cpu_s()
            self.moiety("train", str(config_file), *overrides, f"output={folder}")
            if (folder / "status").read_text().strip() != "finished":
                sys.exit(f"{folder} was stopped before its end")
            timing.write_text(str(children_cpu_s() - before))
        lines = (folder / "metrics.jsonl").read_text().splitlines()
        return Run(folder, [json.loads(line) for line in lines], float(timing.read_text()))

    def evaluate(self, run: Run, *overrides: str) -> Line:
        """What `moiety eval` prints."""
        path = run.folder / f"eval-{fingerprint(*overrides)}.json"
        if not path.exists():
            path.write_text(self.moiety("eval", str(run.folder), *overrides))
        figures: Line = json.loads(path.read_text())
        return figures

    def moiety(self, *arguments: str) -> str:
        """Runs on one core, so that CPU time measures work and not waiting threads."""
        core = max(os.sched_getaffinity(0))
        command = ["taskset", "-c", str(core), str(self.program), *arguments]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"failed: {' '.join(command)}\n{result.stderr}")
        return result.stdout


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
