"""What gpu-check runs. A new feature adds a line here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import speed
from correctness import (
    against_cpu,
    against_cpu_with_teacher,
    against_one_rank,
    doctor,
    large_tests,
    repeats_exactly,
    sanitized_tests,
    unit_tests,
)
from node import Attempt


class Case:
    """Calls `check` with an Attempt and `arguments`. --quick runs it only if `quick`."""

    def __init__(
        self, name: str, check: Callable[..., str], *arguments: Any, quick: bool = True
    ) -> None:
        self.name = name
        self.quick = quick
        self.in_fp32 = "FP32" in arguments
        self.has_peer = check in (speed.peer_training, speed.peer_feature, speed.peer_layer)
        self.run: Callable[[Attempt], str] = lambda attempt: check(attempt, *arguments)


@dataclass(frozen=True)
class Part:
    name: str
    ends_by: float  # a share of the whole time. What a part leaves goes to the next
    timeout_s: float  # for each case
    at_once: int
    cases: list[Case]


DIVERSITY = "loss.diversity=0.1 loss.router_diversity=0.1 loss.importance=0.01"
DROPPING = "model.router.capacity_factor=1 model.router.scoring=SIGMOID"
UNALIGNED = "model.width=60 model.experts.width=44 model.attention.head_size=30"
SHARED = "model.experts.shared_width=64 model.experts.shared_gate=true"
WINDOW = "model.attention.window=48"
PACKED = "data.train.path=documents.jsonl data.isolate_documents=true"
LOOP = "gpu.grouped_gemm=false"
AMPERE = "gpu.grouped_kernel=AMPERE"
SERIAL = "parallel.overlap=false"
MOVING = "parallel.rebalance_every=1"
OFFLOADED = "memory.resident_share=0.5 model.layers=4 parallel.rebalance_every=2"

# Eight rows are learned so fast that, at the usual rate, bf16 and fp32 part ways within four steps.
MEDIA = """data.train.path=media.jsonl model.image.size=16 model.audio.max_frames=32
    model.heads.classes=4 model.heads.actions=2 data.shuffle=false train.global_batch=8
    optimizer.learning_rate=3e-4"""
ENCODED = f"""{MEDIA} model.image.fusion=EARLY model.image.encoder.stem=true
    model.image.connector.pool_to=4 model.audio.fusion=QUERY"""
CONTRASTIVE = f"{ENCODED} model.heads.contrastive_width=16"
# The usual temperature magnifies a cosine's rounding 14 times, which only fp32 can bear.
CONTRASTIVE_BF16 = f"{CONTRASTIVE} model.heads.contrastive_temperature=1"
GATED = f"""{MEDIA} model.image.fusion=GATED model.cross_attention.initial_gate=0.5
    model.audio.fusion=NATIVE model.attention.modality_bias=true model.experts.reserved.audio=2"""
CROSSED = f"""{MEDIA} model.image.fusion=GATED model.audio.fusion=GATED
    model.cross_attention.initial_gate=0.5 model.cross_attention.temperature=2"""
LAYERS = f"""{SHARED} model.norm.kind=LAYER model.norm.placement=SANDWICH model.activation=MIXED
    model.dropout=0.1 loss.label_smoothing=0.1"""
RECIPE = """model.router.groups=4 model.router.top_groups=2 loss.balance_scope=GLOBAL_BATCH
    optimizer.groups.match=layers.0 optimizer.groups.frozen=true diagnostics.every=2"""
YARN = """model.attention.rope_scaling.kind=YARN model.attention.rope_scaling.factor=4
    model.attention.rope_scaling.original_length=32"""
# With heads of the published sizes, which are what cuDNN has kernels for.
DEEPSEEK = f"""{YARN} model.attention.kv_heads=2 model.attention.qk_norm=NONE
    model.attention.head_size=192 model.attention.rope_size=64 model.attention.latent.kv_rank=32
    model.attention.latent.query_rank=48 model.router.gate_scale=2.5 loss.mtp=0.3"""
GPT_OSS = f"""{YARN} {WINDOW} model.attention.full_layers=1 model.attention.sinks=true
    model.router.logit_bias=true model.experts.bias=true model.experts.activation=CLAMPED_SWIGLU"""
SPARSE = f"""{DEEPSEEK} model.attention.indexer.top_k=24 model.attention.indexer.heads=4
    model.attention.indexer.shared_layers=1"""
QWEN35 = """model.recurrence.layers=0 model.recurrence.heads=4 model.recurrence.key_heads=2
    model.attention.output_gate=true model.norm.zero_centered=true"""
NEMOTRON = """model.recurrence.layers=0 model.recurrence.kind=MAMBA2 model.only_mixer_layers=0
    model.experts.gated=false model.experts.activation=RELU2 model.experts.latent_width=32"""
GEMMA = f"""{WINDOW} model.attention.full_layers=1 model.attention.full.head_size=128
    model.attention.full.values_from_keys=true model.attention.value_norm=true model.logit_cap=3
    model.experts.shared_width=64 model.experts.own_norms=true model.experts.activation=TANH_GELU
    model.router.expert_scales=true"""
FEW = "train.global_batch=2"  # where the stand-in interprets the products too
IDENTITY = "model.experts.identity=4 model.router.budget=1.2"
PARTIAL = "model.attention.rope_size=32 model.experts.activation=MIXED"
LORA = "lora.rank=16"
DPO = "data.train.path=pairs.jsonl loss.dpo.beta=0.1 optimizer.learning_rate=3e-4"
MUON = "optimizer.kind=MUON optimizer.qk_clip=0.1 model.attention.qk_norm=NONE"

OPS = [
    Case("doctor", doctor),
    Case("ops in fp32", unit_tests, "Ops.*_fp32_on_@"),
    Case("ops in bf16", unit_tests, "Ops.*_bf16_on_@"),
    Case("model and runtime", unit_tests, "*_@*-Ops.*:LargeAttention.*"),
    Case("attention's values", large_tests, "LargeAttention.Values*_@"),
    Case("attention's bits", large_tests, "LargeAttention.Bits*_@"),
    Case("attention, packed rows", large_tests, "LargeAttention.Packed*_@"),
    Case("attention, long sequences", large_tests, "LargeAttention.Long*_@", quick=False),
    Case("attention, long documents", large_tests, "LargeAttention.Odd*_@", quick=False),
    Case("attention, padded rows", large_tests, "LargeAttention.Padded*_@", quick=False),
    Case("memcheck, fp32", sanitized_tests, "memcheck", "Ops.*_fp32_on_@"),
    Case("memcheck, bf16", sanitized_tests, "memcheck", "Ops.*_bf16_on_@"),
    Case(
        "memcheck, fast paths",
        sanitized_tests,
        "memcheck",
        "KnownAnswers.*_@:FastPaths.*_@:Grouped*_@",
    ),
    # cuBLASLt's bf16 kernels for Hopper fault under racecheck, so bf16 has only ops without a GEMM.
    Case(
        "racecheck",
        sanitized_tests,
        "racecheck",
        "Ops.*_fp32_on_@:Ops.*norm_*_bf16_on_@:Ops.router*_bf16_on_@",
        quick=False,
    ),
]

TRAINING = [
    Case("fp32", against_cpu, "FP32"),
    Case("bf16", against_cpu, "BF16"),
    Case("bf16, no fast paths", against_cpu, "BF16", f"{LOOP} gpu.attention=GEMMS"),
    Case("bf16 repeats", repeats_exactly, "BF16"),
    Case("Ampere's grouped GEMM", against_cpu, "BF16", AMPERE),
    Case("Ampere's grouped GEMM repeats", repeats_exactly, "BF16", 1, AMPERE, quick=False),
    Case("diversity losses", against_cpu, "BF16", DIVERSITY),
    Case("window, shared experts", against_cpu, "BF16", f"{WINDOW} {SHARED}"),
    Case("capacity, sigmoid", against_cpu, "FP32", DROPPING),
    Case("unaligned sizes", against_cpu, "BF16", UNALIGNED),
    Case("packed documents", against_cpu, "BF16", PACKED),
    Case("Gated DeltaNet", against_cpu, "BF16", f"{QWEN35} {PACKED}"),
    Case("Gated DeltaNet, fp32", against_cpu, "FP32", f"{QWEN35} {FEW}", quick=False),
    Case("Mamba-2, ungated experts", against_cpu, "BF16", NEMOTRON),
    Case("recurrence repeats", repeats_exactly, "BF16", 1, f"{QWEN35} {FEW}", quick=False),
    Case("Gemma 4", against_cpu, "BF16", GEMMA),
    Case("sparse attention", against_cpu, "BF16", SPARSE),
    Case("sparse attention, fp32", against_cpu, "FP32", f"{SPARSE} {FEW}", quick=False),
    Case("sparse attention repeats", repeats_exactly, "BF16", 1, f"{SPARSE} {FEW}", quick=False),
    Case("identity experts", against_cpu, "BF16", IDENTITY),
    Case("micro-batches", against_cpu, "BF16", "train.micro_batch=2"),
    Case("recomputed experts", against_cpu, "BF16", "memory.recompute=EXPERTS", quick=False),
    Case("recomputed blocks", against_cpu, "BF16", "memory.recompute=BLOCKS"),
    Case("experts on the host", against_cpu, "BF16", OFFLOADED),
    Case("early and query fusion", against_cpu, "BF16", ENCODED),
    Case("contrastive loss", against_cpu, "FP32", CONTRASTIVE),
    Case("contrastive loss, bf16", against_cpu, "BF16", CONTRASTIVE_BF16),
    Case("gated and native fusion", against_cpu, "FP32", GATED),
    Case("gated fusion, bf16", against_cpu, "BF16", CROSSED, quick=False),
    Case("norms, activations, dropout", against_cpu, "BF16", LAYERS),
    Case("groups and diagnostics", against_cpu, "BF16", RECIPE),
    Case("latent attention, MTP", against_cpu, "BF16", DEEPSEEK),
    Case("sinks, experts' biases", against_cpu, "BF16", GPT_OSS),
    Case("LoRA on 4 bits", against_cpu, "BF16", f"{LORA} lora.quantization=NF4"),
    Case(
        "LoRA on 8 bits, latent",
        against_cpu,
        "BF16",
        f"{LORA} lora.quantization=INT8 {DEEPSEEK} loss.mtp=0",
        quick=False,
    ),
    Case("Muon, QK-clip", against_cpu, "BF16", MUON),
    Case("DPO", against_cpu, "FP32", DPO),
    Case("distillation", against_cpu_with_teacher, "BF16"),
    Case("partial RoPE, learned curves", against_cpu, "BF16", PARTIAL, quick=False),
]

SHARDED = "parallel.shard_weights=true"
STAGES = "parallel.pipeline=2 parallel.virtual_stages=2 train.micro_batch=1"
PAIRED = "train.micro_batch=1 parallel.chunks=1"
RANKS = [
    Case("2 ranks", against_one_rank, 2, "FP32"),
    Case("2 ranks, no overlap", against_one_rank, 2, "FP32", SERIAL),
    Case("3 ranks", against_one_rank, 3, "FP32"),
    Case("3 ranks, no overlap", against_one_rank, 3, "FP32", SERIAL),
    Case("2 ranks, bf16", against_one_rank, 2, "BF16"),
    Case("3 ranks, rebalancing", against_one_rank, 3, "FP32", MOVING),
    Case("3 ranks, relayed", against_one_rank, 3, "FP32", "parallel.ranks_per_host=2"),
    Case(
        "4 ranks, 2 hosts, bf16", against_one_rank, 4, "BF16", f"parallel.ranks_per_host=2 {MOVING}"
    ),
    Case("2 ranks, in pieces", against_one_rank, 2, "BF16", "memory.load_limit=1", quick=False),
    Case("3 ranks, on the host", against_one_rank, 3, "FP32", "parallel.expert=2", OFFLOADED),
    Case("3 ranks, 2 groups, bf16", against_one_rank, 3, "BF16", "parallel.expert=2", DIVERSITY),
    Case("2 ranks, gpt-oss, MTP", against_one_rank, 2, "BF16", MOVING, f"{GPT_OSS} loss.mtp=0.1"),
    Case(
        "2 ranks, LoRA on the host",
        against_one_rank,
        2,
        "BF16",
        "",
        f"{LORA} {OFFLOADED}",
        quick=False,
    ),
    Case("3 ranks, Muon", against_one_rank, 3, "FP32", f"parallel.expert=2 {MOVING}", MUON),
    Case("3 ranks, sharded weights", against_one_rank, 3, "FP32", f"parallel.expert=2 {SHARDED}"),
    Case("2 stages", against_one_rank, 2, "FP32", STAGES, "model.tie_embeddings=true"),
    Case("3 ranks share a sequence, bf16", against_one_rank, 3, "BF16", "parallel.context=3"),
    Case(
        "4 ranks, all axes",
        against_one_rank,
        4,
        "FP32",
        f"{STAGES} parallel.context=2 {SHARDED}",
        quick=False,
    ),
    Case("2 ranks, paired passes, bf16", against_one_rank, 2, "BF16", PAIRED),
    Case(
        "4 ranks, paired stages",
        against_one_rank,
        4,
        "FP32",
        f"{PAIRED} parallel.pipeline=2 parallel.context=2",
        quick=False,
    ),
    Case("2 ranks, media", against_one_rank, 2, "FP32", "", CONTRASTIVE),
]

SPEED = [
    Case("gpu-olmoe", speed.training, "gpu-olmoe"),
    Case("gpu-qwen3", speed.training, "gpu-qwen3"),
    Case("layer", speed.layer),
    Case("all-to-all", speed.all_to_all),
    Case("gpu-olmoe, transformers", speed.peer_training, "gpu-olmoe"),
    Case("gpu-qwen3, transformers", speed.peer_training, "gpu-qwen3", quick=False),
    Case("layer, PyTorch", speed.peer_layer),
    Case("gpu-olmoe, Ampere's grouped GEMM", speed.training, "gpu-olmoe", AMPERE),
    Case("gpu-olmoe, unrepeatable", speed.training, "gpu-olmoe", "gpu.attention=FASTEST"),
    Case("gpu-qwen3, no grouped GEMM", speed.training, "gpu-qwen3", LOOP, quick=False),
]

DOCUMENTS = "data.isolate_documents=true"
FEATURES = [
    Case(name, check, feature)
    for feature in (
        speed.Feature("DeepSeek", "gpu-deepseek"),
        speed.Feature("gpt-oss", "gpu-gpt-oss"),
        speed.Feature("Qwen3.5", "gpu-qwen3.5"),
        speed.Feature("Nemotron", "gpu-nemotron"),
        speed.Feature("LoRA", "gpu-olmoe", LORA, "--lora-rank=16"),
        speed.Feature("packed rows", "gpu-olmoe", DOCUMENTS, "--packed"),
        speed.Feature("packed LoRA", "gpu-olmoe", f"{DOCUMENTS} {LORA}", "--packed --lora-rank=16"),
        speed.Feature("Muon", "gpu-olmoe", "optimizer.kind=MUON", "--muon"),
    )
    for name, check in (
        (feature.name, speed.feature),
        (f"{feature.name}, transformers", speed.peer_feature),
    )
]

# The slowest come last, so that they are the ones to lose if time runs out.
COMPILED = [
    Case("gpu-olmoe, compiled", speed.peer_training, "gpu-olmoe", "--compile", quick=False),
    Case("gpu-qwen3, compiled", speed.peer_training, "gpu-qwen3", "--compile", quick=False),
    Case("layer, compiled", speed.peer_layer, "--compile", quick=False),
]

PARTS = [
    Part("ops", 0.25, 110, 8, OPS),
    Part("training", 0.35, 45, 4, TRAINING),
    Part("ranks", 0.5, 60, 2, RANKS),
    Part("speed", 0.7, 150, 1, SPEED),
    Part("features", 0.9, 60, 1, FEATURES),
    Part("compiled", 1, 150, 1, COMPILED),
]
