"""Tiny random transformers models, and the program run on them."""

import copy
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "moiety"
VOCABULARY, LENGTH, BATCH, STEPS = 83, 13, 5, 8

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=36,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=2,
    intermediate_size=29,
    rope_parameters={"rope_type": "default", "rope_theta": 700.0},
    bos_token_id=None,
    eos_token_id=None,
)
WINDOWS = dict(use_sliding_window=True, sliding_window=5)


def rope(rope_type, rope_theta, **more):
    return dict(rope_parameters=dict(rope_type=rope_type, rope_theta=rope_theta, **more))


def yarn(rope_theta, factor, **more):
    settings = rope(
        "yarn", rope_theta, factor=factor, original_max_position_embeddings=4096, **more
    )
    return settings | dict(max_position_embeddings=int(4096 * factor))


LATENT = dict(
    num_key_value_heads=6,
    kv_lora_rank=13,
    q_lora_rank=17,
    qk_nope_head_dim=7,
    qk_rope_head_dim=10,
    v_head_dim=5,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=11,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
)
GROUPED = dict(n_group=4, topk_group=2)
INDEXER = dict(index_topk=16, index_n_heads=3, index_head_dim=12)
DELTA_NET = dict(
    layer_types=["linear_attention", "linear_attention", "full_attention"],
    # A first token's output is normed from nearly nothing. With the usual epsilon, that puts
    # transformers' own fp32 3e-4 from its fp64.
    rms_norm_eps=1e-2,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=7,
    linear_value_head_dim=5,
    head_dim=16,
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=11,
    shared_expert_intermediate_size=19,
)
FAMILIES = {
    "mixtral": dict(num_local_experts=5, num_experts_per_tok=2, head_dim=10, sliding_window=7),
    "olmoe": dict(num_experts=7, num_experts_per_tok=3, attention_bias=True, pad_token_id=1),
    "qwen2_moe": dict(
        num_experts=5,
        num_experts_per_tok=2,
        moe_intermediate_size=11,
        shared_expert_intermediate_size=19,
        mlp_only_layers=[1],
        max_window_layers=2,
        **WINDOWS,
    ),
    "qwen3_moe": dict(
        num_experts=6,
        num_experts_per_tok=3,
        moe_intermediate_size=17,
        head_dim=14,
        norm_topk_prob=True,
        tie_word_embeddings=True,
        pad_token_id=4,
    ),
    "minimax_m2": dict(num_local_experts=5, num_experts_per_tok=2, head_dim=10),
    "granitemoe": dict(
        num_local_experts=5,
        num_experts_per_tok=3,
        head_dim=10,
        attention_bias=True,
        tie_word_embeddings=True,
        pad_token_id=0,
        embedding_multiplier=3.0,
        residual_multiplier=0.4,
        attention_multiplier=0.17,
        logits_scaling=1.7,
    ),
    "granitemoeshared": dict(
        num_local_experts=5,
        shared_intermediate_size=19,
        embedding_multiplier=3.0,
        residual_multiplier=0.22,
        attention_multiplier=1 / 6,
        logits_scaling=6.0,
    ),
    "glm4_moe": dict(
        n_routed_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=11,
        head_dim=12,
        attention_bias=True,
        use_qk_norm=True,
        routed_scaling_factor=2.5,
    ),
    "hy_v3": dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=11, head_dim=10),
    "ernie4_5_moe": dict(moe_num_experts=7, moe_k=3, moe_intermediate_size=11, pad_token_id=0),
    "deepseek_v3": LATENT | GROUPED | yarn(1e4, 40.0, mscale=1.0, mscale_all_dim=1.0),
    "deepseek_v2": LATENT
    | GROUPED
    | yarn(1e4, 40.0, mscale=0.707, mscale_all_dim=0.707)
    | dict(topk_method="group_limited_greedy", routed_scaling_factor=16.0, q_lora_rank=None)
    | dict(kv_lora_rank=14, qk_nope_head_dim=6),  # its RoPE views pairs as complex numbers
    "glm4_moe_lite": LATENT | dict(v_head_dim=17, attention_bias=True),
    "deepseek_v32": LATENT | GROUPED | INDEXER | yarn(1e4, 40.0, mscale=1.0, mscale_all_dim=1.0),
    "glm_moe_dsa": LATENT | INDEXER | dict(indexer_types=["full", "shared", "full"]),
    "gpt_oss": dict(num_local_experts=5, num_experts_per_tok=3, head_dim=10, sliding_window=5)
    | yarn(1.5e5, 32.0, truncate=False)
    | dict(router_aux_loss_coef=0.9),
    "qwen3_next": DELTA_NET | dict(mlp_only_layers=[1], attention_bias=True),
    "qwen3_5_moe_text": DELTA_NET
    | rope("default", 700.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
    "nemotron_h": dict(
        hybrid_override_pattern="ME*-ME",
        num_hidden_layers=6,
        head_dim=10,
        mamba_num_heads=6,
        mamba_head_dim=5,
        n_groups=2,
        ssm_state_size=7,
        n_routed_experts=7,
        num_experts_per_tok=3,
        moe_intermediate_size=11,
        moe_shared_expert_intermediate_size=19,
        moe_latent_size=17,
        routed_scaling_factor=2.5,
        chunk_size=16,
    ),
    "granitemoehybrid": dict(
        layer_types=["mamba", "attention", "mamba"],
        mamba_n_heads=8,
        mamba_n_groups=2,
        mamba_d_state=7,
        mamba_proj_bias=True,
        mamba_chunk_size=16,
        num_local_experts=5,
        shared_intermediate_size=19,
        tie_word_embeddings=True,
        embedding_multiplier=3.0,
        residual_multiplier=0.22,
        attention_multiplier=1 / 6,
        logits_scaling=6.0,
    ),
    "gemma4_text": dict(
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=5,
        head_dim=10,
        global_head_dim=16,
        num_global_key_value_heads=1,
        attention_k_eq_v=True,
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=700.0),
            full_attention=dict(
                rope_type="proportional", partial_rotary_factor=0.25, rope_theta=9e3
            ),
        ),
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=11,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=3.0,
    ),
    "llama": dict(tie_word_embeddings=True),
    "mistral": dict(sliding_window=5, head_dim=10),
    "qwen2": dict(max_window_layers=1, **WINDOWS),
    "qwen3": dict(head_dim=10),
}


def random_model(family, **settings):
    """Every weight is random, norms and biases too, and large enough to show in the loss."""
    torch.manual_seed(5)
    settings = copy.deepcopy(COMMON | FAMILIES[family] | settings)  # a config changes its dicts
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.2)
            if family.startswith(("qwen3_next", "qwen3_5")) and re.search(r"(?<!attn\.)norm", name):
                weight -= 1  # these norms add 1 to it
            if name.endswith("dt_bias"):
                weight -= 3  # so that a state outlasts several chunks
            if name.endswith(("router.scale", "per_expert_scale")):
                weight += 1
            if family == "gpt_oss" and name.endswith("gate_up_proj"):
                weight *= 3  # so that some inputs pass the limit
            # Those inputs, or gates scaled by 16, would make the experts drown the other layers.
            # transformers' own fp32 is then up to 6e-4 from its fp64 after a few steps.
            if family in ("gpt_oss", "deepseek_v2") and name.endswith("experts.down_proj"):
                weight /= 8
            if name.endswith("linear_attn.out_proj.weight"):
                weight /= 4
        for name, bias in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.normal_(0, 0.1)
            if name.endswith("layer_scalar"):
                bias.uniform_(0.5, 1)
    return model


def load(folder):
    """Loads a folder that must have exactly the tensors that transformers expects."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


TOKENS = np.random.default_rng(3).integers(VOCABULARY, size=STEPS * BATCH * LENGTH + 1)
SAMPLES = torch.from_numpy(TOKENS).unfold(0, LENGTH + 1, LENGTH)


def logits_of(model, samples=SAMPLES):
    return model(samples[:, :-1], use_cache=False).logits


def loss_of(model, samples=SAMPLES):
    logits = logits_of(model, samples).flatten(0, 1)
    return torch.nn.functional.cross_entropy(logits, samples[:, 1:].flatten())


class Workspace:
    """A folder with tokens and a configuration, in which the program runs."""

    def __init__(self, path):
        self.path = path
        np.save(path / "tokens.npy", TOKENS)
        self.data = ["data.validation.path=tokens.npy", f"data.sequence_length={LENGTH}"]
        (path / "run.txtpb").write_text(f"""
            output: "run"
            data {{ train {{ path: "tokens.npy" }} shuffle: false }}
            train {{ steps: {STEPS} global_batch: {BATCH} }}
            optimizer {{ learning_rate: 1e-3 schedule: CONSTANT }}""")

    def run(self, *arguments, ranks=1, status=0, input=None):
        launcher = ["mpirun", "--oversubscribe", "-np", str(ranks)] if ranks > 1 else []
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        result = subprocess.run(
            [*launcher, PROGRAM, *arguments, "device=CPU", "parallel.threads=1"],
            cwd=self.path,
            env=os.environ | as_root,
            capture_output=True,
            text=True,
            input=input,
            timeout=300,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout if status == 0 else result.stderr

    def train(self, *overrides, ranks=1):
        """Returns the metrics of each step."""
        self.run("train", "run.txtpb", *self.data, *overrides, ranks=ranks)
        lines = (self.path / "run" / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def tokenize(self, rows, tokenizer, *options, output="ids.jsonl"):
        (self.path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        tool = [ROOT / "tools/moiety-tokenize", "rows.jsonl", "--workers=1", "--force", *options]
        options = ["--tokenizer", tokenizer, "--output", output]
        subprocess.run([*tool, *options], cwd=self.path, check=True, capture_output=True)

    def loss(self, folder, *overrides, ranks=1):
        line = self.run("eval", folder, *self.data, *overrides, ranks=ranks)
        return json.loads(line)["validation_loss"]

    def export(self, *options, ranks=1):
        self.run("export", "run", "exported", *options, ranks=ranks)
        return load(self.path / "exported")


# For 4 ranks. Each has two of the three axes, so that sharded weights meet other replicas too.
OTHER_AXES = [
    ["parallel.pipeline=2", "parallel.context=2", "train.micro_batch=1"],
    [
        "parallel.pipeline=2",
        "parallel.shard_weights=true",
        "parallel.expert=1",
        "train.micro_batch=1",
    ],
    ["parallel.context=2", "parallel.shard_weights=true", "parallel.expert=2"],
]
