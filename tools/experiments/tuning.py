"""A search over a grid, with a seed and a split of the held-out text that no reported run has."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lab import Lab, Run, table

TUNING_SEED = 0
HELD_OUT_BYTES = 1 << 17
# Muon bears higher rates, so its grid lies two places further up.
RATES = {"ADAMW": (5e-4, 1e-3, 2e-3, 4e-3, 8e-3), "MUON": (2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2)}
DECAY_SHARE = 0.6


@dataclass(frozen=True)
class Texts:
    training: Path
    tuning: Path
    reported: Path

    @staticmethod
    def of(lab: Lab, training: bytes, held_out: bytes) -> "Texts":
        """The held-out text is dealt to its two splits in turn, from all its length."""
        piece = 4096
        starts = range(0, len(held_out), max(piece, len(held_out) * piece // (2 * HELD_OUT_BYTES)))
        pieces = [held_out[start : start + piece] for start in starts]
        parts = training, b"".join(pieces[::2]), b"".join(pieces[1::2])
        return Texts(*(lab.file(".txt", part.decode(errors="ignore").encode()) for part in parts))

    def settings(self, validation: Path) -> list[str]:
        return [
            f"data.train.path={self.training}",
            f"data.validation.path={validation}",
            *("device=CPU", "train.eval_every=0", "checkpoint.every=0"),
        ]


def warmup_steps(steps: int) -> int:
    return max(1, steps // 20)


def schedule(steps: int) -> list[str]:
    """One that is sized to its run: up, level, and then straight down to 0."""
    return [
        *(f"train.steps={steps}", f"optimizer.warmup_steps={warmup_steps(steps)}"),
        *("optimizer.schedule=WSD", f"optimizer.decay_share={DECAY_SHARE}"),
        "optimizer.min_learning_rate=0",
    ]


def loss_of(run: Run) -> float:
    return float(run.last["validation_loss"])


@dataclass(frozen=True)
class Variant:
    """A row of the grid, whose columns are its optimizer's rates."""

    name: str
    kind: str
    overrides: Sequence[str]

    def at(self, rate: float) -> list[str]:
        return [*self.overrides, f"optimizer.kind={self.kind}", f"optimizer.learning_rate={rate}"]


@dataclass(frozen=True)
class Tuned:
    variant: Variant
    runs: dict[float, Run]

    @property
    def rate(self) -> float:
        return min(self.runs, key=lambda rate: loss_of(self.runs[rate]))

    @property
    def loss(self) -> float:
        return loss_of(self.runs[self.rate])


def trial(lab: Lab, config: str, texts: Texts, *overrides: str) -> Run:
    return lab.run(config, *texts.settings(texts.tuning), *overrides, f"seed={TUNING_SEED}")


def tune(lab: Lab, config: str, texts: Texts, variants: Sequence[Variant]) -> list[Tuned]:
    cells = [variant.at(rate) for variant in variants for rate in RATES[variant.kind]]
    runs = iter(lab.each(lambda cell: trial(lab, config, texts, *cell), cells))
    return [Tuned(each, {rate: next(runs) for rate in RATES[each.kind]}) for each in variants]


def best_of(grid: Sequence[Tuned], kind: str) -> Tuned:
    return min((row for row in grid if row.variant.kind == kind), key=lambda row: row.loss)


def grid_table(grid: Sequence[Tuned]) -> str:
    rates = sorted({rate for row in grid for rate in row.runs})

    def cell(row: Tuned, rate: float) -> str:
        text = f"{loss_of(row.runs[rate]):.3f}" if rate in row.runs else ""
        return f"**{text}**" if rate == row.rate else text

    return table(
        ["Tuning loss, by rate", *(f"{rate:g}" for rate in rates)],
        (
            [f"{row.variant.kind}, {row.variant.name}", *(cell(row, rate) for rate in rates)]
            for row in grid
        ),
    )
