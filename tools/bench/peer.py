"""Trains a Hugging Face model with PyTorch, and prints its speed as one line of JSON.

A step is what moiety's is: forward, backward, clipping and AdamW, with the balance loss.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("tokens", type=Path, help="a .npy file of token ids")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--length", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--warm-steps", type=int, required=True)
    parser.add_argument("--experts", required=True, help="eager or grouped_mm")
    options = parser.parse_args()

    torch.manual_seed(1)
    config = AutoConfig.for_model(**json.loads(options.config.read_text()))
    config.router_aux_loss_coef = 0.01 / config.num_experts_per_tok
    model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call, unused-ignore]
        config, experts_implementation=options.experts, attn_implementation="sdpa"
    ).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    size = options.batch * options.length
    tokens = torch.from_numpy(np.load(options.tokens).astype(np.int64))
    seconds = []
    for step in range(options.steps):
        start = time.perf_counter()
        ids = tokens[step * size : (step + 1) * size].view(options.batch, options.length)
        model(input_ids=ids, labels=ids, output_router_logits=True, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"tokens_per_s": size / statistics.median(seconds[options.warm_steps :])}))


if __name__ == "__main__":
    main()
