#!/usr/bin/env python3
"""Trains random combinations of features in random layouts, and compares each with one rank.

For each seed, a job in one layout must log what one rank logs. Stopped and resumed, it must end
with the same bits. Resumed in another layout, it must again log what one rank logs.

Rounding may tip a near tie between experts. So where the logs differ, one rank's starting weights
are nudged by about a rounding error, and one such run must match the job in every step."""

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
# Shares of the starting weights, from two units of fp32's last place to about a hundred.
NUDGES = [sign * 2.0**-power for power in range(22, 15, -1) for sign in (1, -1)]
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

    def difference(self, name: str, log: Log, expected: Log) -> str:
        for line, reference in zip(log, expected, strict=True):
            ours, theirs = figures_of(line), figures_of(reference)
            if line["expert_tokens"] != reference["expert_tokens"] or ours.keys() != theirs.keys():
                return f"step {line['step']} logs {line}, but on one rank {reference}"
            # A tie in validation leaves the run alone, so one rank can score the same weights.
            if any(key.startswith("validation") for key in differing(ours, theirs)):
                checkpoint = f"runs/{name}/checkpoints/step-{line['step']:08}"
                theirs |= figures_of(json.loads(self.moiety(1, "eval", checkpoint)))
            for key in differing(ours, theirs):
                return f"{key} of step {line['step']} is {ours[key]}, not {theirs[key]}"
        return ""

    def nudged_to_match(self, name: str, log: Log) -> Log | None:
        deviation = float(str(self.recipe["model.init_deviation"]))
        for nudge in NUDGES:
            settings = {"model.init_deviation": deviation * (1 + nudge)}
            nudged = self.train(f"{name}{nudge:+.0e}", (1, settings))
            if not self.difference(name, log, nudged):
                return nudged
        return None

    def compare(self, name: str, log: Log, expected: Log) -> None:
        if self.strict and (found := self.difference(name, log, expected)):
            nudged = self.nudged_to_match(name, log)
            if nudged is None:
                raise Fault(found)
            expected, self.flipped = nudged, True
        for line, reference in zip(log, expected, strict=True):
            self.loss_gap = max(self.loss_gap, abs(line["loss"] - reference["loss"]))
            self.flipped |= line["expert_tokens"] != reference["expert_tokens"]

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
