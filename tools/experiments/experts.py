"""Experts against a dense model of the same FLOPs, on enough text to read none of it twice.

Experts add capacity, so the dense model must run short of that: it is narrow, and reads about 50
tokens for each weight. Tokens are bytes, since a large vocabulary's head would take most FLOPs."""

import argparse
import gzip
import re
import statistics
from pathlib import Path

from lab import Lab, summary, table
from tuning import Texts, Variant, grid_table, loss_of, schedule, tune

STEPS, BATCH, LENGTH = 1500, 64, 128
CONFIG = f"""
    precision: BF16
    model {{ width: 64 layers: 3 attention {{ heads: 2 }} }}
    data {{ sequence_length: {LENGTH} }}
    train {{ global_batch: {BATCH} }}
"""
MODELS = {
    "4 of 32 experts of width 64": [
        *("model.experts.count=32", "model.experts.width=64", "model.router.top_k=4"),
        *("model.router.bias_rate=0.001", "loss.balance=0.01"),
    ],
    # As wide as four experts, and a little more than the router's FLOPs.
    "dense, width 272": ["model.experts.count=0", "model.dense.width=272"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--corpus", type=Path, help="30 MB of text or more, plain or gzipped")


def read_corpus(lab: Lab, path: Path) -> Texts:
    """Without indentation, which is no language, and with every 64th block held out."""
    text = path.read_bytes()
    if text.startswith(b"\x1f\x8b"):
        text = gzip.decompress(text)
    text = re.sub(rb"\n +", b"\n", text)
    blocks = [text[start : start + 8192] for start in range(0, len(text), 8192)]
    held_out = b"".join(blocks[32::64])
    del blocks[32::64]
    return Texts.of(lab, b"".join(blocks), held_out)


def experts(lab: Lab, arguments: argparse.Namespace) -> str:
    if arguments.corpus is None:
        raise SystemExit("this experiment needs --corpus")
    texts = read_corpus(lab, arguments.corpus)
    steps = max(8, round(STEPS * arguments.scale))
    most_steps = texts.training.stat().st_size // (BATCH * LENGTH)
    if most_steps < 2 * steps:
        raise SystemExit(f"{arguments.corpus} has too little text for {2 * steps} steps")

    variants = [
        Variant(name, "MUON", [*own, *schedule(steps // 4)]) for name, own in MODELS.items()
    ]
    sparse, dense = grid = tune(lab, CONFIG, texts, variants)
    # Routing and Muon cost the experts time that the FLOPs leave out.
    sparse_s, dense_s = (
        statistics.median(line["step_s"] for run in row.runs.values() for line in run.metrics)
        for row in grid
    )
    as_long = min(most_steps, round(steps * sparse_s / dense_s))
    entrants = [(sparse, steps), (dense, steps), (dense, as_long)]
    jobs = [
        [*texts.settings(texts.reported), *row.variant.at(row.rate), *schedule(n), f"seed={seed}"]
        for row, n in entrants
        for seed in lab.seeds
    ]
    finished = iter(lab.each(lambda overrides: lab.run(CONFIG, *overrides), jobs))
    rows = []
    for row, length in entrants:
        runs = [next(finished) for _ in lab.seeds]
        figures = summary((run.cpu_s for run in runs), 0), summary(map(loss_of, runs))
        rows.append([row.variant.name, f"{row.rate:g}", str(length), *figures])
    header = ["Model", "Rate", "Steps", "CPU seconds", "Validation loss"]
    return f"{grid_table(grid)}\n\n{table(header, rows)}"


EXPERIMENTS = {"experts": experts}
