"""AdamW against Muon, tuned alike: on the quickstart, and in a race with transformers."""

import argparse
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from lab import Lab, Line, execute, summary, table
from tuning import (
    DECAY_SHARE,
    RATES,
    Texts,
    Tuned,
    Variant,
    best_of,
    grid_table,
    loss_of,
    schedule,
    trial,
    tune,
    warmup_steps,
)

ROOT = Path(__file__).resolve().parents[2]
QUICKSTART_STEPS = 500

MODEL = ROOT / "tools/experiments/race.json"
LENGTH = 128
BATCHES = (8, 16)
RACE_TOKENS = 1_800_000  # AdamW's
SHARES = (0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8, 0.9, 1)  # of those, for Muon
RACE = f"precision: BF16 data {{ sequence_length: {LENGTH} }} loss {{ balance: 0.01 }}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer-python",
        type=Path,
        default=ROOT / "build/python/peer/bin/python",
        help="one that has torch and transformers",
    )


def quickstart(lab: Lab, arguments: argparse.Namespace) -> str:
    corpus = lab.folder / "corpus"
    if not (corpus / "validation.txt").exists():  # kept, since it changes with the sources
        execute([str(ROOT / "tools/make-corpus"), str(corpus)])
    texts = Texts.of(lab, *((corpus / f"{x}.txt").read_bytes() for x in ("train", "validation")))
    config = re.sub(r"optimizer {[^}]*}", "", (ROOT / "examples/quickstart.txtpb").read_text())
    steps = max(2, round(QUICKSTART_STEPS * arguments.scale))
    cosine = [*schedule(steps)[:2], "optimizer.schedule=COSINE"]
    schedules = {"cosine": cosine, "WSD": schedule(steps)}
    variants = [Variant(name, kind, each) for kind in RATES for name, each in schedules.items()]
    grid = tune(lab, config, texts, variants)
    rows = []
    for best in (best_of(grid, kind) for kind in RATES):
        runs = lab.runs(config, *texts.settings(texts.reported), *best.variant.at(best.rate))
        name = f"{best.variant.kind}, {best.variant.name}, rate {best.rate:g}"
        rows.append([name, summary((run.cpu_s for run in runs), 1), summary(map(loss_of, runs))])
    return f"{grid_table(grid)}\n\n{table(['Optimizer', 'CPU seconds', 'Validation loss'], rows)}"


@dataclass(frozen=True)
class Recipe:
    kind: str
    batch: int
    rate: float
    share: float = 1  # of AdamW's tokens


class Race:
    def __init__(self, lab: Lab, arguments: argparse.Namespace) -> None:
        if arguments.text is None or arguments.validation_text is None:
            raise SystemExit("this experiment needs --text and --validation-text")
        self.lab, self.python = lab, arguments.peer_python
        self.tokens = RACE_TOKENS * arguments.scale
        self.texts = Texts.of(
            lab, arguments.text.read_bytes(), arguments.validation_text.read_bytes()
        )
        self.model = lab.file(".json", MODEL.read_bytes())
        self.config = (
            f"{RACE} model {{ hf_config: {json.dumps(str(self.model), ensure_ascii=False)} }}"
        )
        self.batches = {f"batch {batch}": batch for batch in BATCHES}
        # moiety takes the same steps as transformers, so it tunes for both.
        variants = [self.variant(Recipe(kind, batch, 0)) for kind in RATES for batch in BATCHES]
        self.grid = tune(lab, self.config, self.texts, variants)

    def steps(self, recipe: Recipe) -> int:
        return max(2, round(self.tokens * recipe.share / (recipe.batch * LENGTH)))

    def variant(self, recipe: Recipe) -> Variant:
        settings = [f"train.global_batch={recipe.batch}", *schedule(self.steps(recipe))]
        return Variant(f"batch {recipe.batch}", recipe.kind, settings)

    def recipe_of(self, row: Tuned) -> Recipe:
        return Recipe(row.variant.kind, self.batches[row.variant.name], row.rate)

    def shortest(self, row: Tuned, target: float) -> tuple[float, Recipe]:
        """The fewest tokens with which a row reaches the loss on the tuning split, and the time."""
        low, high = 0, len(SHARES) - 1
        found = (row.runs[row.rate].cpu_s, self.recipe_of(row))
        while low < high:
            middle = (low + high) // 2
            recipe = replace(self.recipe_of(row), share=SHARES[middle])
            run = trial(self.lab, self.config, self.texts, *self.variant(recipe).at(recipe.rate))
            if loss_of(run) <= target:
                high, found = middle, (run.cpu_s, recipe)
            else:
                low = middle + 1
        return found

    def time_moiety(self, recipe: Recipe, seed: int) -> Line:
        """Alone, on all cores."""
        words = [*self.texts.settings(self.texts.reported), *self.variant(recipe).at(recipe.rate)]
        words = [str(self.lab.file(".txtpb", self.config.encode())), *words, f"seed={seed}"]

        def measure() -> Line:
            output = Path(tempfile.mkdtemp(dir=self.lab.folder))
            done = execute([str(self.lab.program), "train", *words, f"output={output}"])
            lines = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
            shutil.rmtree(output)
            return {
                "loss": lines[-1]["validation_loss"],
                "steps_s": sum(line["step_s"] for line in lines),
                "command_s": done.wall_s,
                "how": "bf16",
            }

        return self.lab.kept(measure, "timed", *words)

    def time_peer(self, recipe: Recipe, seed: int) -> Line:
        def run(*more: str) -> Line:
            words = [str(ROOT / "tools/bench/peer_to_loss.py"), str(self.model)]
            words += [str(self.texts.training), str(self.texts.reported), f"--kind={recipe.kind}"]
            words += [f"--batch={recipe.batch}", f"--length={LENGTH}", *more]

            def measure() -> Line:
                print("timing transformers", *words[4:], file=sys.stderr, flush=True)
                # As in tools/bench, the peer keeps its buffers and its kernels.
                keep = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
                keep |= dict.fromkeys(
                    ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "100000"
                )
                done = execute([str(self.python), *words], os.environ | keep)
                return {**json.loads(done.output), "command_s": done.wall_s}

            return self.lab.kept(measure, *words)

        steps = self.steps(recipe)
        return run(
            *(f"--how={run()['how']}", f"--steps={steps}", f"--rate={recipe.rate}"),
            *(f"--warmup={warmup_steps(steps)}", f"--decay-share={DECAY_SHARE}", f"--seed={seed}"),
        )


def mean_of(results: list[Line], key: str) -> float:
    return statistics.fmean(each[key] for each in results)


def race_tuning(lab: Lab, arguments: argparse.Namespace) -> str:
    return grid_table(Race(lab, arguments).grid)


def race(lab: Lab, arguments: argparse.Namespace) -> str:
    track = Race(lab, arguments)
    best = best_of(track.grid, "ADAMW")
    adamw = track.recipe_of(best)
    of_muon = [row for row in track.grid if row.variant.kind == "MUON"]
    found = lab.each(lambda row: track.shortest(row, best.loss), of_muon)
    muon = min(found, key=lambda each: each[0])[1]

    baseline, ours = [], []
    for seed in lab.seeds:
        baseline.append(track.time_peer(adamw, seed))
        ours.append(track.time_moiety(muon, seed))
    # The tuning split only proposes a length. It grows until the reported loss is reached.
    while mean_of(ours, "loss") > mean_of(baseline, "loss") and muon.share < 1:
        muon = replace(muon, share=SHARES[SHARES.index(muon.share) + 1])
        ours = [track.time_moiety(muon, seed) for seed in lab.seeds]
    entrants = [
        ("transformers", adamw, baseline),
        ("transformers", muon, [track.time_peer(muon, seed) for seed in lab.seeds]),
        ("moiety", muon, ours),
    ]
    header = ["Trainer", "Optimizer", "Steps", "Validation loss", "Seconds in steps", "Share"]
    return table(
        [*header, "Whole command"],
        (
            [
                f"{name}, {results[0]['how']}",
                f"{recipe.kind}, rate {recipe.rate:g}",
                f"{track.steps(recipe)} of {recipe.batch} × {LENGTH}",
                summary(each["loss"] for each in results),
                summary((each["steps_s"] for each in results), 1),
                f"{mean_of(results, 'steps_s') / mean_of(baseline, 'steps_s'):.2f}",
                summary((each["command_s"] for each in results), 1),
            ]
            for name, recipe, results in entrants
        ),
    )


EXPERIMENTS = {"quickstart": quickstart, "race-tuning": race_tuning, "race": race}
