"""Training on the CPU beside transformers, over many shapes."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from compare import (
    HERE,
    WARM_STEPS,
    Measurement,
    Workload,
    make_workload,
    run,
    time_moiety,
    time_script,
)
from side_by_side import Row, as_peer, in_turn, ratio, summary

HEADER = ["Shape", "Batch", "moiety, tokens/s", "Peer, tokens/s", "Its experts", "Ratio"]
HEADER += ["Share of peak", "GB, moiety / peer"]
EVERY_LOSS = tuple(f"loss.{x}=0.01" for x in ("importance", "diversity", "router_diversity", "z"))


@dataclass(frozen=True)
class Shape:
    name: str
    base: str
    batch: int
    length: int
    changes: dict[str, Any] = field(default_factory=dict)
    settings: tuple[str, ...] = ()  # for moiety alone
    distinct_ids: int = 0  # if so few tokens occur, few experts are chosen
    timed_steps: int = 3


def fine(layers: int = 2, **changes: Any) -> dict[str, Any]:
    return {"num_hidden_layers": layers, **changes}


ODD = fine(hidden_size=200, head_dim=42, num_attention_heads=5, num_key_value_heads=1)
ODD |= {"moe_intermediate_size": 92, "num_experts": 27, "num_experts_per_tok": 5}
ODD |= {"vocab_size": 3001}
LONG = fine(1, hidden_size=128, num_attention_heads=2, num_key_value_heads=1, vocab_size=1024)
LONG |= {"intermediate_size": 256, "max_position_embeddings": 8192}
SHAPES = [
    Shape("cpu-fine", "cpu-fine", 8, 512, timed_steps=4),
    Shape("cpu-coarse", "cpu-coarse", 8, 512),
    Shape("Odd widths, 27 experts, top-5", "cpu-fine", 7, 333, ODD),
    Shape(
        "256 experts, top-8", "cpu-fine", 8, 256, fine(num_experts=256, moe_intermediate_size=64)
    ),
    Shape("128 experts, top-2", "cpu-fine", 8, 256, fine(num_experts=128, num_experts_per_tok=2)),
    Shape("4 experts, top-1", "cpu-fine", 8, 256, fine(num_experts=4, num_experts_per_tok=1)),
    Shape("One short sequence", "cpu-fine", 1, 32, timed_steps=6),
    Shape("Long context", "cpu-coarse", 1, 8192, LONG),
    Shape("Long context, window of 512", "cpu-coarse", 1, 8192, LONG | {"sliding_window": 512}),
    Shape("Vocabulary of 150,000", "cpu-fine", 2, 256, fine(hidden_size=128, vocab_size=150_000)),
    Shape("Every loss, which the peer lacks", "cpu-fine", 4, 512, fine(), EVERY_LOSS),
    Shape("Skewed router", "cpu-fine", 4, 512, fine(), distinct_ids=2),
]


def workload_of(shape: Shape, folder: Path) -> Workload:
    config = json.loads((HERE / "workloads" / f"{shape.base}.json").read_text()) | shape.changes
    path = folder / "config.json"
    path.write_text(json.dumps(config))
    steps = WARM_STEPS + shape.timed_steps
    work = make_workload(str(path), shape.batch, shape.length, steps, folder)
    if shape.distinct_ids:
        np.save(work.tokens, np.load(work.tokens) % shape.distinct_ids)
    return work


def flops_per_token(work: Workload) -> float:
    """6 for each active matrix weight, and causal attention with nothing recomputed."""
    config = json.loads(work.config.read_text())
    width, heads = config["hidden_size"], config["num_attention_heads"]
    size = config.get("head_dim", width // heads)
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    experts = config.get("num_experts") or config["num_local_experts"]
    weights = 2 * size * (heads + config["num_key_value_heads"]) * width + experts * width
    weights += 3 * config["num_experts_per_tok"] * inner * width
    window = config.get("sliding_window", work.length)
    seen = window * (1 - window / work.length / 2)
    layer = 6 * weights + 12 * heads * size * seen
    return float(config["num_hidden_layers"] * layer + 6 * config["vocab_size"] * width)


def peak_meter(folder: Path) -> Callable[[], float]:
    program = folder / "peak"
    compiler = ["g++", "-O2", "-march=native", "-fopenmp"]
    subprocess.run([*compiler, HERE / "peak.cc", "-o", program], check=True)
    return lambda: float(run([str(program)], {})[0]) * 1e9


def train_as_peer(arguments: list[str]) -> Measurement:
    import peer

    options = peer.parse_options(arguments)
    return Measurement(peer.measure(options, options.batch)["tokens_per_s"], peer.peak_resident())


def time_peer(work: Workload, experts: str, whole_process: bool) -> Measurement:
    if whole_process:
        return time_script(work, [sys.executable, str(HERE / "peer.py"), f"--experts={experts}"])
    return as_peer(train_as_peer, [*work.arguments(), f"--experts={experts}"])


def compare_shape(shape: Shape, folder: Path, rounds: int, peak: Callable[[], float]) -> Row:
    work = workload_of(shape, folder)
    # A forked process leaves out some of PyTorch's own memory.
    whole_process = shape.name == shape.base
    ours = [time_moiety(work, shape.settings)]
    tries = {name: time_peer(work, name, whole_process) for name in ("grouped_mm", "eager")}
    best = max(tries, key=lambda name: tries[name].tokens_per_s)
    theirs = [tries[best]]
    peaks = [peak()]
    sides = [
        partial(time_moiety, work, shape.settings),
        partial(time_peer, work, best, whole_process),
    ]
    for _ in range(rounds - 1):
        for kept, [result] in zip((ours, theirs), in_turn(sides, 1), strict=True):
            kept.append(result)
        peaks.append(peak())
    rates, peer_rates = ([each.tokens_per_s for each in side] for side in (ours, theirs))
    share = statistics.median(rates) * flops_per_token(work) / statistics.median(peaks)
    memory = (max(each.peak_bytes for each in side) / 1e9 for side in (ours, theirs))
    return [
        *(shape.name, f"{shape.batch} × {shape.length}"),
        *(summary(rates, ",.0f"), summary(peer_rates, ",.0f"), f"`{best}`"),
        f"**{ratio(rates, peer_rates):.2f}**",
        f"{share:.0%} of {statistics.median(peaks) / 1e9:.0f} GFLOP/s",
        "{:.2f} / {:.2f}".format(*memory),
    ]


def cases(folder: Path, rounds: int) -> Iterator[tuple[str, Callable[[], Row]]]:
    peak = peak_meter(folder)
    for shape in SHAPES:
        yield shape.name, partial(compare_shape, shape, folder, rounds, peak)
