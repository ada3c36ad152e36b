"""Which mixers find a fact again, in sequences four times as long as those that they trained on.

A row scatters pairs of a key and its value among noise, and ends by asking for values by their
keys. Training asks for all of them, and validation for one."""

import argparse
import json
import random

from lab import Lab, Run, percent, table

SYMBOLS, PAIRS, LENGTH, STEPS, BATCH = 32, 10, 48, 2000, 32
CONFIG = f"""
    model {{
      vocabulary: {3 * SYMBOLS} width: 64 layers: 2
      attention {{ heads: 2 }} experts {{ count: 0 }} dense {{ width: 64 }}
    }}
    data {{ sequence_length: {LENGTH} held_out: 0 }}
    train {{ global_batch: {BATCH} }}
    optimizer {{ kind: MUON learning_rate: 0.004 warmup_steps: 20 }}
"""
HYBRID = ["model.recurrence.layers=0", "model.attention.rope=false"]
LATENT = [
    f"model.attention.{setting}"
    for setting in ("latent.kv_rank=32", "latent.query_rank=32", "rope_size=8", "indexer.heads=4")
]
RETRIEVED = [*LATENT, "model.attention.indexer.head_size=32", "loss.indexer=1"]
MODELS = {
    "Full attention": [],
    "A window of 16": ["model.attention.window=16"],
    "Gated DeltaNet, then attention without RoPE": HYBRID,
    "Retrieved attention, 16 keys": RETRIEVED,
    "Gated DeltaNet, then retrieved attention": [*RETRIEVED, HYBRID[0]],
}


def draw_row(chance: random.Random, length: int, questions: int) -> dict[str, list[int]]:
    keys = chance.sample(range(SYMBOLS), PAIRS)
    pairs = [[key, SYMBOLS + chance.randrange(SYMBOLS)] for key in keys]
    noise = length + 1 - 2 * (PAIRS + questions)
    pieces = pairs + [[2 * SYMBOLS + chance.randrange(SYMBOLS)] for _ in range(noise)]
    chance.shuffle(pieces)
    ids = [token for piece in pieces for token in piece]
    labels = [-100] * len(ids)
    for key, value in chance.sample(pairs, questions):
        ids += [key, value]
        labels += [-100, value]
    return {"input_ids": ids, "labels": labels}


def recall(lab: Lab, arguments: argparse.Namespace) -> str:
    def rows(count: int, length: int, questions: int) -> str:
        chance = random.Random(f"{length} {questions}")
        lines = (json.dumps(draw_row(chance, length, questions)) + "\n" for _ in range(count))
        return str(lab.file(".jsonl", "".join(lines).encode()))

    steps = max(2, round(STEPS * arguments.scale))
    common = [f"data.train.path={rows(steps * BATCH, LENGTH, PAIRS)}", f"train.steps={steps}"]
    tests = [
        [f"data.validation.path={rows(500, length, 1)}", f"data.sequence_length={length}"]
        for length in (LENGTH, 4 * LENGTH)
    ]

    def train(settings: list[str], seed: int) -> Run:
        own = [*common, *settings, f"seed={seed}"]
        if "loss.indexer=1" not in settings:
            return lab.run(CONFIG, *own)
        # As DeepSeek does: the indexer first learns from dense attention.
        half = [*own, f"train.steps={steps // 2}"]
        dense = lab.run(CONFIG, *half, f"model.attention.indexer.top_k={LENGTH}")
        branch = [f"checkpoint.branch_from={dense.folder}", "checkpoint.branch_optimizer=false"]
        return lab.run(CONFIG, *half, *branch, "model.attention.indexer.top_k=16")

    def accuracies(job: tuple[list[str], int]) -> list[float]:
        run = train(*job)
        return [lab.evaluate(run, *test)["validation_accuracy"] for test in tests]

    found = iter(
        lab.each(accuracies, [(each, seed) for each in MODELS.values() for seed in lab.seeds])
    )
    lines = [
        [name, *map(percent, zip(*(next(found) for _ in lab.seeds), strict=True))]
        for name in MODELS
    ]
    return table(["Layers", f"Right at {LENGTH} tokens", f"At {4 * LENGTH}"], lines)


EXPERIMENTS = {"recall": recall}
