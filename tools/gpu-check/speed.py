"""Cases that measure. A missed target is shown, and fails nothing."""

import importlib.util
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from node import HOME, Attempt, Failed, Skipped

BENCH = HOME / "share/bench"
TARGET_TFLOPS = 500  # on an H100
LAYER_KEYS = ("tokens", "width", "expert_width", "experts", "top_k")
# Forward and backward TFLOP/s on an H100, read off the chart in SonicMoE's paper.
PUBLISHED = {
    "24576,1536,256,128,8": {"ScatterMoE": (210, 210), "SonicMoE": (365, 405)},
    "24576,1536,1024,32,2": {"ScatterMoE": (265, 280), "SonicMoE": (465, 470)},
    "32768,4096,1024,128,8": {"ScatterMoE": (380, 350), "SonicMoE": (560, 570)},
}
# Stands in for a workload's sizes on a CPU.
MINIATURE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": 16,
}


@dataclass(frozen=True)
class Workload:
    config: Path
    micro_batch: int
    micro_batches: int
    length: int
    timed_steps: int


def workload(attempt: Attempt, name: str) -> Workload:
    config = BENCH / "workloads" / f"{name}.json"
    if attempt.node.on_gpu:
        return (
            Workload(config, 4, 2, 4096, 2)
            if attempt.node.quick
            else Workload(config, 4, 8, 4096, 4)
        )
    small = attempt.folder / config.name
    small.write_text(json.dumps(json.loads(config.read_text()) | MINIATURE))
    return Workload(small, 2, 2, 64, 2)


def bench(attempt: Attempt, kind: str, words: list[str], ranks: int = 1) -> Any:
    attempt.run(attempt.node.moiety(["bench", kind, "--out=.", *words], ranks))
    attempt.figures = json.loads((attempt.folder / f"{kind}.json").read_text())
    return attempt.figures


def run_peer(attempt: Attempt, script: str, words: list[str], modules: list[str]) -> Any:
    """A peer's trouble is not moiety's failure, but it is shown."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Skipped(f"{sys.executable} has no {module}; set PYTHON to one that has")
    node = attempt.node
    place = [f"--device={node.device}", f"--precision={'bf16' if node.on_gpu else 'fp32'}"]
    try:
        output = attempt.run([sys.executable, str(BENCH / script), *words, *place])
    except Failed as failure:
        raise Skipped(f"the peer did not finish: {failure}") from failure
    attempt.figures = json.loads(output.splitlines()[-1])
    return attempt.figures


def training(attempt: Attempt, name: str, settings: str = "") -> str:
    work = workload(attempt, name)
    words = [
        f"--repeats={work.timed_steps}",
        f"model.hf_config={work.config}",
        f"data.sequence_length={work.length}",
        f"train.micro_batch={work.micro_batch}",
        f"train.global_batch={work.micro_batch * work.micro_batches}",
        "optimizer.schedule=CONSTANT",
        "loss.balance=0.01",
    ]
    step = bench(attempt, "step", words + settings.split())
    tflops = step["flops_per_rank"] / 1e12
    found = f"{step['tokens_per_s']:,.0f} tokens/s, {tflops:.3g} TFLOP/s"
    if settings:
        if usual := attempt.node.figures.get(name):
            found += f": {step['tokens_per_s'] / usual['tokens_per_s']:.2f} times the default"
        return found
    shutil.copy(attempt.folder / "timeline.json", attempt.node.out / f"{name}-timeline.json")
    if "H100" in step["device"]:
        found += f" (target {TARGET_TFLOPS} {'met' if tflops >= TARGET_TFLOPS else 'MISSED'})"
    total = sum(kernel["seconds"] for kernel in step["kernels"])
    longest = (f"{each['name']} {each['seconds'] / total:.0%}" for each in step["kernels"][:4])
    return (
        f"{found}, activations {step['activation_bytes'] / 1e9:.3g} GB\n"
        f"{step['launches']} launches, {step['host_waits']} host waits; {', '.join(longest)}"
    )


def peer_training(attempt: Attempt, name: str, *options: str) -> str:
    work = workload(attempt, name)
    words = [str(work.config), "--experts=grouped_mm", f"--length={work.length}"]
    words += [f"--batch={work.micro_batch}", f"--accumulate={work.micro_batches}"]
    words += ["--warm-steps=2", f"--steps={2 + work.timed_steps}", *options]
    peer = run_peer(attempt, "peer.py", words, ["torch", "numpy", "transformers"])
    found = f"{peer['tokens_per_s']:,.0f} tokens/s"
    if "activation_bytes" in peer:
        found += f", activations {peer['activation_bytes'] / 1e9:.3g} GB"
    if peer["batch"] != work.micro_batch:
        found += f" (only micro-batches of {peer['batch']} fit)"
    if ours := attempt.node.figures.get(name):
        peer["moiety_speedup"] = ours["tokens_per_s"] / peer["tokens_per_s"]
        found += f": moiety is {peer['moiety_speedup']:.2f} times as fast"
    return found


def shape_of(row: dict[str, Any]) -> str:
    return ",".join(str(row[key]) for key in LAYER_KEYS)


def tflops_of(row: dict[str, Any]) -> tuple[float, float]:
    return row["forward_flops"] / 1e12, row["backward_flops"] / 1e12


def describe_layer(row: dict[str, Any]) -> str:
    return "{}: {:.3g}/{:.3g} TFLOP/s".format(shape_of(row), *tflops_of(row))


def ratios(ours: tuple[float, float], theirs: tuple[float, float]) -> str:
    return f"{ours[0] / theirs[0]:.2f}/{ours[1] / theirs[1]:.2f} times"


def layer(attempt: Attempt) -> str:
    node = attempt.node
    words = ["--repeats=3"] if node.quick else []
    if node.quick and not node.on_gpu:
        words.append("--shape=256,64,32,8,2")
    figures = bench(attempt, "layer", words)
    lines = []
    for row in figures["rows"]:
        records = PUBLISHED.get(shape_of(row), {}) if "H100" in figures["device"] else {}
        beside = (f"{ratios(tflops_of(row), rates)} {who}" for who, rates in records.items())
        lines.append(", ".join([describe_layer(row), *beside]))
    return "\n".join(lines)


def peer_layer(attempt: Attempt, *options: str) -> str:
    if "layer" not in attempt.node.figures:
        raise Skipped("it takes its shapes from the case 'layer', which has not passed")
    ours = attempt.node.figures["layer"]["rows"]
    peer = run_peer(attempt, "peer_layer.py", [*map(shape_of, ours), *options], ["torch"])
    return "\n".join(
        f"{describe_layer(theirs)}: moiety is {ratios(tflops_of(row), tflops_of(theirs))} as fast"
        for row, theirs in zip(ours, peer["rows"], strict=True)
    )


def all_to_all(attempt: Attempt) -> str:
    node = attempt.node
    if node.on_gpu and node.gpus < 2:
        raise Skipped("needs 2 GPUs")
    rows = bench(attempt, "all-to-all", [], max(2, node.gpus))["rows"]
    return f"up to {max(row['bytes_per_s'] for row in rows) / 1e9:.3g} GB/s out of each rank"
