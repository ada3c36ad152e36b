"""Times moiety and PyTorch in turn, on the same cores and the same model of images and text."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from compare import HERE, MOIETY, PEER_ENVIRONMENT, WARM_STEPS, run


@dataclass(frozen=True)
class MediaWorkload:
    size: int
    patch: int
    width: int  # of the encoder and of the decoder, as are the next two
    layers: int
    heads: int
    answer: int
    batch: int


WORKLOADS = {
    "small": MediaWorkload(size=28, patch=4, width=64, layers=2, heads=4, answer=8, batch=32),
    "medium": MediaWorkload(size=96, patch=8, width=256, layers=4, heads=4, answer=32, batch=8),
}


def write_inputs(work: MediaWorkload, steps: int, folder: Path) -> None:
    """Random images with random letters. No image is seen twice, so moiety decodes as it goes."""
    decoder = {
        "model_type": "mixtral",
        "vocab_size": 257,
        "hidden_size": work.width,
        "intermediate_size": work.width,
        "num_hidden_layers": work.layers,
        "num_attention_heads": work.heads,
        "num_key_value_heads": work.heads,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    (folder / "config.json").write_text(json.dumps(decoder))
    random = np.random.default_rng(1)
    with (folder / "rows.jsonl").open("w") as rows:
        for index in range(steps * work.batch):
            header = f"P6 {work.size} {work.size} 255\n".encode()
            (folder / f"{index}.ppm").write_bytes(header + random.bytes(3 * work.size**2))
            text = "".join(map(chr, random.integers(ord("a"), ord("z") + 1, work.answer)))
            print(
                json.dumps({"prompt": "<image>", "text": text, "images": [f"{index}.ppm"]}),
                file=rows,
            )


def time_moiety(work: MediaWorkload, steps: int, folder: Path) -> tuple[float, str]:
    """Tokens a second, and what the run printed."""
    settings = {
        "output": folder / "run",
        "device": "CPU",
        "model.hf_config": folder / "config.json",
        "model.image.fusion": "EARLY",
        "model.image.size": work.size,
        "model.image.patch": work.patch,
        "model.image.encoder.width": work.width,
        "model.image.encoder.layers": work.layers,
        "model.image.encoder.heads": work.heads,
        "data.train.path": folder / "rows.jsonl",
        "data.sequence_length": (work.size // work.patch) ** 2 + work.answer,
        "train.global_batch": work.batch,
        "train.steps": steps,
        "optimizer.schedule": "CONSTANT",
        "loss.balance": 0.01,
    }
    overrides = [f"{key}={value}" for key, value in settings.items()]
    printed, _ = run([str(MOIETY), "train", os.devnull, *overrides], {})
    lines = (folder / "run" / "metrics.jsonl").read_text().splitlines()[WARM_STEPS:]
    shutil.rmtree(folder / "run")
    return statistics.median(json.loads(line)["tokens_per_s"] for line in lines), printed


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    work, steps = WORKLOADS[name], WARM_STEPS + options.steps
    write_inputs(work, steps, folder)
    peer = [sys.executable, str(HERE / "peer_media.py"), str(folder / "config.json")]
    peer += [f"--{key}={value}" for key, value in asdict(work).items()]
    peer += [f"--steps={steps}", f"--warm-steps={WARM_STEPS}"]
    variants = ["--experts=grouped_mm", "--experts=eager"]
    if options.compile:
        variants.append("--experts=grouped_mm --compile")
    rates: dict[str, list[float]] = {}
    for _ in range(options.rounds):
        rate, printed = time_moiety(work, steps, folder)
        rates.setdefault("moiety", []).append(rate)
        for variant in variants:
            result = json.loads(run([*peer, *variant.split()], PEER_ENVIRONMENT)[0])
            if f"{result['parameters']} parameters" not in printed.replace(",", ""):
                sys.exit(
                    f"the peer has {result['parameters']} parameters, but moiety said:\n{printed}"
                )
            rates.setdefault(f"PyTorch {variant}", []).append(result["tokens_per_s"])
    medians = {who: statistics.median(each) for who, each in rates.items()}
    for who, each in rates.items():
        print(
            f"{name:8} {who:40} {medians[who]:7.0f} tokens/s ({min(each):.0f} to {max(each):.0f})"
        )
    ours = medians.pop("moiety")
    print(f"{name:8} {ours / max(medians.values()):.2f} times the peer's best")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark media", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, help="default: all")
    parser.add_argument("--steps", type=int, default=10, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    options = parser.parse_args()
    for name in [options.workload] if options.workload else WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
