"""Times moiety and transformers in turn, on the same cores, model and tokens."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from zipf import zipf_tokens

HERE = Path(__file__).resolve().parent
MOIETY = HERE.parent.parent / "build" / "moiety"
WARM_STEPS = 2
# These keep glibc from returning the peer's large buffers to the system after every op.
PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
# And these keep all its bf16 kernels.
PEER_ENVIRONMENT |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "100000", "LRU_CACHE_CAPACITY": "100000"}
LIMITED_TO_AVX2 = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"


@dataclass(frozen=True)
class Workload:
    config: Path
    tokens: Path
    batch: int
    length: int
    steps: int

    def arguments(self) -> list[str]:
        """For a peer's script."""
        sizes = [f"--batch={self.batch}", f"--length={self.length}", f"--steps={self.steps}"]
        return [str(self.config), str(self.tokens), f"--warm-steps={WARM_STEPS}", *sizes]


@dataclass(frozen=True)
class PeerSetting:
    precision: str
    experts: str

    def __str__(self) -> str:
        return f"{self.precision}, {self.experts}"

    def arguments(self) -> list[str]:
        return [f"--precision={self.precision}", f"--experts={self.experts}"]

    def script(self) -> list[str]:
        return [sys.executable, str(HERE / "peer.py"), *self.arguments()]


@dataclass(frozen=True)
class Measurement:
    tokens_per_s: float
    peak_bytes: int
    waiting_s: float = 0  # for communication, in a step of the first rank


def run(command: list[str], environment: dict[str, str]) -> tuple[str, int]:
    """The command's output and its peak resident memory."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {' '.join(command)}")
    return output, usage.ru_maxrss * 1024


def make_workload(name: str, batch: int, length: int, steps: int, folder: Path) -> Workload:
    """Random tokens for a file in workloads/, or for the config.json at a path."""
    config = Path(name) if name.endswith(".json") else HERE / "workloads" / f"{name}.json"
    vocabulary = json.loads(config.read_text())["vocab_size"]
    tokens = zipf_tokens(vocabulary, steps * batch * length + 1)
    np.save(folder / "tokens.npy", tokens)
    return Workload(config, folder / "tokens.npy", batch, length, steps)


def moiety_command(work: Workload, output: Path) -> list[str]:
    settings = {
        "output": output,
        "device": "CPU",
        "model.hf_config": work.config,
        "data.train.path": work.tokens,
        "data.sequence_length": work.length,
        "data.shuffle": "false",
        "train.global_batch": work.batch,
        "train.steps": work.steps,
        "optimizer.schedule": "CONSTANT",
        "loss.balance": 0.01,
    }
    return [
        str(MOIETY),
        "train",
        os.devnull,
        *(f"{key}={value}" for key, value in settings.items()),
    ]


def time_moiety(
    work: Workload, extra: Sequence[str] = (), launcher: Sequence[str] = ()
) -> Measurement:
    output = work.tokens.parent / "run"
    _, peak = run([*launcher, *moiety_command(work, output), *extra], {})
    lines = (output / "metrics.jsonl").read_text().splitlines()[WARM_STEPS:]
    shutil.rmtree(output)
    rate, waiting_s = (
        statistics.median(json.loads(line)[key] for line in lines)
        for key in ("tokens_per_s", "exposed_comm_s")
    )
    return Measurement(rate, peak, waiting_s)


def time_script(work: Workload, script: Sequence[str]) -> Measurement:
    output, peak = run([*script, *work.arguments()], PEER_ENVIRONMENT)
    return Measurement(json.loads(output)["tokens_per_s"], peak)


def peer_settings() -> list[PeerSetting]:
    """Without bf16 instructions, PyTorch's bf16 is tens of times slower than its fp32."""
    native = "avx512_bf16" in Path("/proc/cpuinfo").read_text() and not LIMITED_TO_AVX2
    precisions = ["fp32", "bf16"] if native else ["fp32"]
    return [PeerSetting(each, way) for each in precisions for way in ("grouped_mm", "eager")]


def compare(work: Workload, rounds: int, lora_rank: int) -> None:
    adapters = [
        "model.hf_config=",
        f"model.pretrained={work.config.parent}",
        f"lora.rank={lora_rank}",
    ]
    ours: dict[str, list[Measurement]] = {"FP32": [], "BF16": []}
    theirs: dict[PeerSetting, list[Measurement]] = {each: [] for each in peer_settings()}
    for _ in range(rounds):
        for precision, kept in ours.items():
            settings = [f"precision={precision}", *(adapters if lora_rank else ())]
            kept.append(time_moiety(work, settings))
        for setting, kept in theirs.items():
            kept.append(time_script(work, [*setting.script(), f"--lora-rank={lora_rank}"]))

    def show(name: str, measurements: list[Measurement]) -> float:
        rates = [each.tokens_per_s for each in measurements]
        peak = max(each.peak_bytes for each in measurements) / 1e9
        print(
            f"{work.config.stem:12} {name:32} {statistics.median(rates):7.0f} tokens/s"
            f" ({min(rates):.0f} to {max(rates):.0f}), {peak:.2f} GB"
        )
        return statistics.median(rates)

    fp32, bf16 = (show(f"moiety, {name}", kept) for name, kept in ours.items())
    peers = {each: show(f"transformers, {each}", kept) for each, kept in theirs.items()}
    in_fp32 = max(rate for each, rate in peers.items() if each.precision == "fp32")
    print(f"{work.config.stem:12} FP32 is {fp32 / in_fp32:.2f} times the peer's best in fp32")
    print(f"{work.config.stem:12} BF16 is {bf16 / max(peers.values()):.2f} times the peer's best")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark train", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["cpu-fine"],
        help="names in tools/bench/workloads, or paths of config.json files",
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--lora-rank",
        type=int,
        default=0,
        help="train adapters on the weights beside a config.json, against PEFT",
    )
    options = parser.parse_args()
    steps = WARM_STEPS + options.steps
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            work = make_workload(name, options.batch, options.length, steps, Path(folder))
            compare(work, options.rounds, options.lora_rank)


if __name__ == "__main__":
    main()
