"""Trains a model with early fusion in PyTorch, and prints its speed as one line of JSON.

The decoder is transformers' Mixtral. A step is what moiety's is, but its images are decoded and
normalised beforehand. As in moiety, only the rows that have a target get logits.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM


class EncoderBlock(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        found = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.output(found.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.dense(x)
        return result


class Model(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        config = AutoConfig.for_model(**json.loads(options.config.read_text()))
        self.balance = 0.01 / config.num_experts_per_tok
        self.decoder = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call, unused-ignore]
            config, experts_implementation=options.experts, attn_implementation="sdpa"
        )
        width = options.width
        self.stem = nn.Linear(3 * options.patch**2, width)
        self.positions = nn.Parameter(
            0.02 * torch.randn((options.size // options.patch) ** 2, width)
        )
        self.tower = nn.Sequential(
            *(EncoderBlock(width, options.heads) for _ in range(options.layers)),
            nn.LayerNorm(width),
            nn.Linear(width, config.hidden_size),
        )

    def forward(self, patches: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
        media = self.tower(self.stem(patches) + self.positions)
        text = self.decoder.get_input_embeddings()(answers[:, :-1])
        result = self.decoder(
            inputs_embeds=torch.cat([media, text], 1),
            logits_to_keep=answers.shape[1],
            output_router_logits=True,
            use_cache=False,
        )
        loss = functional.cross_entropy(result.logits.flatten(0, 1), answers.flatten())
        total: torch.Tensor = loss + self.balance * result.aux_loss
        return total


def measure(options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(1)
    model = Model(options).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    if options.compile:
        model.compile()  # type: ignore[no-untyped-call, unused-ignore]
    seconds = []
    for _ in range(options.steps):
        patches = 2 * torch.rand(options.batch, len(model.positions), 3 * options.patch**2) - 1
        answers = torch.randint(ord("a"), ord("z") + 1, (options.batch, options.answer + 1))
        start = time.perf_counter()
        model(patches, answers).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    tokens = options.batch * (len(model.positions) + options.answer)
    return {
        "tokens_per_s": tokens / statistics.median(seconds[options.warm_steps :]),
        "parameters": sum(weight.numel() for weight in model.parameters()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the decoder's config.json")
    for name in ("size", "patch", "width", "layers", "heads"):
        parser.add_argument(f"--{name}", type=int, required=True, help="of the image encoder")
    parser.add_argument("--answer", type=int, required=True, help="tokens after each image")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--warm-steps", type=int, required=True)
    parser.add_argument("--experts", required=True, help="eager or grouped_mm")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    print(json.dumps(measure(parser.parse_args())))


if __name__ == "__main__":
    main()
