"""Experiments on a small byte-level language model."""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

from lab import Lab, Run, percent, summary, table

STEPS = 600
BATCH = 16
LENGTH = 128
LAST_STEPS = 100  # over which the load and the dropped share are taken
VALIDATION_BYTES = 1 << 18

NO_BALANCE = "loss.balance=0"
NO_BIAS = "model.router.bias_rate=0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, help="text to train on")
    parser.add_argument("--validation-text", type=Path, help="its first 256 KiB are used")


class TextLab:
    def __init__(self, lab: Lab, arguments: argparse.Namespace) -> None:
        if arguments.text is None or arguments.validation_text is None:
            raise SystemExit("this experiment needs --text and --validation-text")
        held_out = arguments.validation_text.read_bytes()[:VALIDATION_BYTES]
        training = lab.file(".txt", arguments.text.read_bytes())
        self.lab = lab
        self.validation = lab.file(".txt", held_out.decode(errors="ignore").encode())
        self.config = f"""
            device: CPU
            model {{
              width: 64 layers: 3 attention {{ heads: 2 }}
              experts {{ count: 8 width: 64 }} router {{ top_k: 2 bias_rate: 0.001 }}
            }}
            data {{
              train {{ path: {json.dumps(str(training), ensure_ascii=False)} }}
              validation {{ path: {json.dumps(str(self.validation), ensure_ascii=False)} }}
              sequence_length: {LENGTH}
            }}
            train {{ steps: {STEPS} global_batch: {BATCH} eval_every: 0 }}
            optimizer {{ learning_rate: 5e-3 warmup_steps: 30 }}
            loss {{ balance: 0.01 }}
            checkpoint {{ every: 0 }}
        """

    def runs(self, *overrides: str) -> list[Run]:
        return self.lab.runs(self.config, *overrides)

    def similarity(self, run: Run) -> float:
        """The diversity loss of the trained weights, on 64 held-out sequences."""
        probe = self.lab.run(
            (run.folder / "config.txtpb").read_text(),
            f"checkpoint.branch_from={run.folder}",
            "checkpoint.branch_optimizer=false",
            f"data.train.path={self.validation}",
            f"data.validation.path={self.lab.file('.txt', b'a' * 2 * LENGTH)}",
            "train.steps=1",
            "train.global_batch=64",
            "loss.diversity=1",
        )
        return float(probe.last["diversity_loss"])


def loss(runs: list[Run]) -> str:
    return summary(run.last["validation_loss"] for run in runs)


def speed(runs: list[Run]) -> str:
    return summary((STEPS * BATCH * LENGTH / run.cpu_s / 1000 for run in runs), 1, "k")


def dropped(run: Run) -> float:
    return statistics.fmean(line["dropped"] for line in run.metrics[-LAST_STEPS:])


def spread(run: Run) -> float:
    """The busiest expert's load less the idlest's, over the mean, averaged over layers."""
    layers = zip(*(line["expert_tokens"] for line in run.metrics[-LAST_STEPS:]), strict=True)
    loads = [[sum(expert) for expert in zip(*steps, strict=True)] for steps in layers]
    return statistics.fmean((max(load) - min(load)) / statistics.fmean(load) for load in loads)


def capacity(text: TextLab) -> str:
    rows = []
    for factor in (1.0, 1.2, 1.5, None):
        name = "Dropless" if factor is None else str(factor)
        overrides = [] if factor is None else [f"model.router.capacity_factor={factor}"]
        runs = text.runs(*overrides)
        rows.append([name, percent(map(dropped, runs)), speed(runs), loss(runs)])
    return table(["Capacity factor", "Dropped", "Tokens per CPU second", "Validation loss"], rows)


def adaptive(text: TextLab) -> str:
    """Each token takes 2 of the 8 experts, or so many on average."""
    identity = ["model.router.top_k=4", "model.experts.identity=8", "model.router.budget=2"]
    rows = []
    for name, overrides in {"Top-2": [], "Top-4, with 8 identity experts": identity}.items():
        runs = text.runs("model.router.renormalize=false", *overrides)
        used = (
            statistics.fmean(line.get("experts_per_token", 2) for line in run.metrics[-LAST_STEPS:])
            for run in runs
        )
        rows.append([name, summary(used, 2), speed(runs), loss(runs)])
    return table(["Routing", "Real experts", "Tokens per CPU second", "Validation loss"], rows)


def balancing(text: TextLab) -> str:
    others = ["loss.importance=0.01", "loss.diversity=0.1", "loss.router_diversity=0.1"]
    variants = {
        "None": [NO_BALANCE, NO_BIAS],
        "`balance` 0.01": [NO_BIAS],
        "`importance` 0.01": [NO_BALANCE, NO_BIAS, others[0]],
        "`diversity` 0.1": [NO_BALANCE, NO_BIAS, others[1]],
        "`router_diversity` 0.1": [NO_BALANCE, NO_BIAS, others[2]],
        "Bias 0.001": [NO_BALANCE],
        "`balance` and bias": [],
        "All five": others,
    }
    rows = []
    for name, overrides in variants.items():
        runs = text.runs(*overrides)
        rows.append(
            [name, percent(map(spread, runs)), summary(map(text.similarity, runs)), loss(runs)]
        )
    return table(["Balancing", "Load spread", "Expert similarity", "Validation loss"], rows)


def dense(text: TextLab) -> str:
    variants = {
        "MoE, 2 of 8 experts of width 64": [],
        "Dense, width 128": ["model.experts.count=0", "model.dense.width=128"],
    }
    measured = {name: text.runs(*overrides) for name, overrides in variants.items()}
    return table(
        ["Model", "Tokens per CPU second", "Validation loss"],
        ([name, speed(runs), loss(runs)] for name, runs in measured.items()),
    )


def norms(text: TextLab) -> str:
    variants = {
        "Pre": [],
        "Post": ["model.norm.placement=POST"],
        "Sandwich": ["model.norm.placement=SANDWICH"],
    }
    return table(
        ["Norm", "Validation loss"],
        ([name, loss(text.runs(*overrides))] for name, overrides in variants.items()),
    )


def length(text: TextLab) -> str:
    theta, window = "model.attention.rope_theta", "model.attention.window"
    # What is set in training, and what only in evaluation.
    variants: dict[str, tuple[list[str], list[str]]] = {
        "θ 100": ([f"{theta}=100"], []),
        "θ 10,000": ([], []),
        "θ 1,000,000": ([f"{theta}=1e6"], []),
        "θ 10,000, raised to 100,000 after training": ([], [f"{theta}=1e5"]),
        f"θ 10,000, window {LENGTH}": ([], [f"{window}={LENGTH}"]),
        "θ 10,000, trained with window 32": ([f"{window}=32"], []),
    }
    rows = []
    for name, (training, later) in variants.items():
        runs = text.runs(*training)
        row = [name]
        for tokens in (LENGTH, 4 * LENGTH):
            overrides = [*later, f"data.sequence_length={tokens}"]
            row.append(
                summary(text.lab.evaluate(run, *overrides)["validation_loss"] for run in runs)
            )
        rows.append(row)
    return table(["Positions", f"Loss at {LENGTH} tokens", f"At {4 * LENGTH}"], rows)


def on_text(experiment: Callable[[TextLab], str]) -> Callable[[Lab, argparse.Namespace], str]:
    return lambda lab, arguments: experiment(TextLab(lab, arguments))


EXPERIMENTS = {
    each.__name__: on_text(each) for each in (capacity, adaptive, balancing, dense, norms, length)
}
