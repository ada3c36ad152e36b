"""Texts, conversations and published models for the table of commands. All are random."""

import json
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

DEEPSEEK = json.loads("""{"model_type": "deepseek_v3", "vocab_size": 20000, "hidden_size": 640,
  "num_hidden_layers": 5, "num_attention_heads": 10, "num_key_value_heads": 10, "q_lora_rank": 256,
  "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64,
  "intermediate_size": 1664, "first_k_dense_replace": 1, "moe_intermediate_size": 384,
  "n_routed_experts": 24, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}""")
GPT_OSS = json.loads("""{"model_type": "gpt_oss", "vocab_size": 20000, "hidden_size": 736,
  "num_hidden_layers": 4, "num_attention_heads": 12, "num_key_value_heads": 2,
  "intermediate_size": 736, "num_local_experts": 16}""")
STUDENT = json.loads("""{"model_type": "olmoe", "vocab_size": 20000, "hidden_size": 320,
  "num_hidden_layers": 3, "num_attention_heads": 5, "intermediate_size": 208, "num_experts": 20,
  "num_experts_per_tok": 3, "eos_token_id": 1}""")
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def made_up_texts(lengths: Sequence[int]) -> list[str]:
    """Of so many words each, which occur by Zipf's law."""
    random = np.random.default_rng(1)
    letters = np.array(list("eeeeettttaaaooiinnsshhrrdlcumwfgypb"))
    words = np.array(
        ["".join(random.choice(letters, random.integers(2, 10))) for _ in range(30000)]
    )
    return [" ".join(words[random.zipf(1.2, length) % len(words)]) for length in lengths]


def conversations(count: int, most_answers: int) -> list[Json]:
    random = np.random.default_rng(1)
    sizes = 2 * random.integers(1, most_answers + 1, count)
    texts = iter(made_up_texts(random.integers(5, 120, sizes.sum()).tolist()))
    roles = ("user", "assistant")
    return [
        {"messages": [{"role": roles[at % 2], "content": next(texts)} for at in range(size)]}
        for size in sizes
    ]


def write_rows(path: Path, rows: Sequence[Json]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def chat_tokenizer() -> Any:
    pieces = ByteLevelBPETokenizer()
    marks = ["<|im_start|>", "<|im_end|>"]
    texts = made_up_texts([400] * 1000)
    pieces.train_from_iterator(texts, 20000, 1, show_progress=False, special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call, unused-ignore]
        tokenizer_object=pieces, eos_token=marks[1], chat_template=CHAT_TEMPLATE
    )


def save_chat_tokenizer(folder: Path) -> None:
    chat_tokenizer().save_pretrained(folder)


def save_model(folder: Path, settings: Json) -> Path:
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call, unused-ignore]
    save_chat_tokenizer(folder)
    os.sync()
    return folder


def save_quantized(
    folder: Path, settings: Json, method: Json, quantize: Callable[[str, torch.Tensor], Tensors]
) -> Path:
    """A tensor for which `quantize` gives nothing is stored in bf16."""
    weights, config = save_model(folder, settings) / "model.safetensors", folder / "config.json"
    stored: Tensors = {}
    for name, tensor in load_file(weights).items():
        stored |= quantize(name, tensor) or {name: tensor.bfloat16()}
    save_file(stored, weights, {"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": method}))
    os.sync()
    return folder


def save_in_fp8(folder: Path, settings: Json) -> Path:
    """The peer reads only matrices of whole blocks."""

    def quantize(name: str, tensor: torch.Tensor) -> Tensors:
        if "_proj" not in name or any(size % 128 for size in tensor.shape):
            return {}
        scales = torch.full([size // 128 for size in tensor.shape], 1 / 2048)
        return {name: (tensor * 2048).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return save_quantized(folder, settings, method, quantize)


def save_in_mxfp4(folder: Path, settings: Json) -> Path:
    def quantize(name: str, tensor: torch.Tensor) -> Tensors:
        if not name.endswith("_proj"):
            return {}
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    return save_quantized(folder, settings, {"quant_method": "mxfp4"}, quantize)
