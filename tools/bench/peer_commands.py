"""What a user of transformers runs in place of each command. Each returns the seconds it took."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import torch
import transformers
import transformers.integrations.finegrained_fp8
import transformers.integrations.mxfp4
import transformers.models.deepseek_v3.modeling_deepseek_v3
import transformers.models.gpt_oss.modeling_gpt_oss
import transformers.models.mixtral.modeling_mixtral
import transformers.models.qwen3_moe.modeling_qwen3_moe
from torch.nn import functional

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


def chat(folder: Path, questions: list[str], count: int, experts: str) -> float:
    start = time.perf_counter()
    model: Any = model_in(folder, experts)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        with torch.inference_mode():
            answer = model.generate(prompt, max_new_tokens=count)[0, prompt.shape[1] :]
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})
    return time.perf_counter() - start


def export(folder: Path, output: Path, adapter: Path | None = None, merges: bool = False) -> float:
    """It starts from a model that is in memory already."""
    model: Any = model_in(folder)
    if adapter is not None:
        model = peft.PeftModel.from_pretrained(model, adapter)
    for weight in model.parameters():
        weight.data = weight.data.clone()
    start = time.perf_counter()
    (model.merge_and_unload() if merges else model).save_pretrained(output)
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


def tokenize_conversations(corpus: Path, folder: Path, output: Path) -> float:
    start = time.perf_counter()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    rows = datasets.Dataset.from_json(str(corpus), cache_dir=str(output))
    rows.map(
        lambda batch: tokenizer.apply_chat_template(
            batch["messages"], return_assistant_tokens_mask=True
        ),
        batched=True,
        remove_columns=["messages"],
    )
    return time.perf_counter() - start


def step_seconds(model: Any, loss_of: Callable[[int], torch.Tensor], steps: int) -> float:
    """The median, without the first step."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)
    seconds = []
    for step in range(steps):
        start = time.perf_counter()
        loss_of(step).backward()  # type: ignore[no-untyped-call, unused-ignore]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def dpo_step(folder: Path, sides: np.ndarray, prompt: int, experts: str) -> float:
    """`sides` is [steps, pairs, 2, tokens]. The reference's scores count as known, and only the
    answers get logits."""
    model = model_in(folder, experts)

    def loss_of(step: int) -> torch.Tensor:
        ids = torch.from_numpy(sides[step]).flatten(0, 1)
        answers = ids[:, prompt:]
        logits = model(ids[:, :-1], use_cache=False, logits_to_keep=answers.shape[1]).logits
        losses = functional.cross_entropy(logits.flatten(0, 1), answers.flatten(), reduction="none")
        chosen, rejected = -losses.view(-1, 2, answers.shape[1]).sum(-1).T
        return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    return step_seconds(model, loss_of, len(sides))


def distillation_step(folder: Path, teacher_folder: Path, ids: np.ndarray, experts: str) -> float:
    """`ids` is [steps, sequences, tokens]."""
    model, teacher = model_in(folder, experts), model_in(teacher_folder, experts)

    def loss_of(step: int) -> torch.Tensor:
        batch = torch.from_numpy(ids[step])
        with torch.no_grad():
            wanted = teacher(batch[:, :-1], use_cache=False).logits.flatten(0, 1).log_softmax(-1)
        found = model(batch[:, :-1], use_cache=False).logits.flatten(0, 1).log_softmax(-1)
        divergence = functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
        return functional.nll_loss(found, batch[:, 1:].flatten()) + divergence

    return step_seconds(model, loss_of, len(ids))
