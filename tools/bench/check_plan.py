"""Compares what `moiety plan --hardware here` predicts with what training then measures."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from compare import MOIETY

BASE = "model.vocabulary=2000 data.sequence_length=256 train.global_batch=8 model.layers=3"
CASES = {
    "32 small experts, top-4": (
        1,
        "model.width=192 model.experts.count=32 model.experts.width=96 model.router.top_k=4",
    ),
    "4 large experts, recomputed": (
        1,
        "model.width=320 model.experts.count=4 model.experts.width=640 memory.recompute=BLOCKS",
    ),
    "long context, diversity": (
        1,
        "model.width=128 model.experts.width=256 data.sequence_length=2048 train.global_batch=2 "
        "loss.diversity=0.1",
    ),
    "2 ranks, shared experts": (
        2,
        "model.width=256 model.experts.count=16 model.experts.width=192 model.router.top_k=3 "
        "model.experts.shared_width=256",
    ),
    "2 groups, accumulation, bf16": (
        2,
        "model.width=256 model.experts.width=384 parallel.expert=1 train.micro_batch=2 "
        "precision=BF16",
    ),
}


def output_of(command: list[str]) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def check(name: str, ranks: int, settings: list[str], folder: Path) -> None:
    planned = output_of([str(MOIETY), "plan", "/dev/null", "--json", f"--ranks={ranks}", *settings])
    predicted = json.loads(planned)["configured"]
    launcher = ["mpirun", "-np", str(ranks)] if ranks > 1 else []
    run = [f"output={folder / name}", f"data.train.path={folder / 'tokens.npy'}", "train.steps=9"]
    output_of([*launcher, str(MOIETY), "train", "/dev/null", *settings, *run])
    steps = [json.loads(line) for line in (folder / name / "metrics.jsonl").open()][2:]
    memory = predicted["memory_bytes"]["total"], steps[-1]["peak_memory_bytes"]
    seconds = predicted["step_s"], statistics.median(step["step_s"] for step in steps)
    print(
        f"| {name} | {memory[0] / 1e6:.0f} / {memory[1] / 1e6:.0f} MB"
        f" | {memory[0] / memory[1] - 1:+.0%} | {seconds[0]:.3f} / {seconds[1]:.3f} s"
        f" | {seconds[0] / seconds[1] - 1:+.0%} |"
    )


def main() -> None:
    print("| Case | Memory, predicted / measured | Error | Step, predicted / measured | Error |")
    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch) / "tokens.npy", np.random.default_rng(1).integers(0, 2000, 100_000))
        for name, (ranks, settings) in CASES.items():
            check(name, ranks, f"device=CPU {BASE} {settings}".split(), Path(scratch))


if __name__ == "__main__":
    main()
