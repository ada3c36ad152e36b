"""Training on the CPU beside transformers, over many shapes."""

import json
import statistics
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from compare import (
    HERE,
    LIMITED_TO_AVX2,
    WARM_STEPS,
    Measurement,
    PeerSetting,
    Workload,
    make_workload,
    peer_settings,
    run,
    time_moiety,
    time_script,
)
from side_by_side import Row, as_peer, ratio, summary

HEADER = ["Shape", "Batch", "moiety in BF16", "The peer's best", "Which is", "Ratio", "GB"]
HEADER += ["Both in fp32", "Ratio", "Share of fp32's peak GFLOP/s"]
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
    compiler = ["g++", "-O2", f"-march={'haswell' if LIMITED_TO_AVX2 else 'native'}", "-fopenmp"]
    subprocess.run([*compiler, HERE / "peak.cc", "-o", program], check=True)
    return lambda: float(run([str(program)], {})[0]) * 1e9


def train_as_peer(arguments: list[str]) -> Measurement:
    import peer

    options = peer.parse_options(arguments)
    return Measurement(peer.measure(options, options.batch)["tokens_per_s"], peer.peak_resident())


def time_peer(work: Workload, setting: PeerSetting, whole_process: bool) -> Measurement:
    if whole_process:
        return time_script(work, setting.script())
    return as_peer(train_as_peer, [*work.arguments(), *setting.arguments()])


def compare_shape(shape: Shape, folder: Path, rounds: int, peak: Callable[[], float]) -> Row:
    work = workload_of(shape, folder)
    # A forked process leaves out some of PyTorch's own memory.
    whole_process = shape.name == shape.base and not LIMITED_TO_AVX2
    results: dict[str | PeerSetting, list[Measurement]] = defaultdict(list)

    def rates(side: str | PeerSetting) -> list[float]:
        return [each.tokens_per_s for each in results[side]]

    settings = peer_settings()
    if shape.changes.get("moe_intermediate_size", 0) % 8 != 0:  # grouped_mm needs rows of 16 bytes
        settings = [each for each in settings if each != PeerSetting("bf16", "grouped_mm")]
    peaks = []
    for _ in range(rounds):
        for precision in ("FP32", "BF16"):
            own = [*shape.settings, f"precision={precision}"]
            results[precision].append(time_moiety(work, own))
        for setting in settings:
            results[setting].append(time_peer(work, setting, whole_process))
        peaks.append(peak())
        # Only the faster way to run experts, in each precision, goes on to further rounds.
        settings.sort(key=lambda each: statistics.median(rates(each)))
        settings = list({each.precision: each for each in settings}.values())
    best = max(settings, key=lambda each: statistics.median(rates(each)))
    in_fp32 = next(each for each in settings if each.precision == "fp32")
    share = statistics.median(rates("FP32")) * flops_per_token(work) / statistics.median(peaks)
    memory = (max(each.peak_bytes for each in results[side]) / 1e9 for side in ("BF16", best))
    return [
        *(shape.name, f"{shape.batch} × {shape.length}"),
        *(summary(rates("BF16"), ",.0f"), summary(rates(best), ",.0f"), str(best)),
        f"**{ratio(rates('BF16'), rates(best)):.2f}**",
        "{:.2f} / {:.2f}".format(*memory),
        f"{statistics.median(rates('FP32')):,.0f} / {statistics.median(rates(in_fp32)):,.0f}",
        f"**{ratio(rates('FP32'), rates(in_fp32)):.2f}**",
        f"{share:.0%} of {statistics.median(peaks) / 1e9:.0f}",
    ]


def cases(folder: Path, rounds: int) -> Iterator[tuple[str, Callable[[], Row]]]:
    peak = peak_meter(folder)
    for shape in SHAPES:
        yield shape.name, partial(compare_shape, shape, folder, rounds, peak)
