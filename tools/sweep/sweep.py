#!/usr/bin/env python3
"""Trains random combinations of features in random layouts, and compares each with one rank.

For each seed, a job in one layout must log what one rank logs. Stopped and resumed, it must end
with the same bits. Resumed in another layout, it must again log what one rank logs."""

import argparse
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from inputs import write_inputs
from recipes import STEPS, Settings, draw_axes, draw_layout, draw_optimizer, draw_recipe

ROOT = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-4
ENVIRONMENT = os.environ | {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
Log = list[dict[str, Any]]


class Fault(Exception):
    pass


def figures_of(line: dict[str, Any]) -> dict[str, float]:
    """Those that no layout may change."""
    kinds = ("loss", "grad_norm", "learning_rate", "dropped", "largest_logit")
    return {key: value for key, value in line.items() if any(kind in key for kind in kinds)}


def differing(ours: dict[str, float], theirs: dict[str, float]) -> list[str]:
    return [
        key
        for key, value in ours.items()
        if abs(value - theirs[key]) > TOLERANCE * max(abs(theirs[key]), 0.01)
    ]


def moved_choices(line: dict[str, Any], expected: dict[str, Any]) -> float:
    layers = zip(line["expert_tokens"], expected["expert_tokens"], strict=True)
    return float(sum(abs(a - b) for pair in layers for a, b in zip(*pair, strict=True)) / 2)


class Trial:
    def __init__(self, program: Path, folder: Path, seed: int, precision: str, device: str) -> None:
        self.program, self.folder = program, folder
        self.chance = random.Random(seed)
        self.recipe = {"device": device, "precision": precision, "parallel.threads": 1}
        self.recipe |= {"checkpoint.every": 1, "checkpoint.keep": 0}
        self.recipe |= draw_recipe(self.chance)
        self.recipe |= draw_optimizer(self.chance, self.recipe)
        self.strict = precision == "FP32"
        self.commands: list[str] = []
        self.loss_gap = 0.0
        self.flipped = False

    def train(self, name: str, layout: tuple[int, Settings], steps: int = STEPS) -> Log:
        ranks, tactics = layout
        settings = self.recipe | tactics | {"output": f"runs/{name}", "train.steps": steps}
        self.moiety(
            ranks, "train", "/dev/null", *(f"{key}={value}" for key, value in settings.items())
        )
        lines = (self.folder / "runs" / name / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def moiety(self, ranks: int, *words: str) -> str:
        launch = ["mpirun", "--oversubscribe", "--mca", "pml", "ob1", "-np", str(ranks)]
        command = [*(launch if ranks > 1 else []), str(self.program), *words]
        self.commands.append(shlex.join(command))
        done = subprocess.run(
            command, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True
        )
        if done.returncode != 0:
            raise Fault(f"status {done.returncode}: {done.stderr}")
        return done.stdout

    def compare(self, name: str, log: Log, expected: Log) -> None:
        for line, reference in zip(log, expected, strict=True):
            self.loss_gap = max(self.loss_gap, abs(line["loss"] - reference["loss"]))
            moved = moved_choices(line, reference)
            self.flipped |= moved > 0
            if not self.strict:
                continue
            # Once the weights differ by rounding, a near tie may fall the other way. From there on
            # the runs are different ones.
            if 0 < moved <= 2 and line["step"] > 1:
                return
            ours, theirs = figures_of(line), figures_of(reference)
            if moved or ours.keys() != theirs.keys():
                raise Fault(f"step {line['step']} logs {line}, but on one rank {reference}")
            # Validation logs no choices, so to rule out a tie, one rank scores the same weights.
            if any(key.startswith("validation") for key in differing(ours, theirs)):
                checkpoint = f"runs/{name}/checkpoints/step-{line['step']:08}"
                theirs |= figures_of(json.loads(self.moiety(1, "eval", checkpoint)))
            for key in differing(ours, theirs):
                raise Fault(f"{key} of step {line['step']} is {ours[key]}, not {theirs[key]}")

    def last_state(self, name: str) -> list[bytes]:
        checkpoint = max((self.folder / "runs" / name).glob("checkpoints/step-*"))
        return [path.read_bytes() for path in sorted(checkpoint.glob("*.safetensors"))]

    def run(self, most_ranks: int) -> None:
        runs = self.folder / "runs"
        shutil.rmtree(runs, ignore_errors=True)
        first, second = (draw_layout(self.chance, most_ranks) for _ in range(2))
        for ranks, tactics in (first, second):
            tactics |= draw_axes(self.chance, ranks, int(str(self.recipe["model.layers"])))
        expected = self.train("one", (1, {}))
        unbroken = self.train("unbroken", first)
        self.compare("unbroken", unbroken, expected)
        self.train("resumed", first, steps=self.chance.randint(1, STEPS - 1))
        shutil.copytree(runs / "resumed", runs / "moved")
        resumed = self.train("resumed", first)
        if list(map(figures_of, resumed)) != list(map(figures_of, unbroken)):
            raise Fault("the resumed run logs other figures than the unbroken one")
        if self.last_state("resumed") != self.last_state("unbroken"):
            raise Fault("the resumed run ends with other bits than the unbroken one")
        self.compare("moved", self.train("moved", second), expected)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="how many recipes to try")
    parser.add_argument("--ranks", type=int, default=5, help="the most in a layout")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--precision",
        choices=["FP32", "BF16"],
        default="FP32",
        help="in BF16, the gap between layouts is measured but not judged",
    )
    parser.add_argument("--device", choices=["CPU", "CUDA"], default="CPU")
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "moiety")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="moiety-sweep-"))
    write_inputs(folder)
    faults = 0
    for seed in range(options.first, options.first + options.seeds):
        trial = Trial(options.program.resolve(), folder, seed, options.precision, options.device)
        try:
            trial.run(options.ranks)
            flip = ", and a routing choice flipped" if trial.flipped else ""
            print(f"seed {seed}: losses differ by {trial.loss_gap:.1e}{flip}", flush=True)
        except Fault as fault:
            faults += 1
            print(
                f"seed {seed} FAILED: {fault}\nIn {folder}:",
                *trial.commands,
                sep="\n  ",
                flush=True,
            )
    if not faults:
        shutil.rmtree(folder)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
