"""What a user of transformers runs in place of each command. Each returns the seconds it took."""

import os
import time
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import transformers.models.mixtral.modeling_mixtral
import transformers.models.qwen3_moe.modeling_qwen3_moe

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
datasets.disable_progress_bars()


def model_in(folder: Path, experts: str = "grouped_mm") -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation=experts
    )


def flush(paths: list[Path]) -> None:
    for path in paths:
        with path.open() as file:
            os.fsync(file.fileno())


def evaluate(folder: Path, tokens: Path, length: int, experts: str) -> float:
    start = time.perf_counter()
    model = model_in(folder, experts)
    ids = torch.from_numpy(np.load(tokens)[:-1]).view(-1, length)
    with torch.inference_mode():
        for batch in ids.split(8):
            model(input_ids=batch, labels=batch, use_cache=False).loss.item()
    return time.perf_counter() - start


def generate(folder: Path, prompts: list[list[int]], count: int, experts: str) -> float:
    start = time.perf_counter()
    model = model_in(folder, experts)
    sampling = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 0}
    with torch.inference_mode():
        model.generate(torch.tensor(prompts), max_new_tokens=count, eos_token_id=None, **sampling)  # type: ignore[operator, unused-ignore]
    return time.perf_counter() - start


def export(folder: Path, output: Path) -> float:
    """It starts from a model that is in memory already."""
    model = model_in(folder)
    for weight in model.parameters():
        weight.data = weight.data.clone()
    start = time.perf_counter()
    model.save_pretrained(output)
    flush(list(output.iterdir()))
    return time.perf_counter() - start


def save(folder: Path, output: Path) -> float:
    weights = {name: value.clone() for name, value in model_in(folder).state_dict().items()}
    moments = [[value.clone() for value in weights.values()] for _ in range(2)]
    output.mkdir()
    start = time.perf_counter()
    torch.save([weights, moments], output / "state.pt")
    flush([output / "state.pt"])
    return time.perf_counter() - start


def tokenize(corpus: Path, tokenizer: Path, output: Path) -> float:
    start = time.perf_counter()
    encode = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tokenizer))  # type: ignore[no-untyped-call, unused-ignore]
    rows = datasets.Dataset.from_json(str(corpus), cache_dir=str(output))
    rows.map(
        lambda batch: encode(batch["text"], return_attention_mask=False),
        batched=True,
        remove_columns=["text"],
    )
    return time.perf_counter() - start
