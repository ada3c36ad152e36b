"""Cases that measure. A missed target is shown, and fails nothing."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from node import Attempt, Skipped
from peers import BENCH, run_peer

TARGET_TFLOPS = 550  # on an H100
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
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "n_routed_experts": 16,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "sliding_window": 16,
}


@dataclass(frozen=True)
class Feature:
    """A short run that both sides can do."""

    name: str
    workload: str
    settings: str = ""
    peer_options: str = ""


@dataclass(frozen=True)
class Workload:
    config: Path
    micro_batch: int
    micro_batches: int
    length: int
    timed_steps: int


def workload(attempt: Attempt, name: str, short: bool = False) -> Workload:
    config = BENCH / "workloads" / f"{name}.json"
    if attempt.node.on_gpu and (short or attempt.node.quick):
        return Workload(config, 4, 2, 4096, 3)
    if attempt.node.on_gpu:
        return Workload(config, 4, 8, 4096, 4)
    small = attempt.folder / config.name
    sizes = json.loads(config.read_text())
    small.write_text(json.dumps({key: MINIATURE.get(key, size) for key, size in sizes.items()}))
    return Workload(small, 2, 2, 64, 2)


def bench(attempt: Attempt, kind: str, words: list[str], ranks: int = 1) -> Any:
    attempt.run(attempt.node.moiety(["bench", kind, "--out=.", *words], ranks))
    attempt.figures = json.loads((attempt.folder / f"{kind}.json").read_text())
    return attempt.figures


def against_plan(step: dict[str, Any]) -> str:
    """The lines of the profile and of the plan, but for those under a thousandth in both."""
    total = sum(kernel["seconds"] for kernel in step["kernels"])
    lines = ["     ms    plan launches  plan  kernel"]
    for kernel in step["kernels"]:
        planned = kernel["predicted"]
        if max(kernel["seconds"], planned["seconds"]) >= total / 1000:
            times = f"{kernel['seconds'] * 1e3:7.2f} {planned['seconds'] * 1e3:7.2f}"
            launches = f"{kernel['launches']:8} {planned['launches']:5}"
            lines.append(f"{times} {launches}  {kernel['name']}")
    step_ms, planned_ms = step["step_s"] * 1e3, step["predicted_step_s"] * 1e3
    return "\n".join([*lines, f"{step_ms:7.1f} {planned_ms:7.1f} {'':15} the step"])


def time_step(attempt: Attempt, work: Workload, settings: str) -> tuple[Any, str]:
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
    return step, f"{step['tokens_per_s']:,.0f} tokens/s, {tflops:.3g} TFLOP/s"


def describe_counts(step: dict[str, Any]) -> str:
    return (
        f"activations {step['activation_bytes'] / 1e9:.3g} GB, "
        f"{step['launches']} launches, {step['host_waits']} host waits"
    )


def training(attempt: Attempt, name: str, settings: str = "") -> str:
    step, found = time_step(attempt, workload(attempt, name), settings)
    if settings:
        if usual := attempt.node.figures.get(name):
            found += f": {step['tokens_per_s'] / usual['tokens_per_s']:.2f} times the default"
        return found
    shutil.copy(attempt.folder / "timeline.json", attempt.node.out / f"{name}-timeline.json")
    if "H100" in step["device"]:
        met = step["flops_per_rank"] >= TARGET_TFLOPS * 1e12
        found += f" (target {TARGET_TFLOPS} {'met' if met else 'MISSED'})"
    return f"{found}, {describe_counts(step)}\n{against_plan(step)}"


def feature(attempt: Attempt, it: Feature) -> str:
    step, found = time_step(attempt, workload(attempt, it.workload, short=True), it.settings)
    # gpu-check.json has each line of the plan and the profile.
    found += f", {step['predicted_step_s'] / step['step_s']:.2f} times the plan's"
    longest = (f"{each['name']} {each['seconds'] * 1e3:.1f} ms" for each in step["kernels"][:3])
    return f"{found}, {describe_counts(step)}\n{'; '.join(longest)}"


def time_peer(attempt: Attempt, work: Workload, our_case: str, options: list[str]) -> str:
    words = [str(work.config), "--experts=grouped_mm", f"--length={work.length}"]
    words += [f"--batch={work.micro_batch}", f"--accumulate={work.micro_batches}"]
    words += ["--warm-steps=2", f"--steps={2 + work.timed_steps}", *options]
    if "--compile" not in options:  # which would compile each way
        words.append("--choose-attention")
    modules = ["torch", "numpy", "transformers"]
    modules += ["peft" for option in options if option.startswith("--lora")]
    peer = run_peer(attempt, "peer", words, modules)
    found = f"{peer['tokens_per_s']:,.0f} tokens/s"
    if "attention" in peer:
        found += f" with {peer['attention']} attention"
    if "activation_bytes" in peer:
        found += f", activations {peer['activation_bytes'] / 1e9:.3g} GB"
    if peer["batch"] != work.micro_batch:
        found += f" (only micro-batches of {peer['batch']} fit)"
    if ours := attempt.node.figures.get(our_case):
        peer["moiety_speedup"] = ours["tokens_per_s"] / peer["tokens_per_s"]
        found += f": moiety is {peer['moiety_speedup']:.2f} times as fast"
    return found


def peer_training(attempt: Attempt, name: str, *options: str) -> str:
    return time_peer(attempt, workload(attempt, name), name, list(options))


def peer_feature(attempt: Attempt, it: Feature) -> str:
    work = workload(attempt, it.workload, short=True)
    return time_peer(attempt, work, it.name, it.peer_options.split())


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
    peer = run_peer(attempt, "peer_layer", [*map(shape_of, ours), *options], ["torch"])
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
