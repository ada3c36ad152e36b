#!/usr/bin/env python3
"""Shows that a change of the code leaves the step alone.

Two builds train the sweep's recipes, on one rank and in a random layout. Their logs, weights and
AdamW's moments, which hold every gradient, are compared, and so are the texts that they generate.
What the first build gives is kept in --records, so that it runs only once."""

import argparse
import json
import random
import shutil
import subprocess
import sys
from array import array
from pathlib import Path
from typing import Any

from inputs import write_inputs
from recipes import draw_layout, draw_layout_dependent
from sweep import ROOT, Fault, Trial

TOLERANCE = 1e-6
MEASURED = ("step_s", "tokens_per_s", "tflops", "comm_s", "exposed_comm_s", "peak_memory_bytes")


def numbers_in(value: Any, path: str = "") -> dict[str, float]:
    if isinstance(value, dict):
        parts = [(key, part) for key, part in value.items() if key not in MEASURED]
    elif isinstance(value, list):
        parts = [(str(index), part) for index, part in enumerate(value)]
    else:
        return {path: value or 0}
    return {k: v for key, part in parts for k, v in numbers_in(part, f"{path}/{key}").items()}


def figures_in(run: Path) -> dict[str, float]:
    lines = {log.name: log.read_text().splitlines() for log in run.glob("*.jsonl")}
    return numbers_in({name: [json.loads(line) for line in log] for name, log in lines.items()})


def values_in(file: Path) -> "array[float]":
    stored = file.read_bytes()
    return array("f", stored[8 + int.from_bytes(stored[:8], "little") :])


def gap_between(before: Path, after: Path) -> tuple[float, str]:
    """The largest difference, as a share of the figure or a file's largest value, and where."""
    old, new = figures_in(before), figures_in(after)
    if old.keys() != new.keys():
        return 1, f"the keys {sorted(old.keys() ^ new.keys())[:3]}"
    if (before / "sample").read_bytes() != (after / "sample").read_bytes():
        return 1, "the generated text"
    gaps = [(abs(new[key] - value) / max(abs(value), 1), key) for key, value in old.items()]
    for file in max(before.glob("checkpoints/step-*")).glob("*.safetensors"):
        ours, theirs = values_in(after / file.relative_to(before)), values_in(file)
        largest = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        gaps.append((largest / max(map(abs, theirs)), file.name))
    return max(gaps)


def record(program: Path, folder: Path, seed: int, precision: str, name: str) -> list[Path]:
    trial = Trial(program, folder, seed, precision, "CPU")
    layouts = {"alone": (1, {}), "spread": draw_layout(trial.chance)}
    trial.recipe |= draw_layout_dependent(random.Random(seed))
    runs = []
    for kind, layout in layouts.items():
        run = folder / "runs" / name / f"{precision}-{seed}-{kind}"
        if not (run / "sample").exists():
            shutil.rmtree(run, ignore_errors=True)
            trial.train(f"{name}/{run.name}", layout)
            command = [str(program), "generate", str(run), "--prompt", "red cat"]
            command += ["--max-tokens", "6"]
            sample = subprocess.check_output(command, stderr=subprocess.DEVNULL)
            (run / "sample").write_bytes(sample)
        runs.append(run)
    return runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="the moiety to hold the other to")
    parser.add_argument("after", type=Path, nargs="?", default=ROOT / "build" / "moiety")
    parser.add_argument("--seeds", type=int, default=40, help="how many recipes to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--precision", choices=["FP32", "BF16"], default="FP32")
    parser.add_argument("--records", type=Path, default=ROOT / "build" / "records")
    options = parser.parse_args()
    folder = options.records.resolve()
    shutil.rmtree(folder / "runs" / "after", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    write_inputs(folder)
    gaps = []
    for seed in range(options.first, options.first + options.seeds):
        try:
            before, after = (
                record(getattr(options, name).resolve(), folder, seed, options.precision, name)
                for name in ("before", "after")
            )
        except Fault as fault:
            print(f"seed {seed} FAILED: {fault}", flush=True)
            gaps.append(1.0)
            continue
        for old, new in zip(before, after, strict=True):
            gap, place = gap_between(old, new)
            gaps.append(gap)
            if gap > 0:
                print(f"{old.name} differs by {gap:.1e}, in {place}", flush=True)
    print(f"{gaps.count(0)} of {len(gaps)} runs have the same bits. Largest gap: {max(gaps):.1e}")
    return 0 if max(gaps) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
