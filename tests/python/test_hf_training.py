"""Training from a checkpoint takes the same steps as transformers with torch.optim.AdamW."""

import functools
import itertools

import pytest
import torch
from hf_support import BATCH, LENGTH, Workspace, logits_of, loss_of, random_model
from reference_steps import EPSILON, assert_close, take_steps

WEIGHTS = dict(balance=0.02, importance=0.03, diversity=0.1, router_diversity=0.05, z=0.004)


def mean_squared_cosine(rows):
    rows = rows / (rows.square().sum(-1, keepdim=True) + 1e-12).sqrt()
    distinct = ~torch.eye(rows.shape[-2], dtype=torch.bool)
    return (rows @ rows.mT).square()[..., distinct].mean()


def router_of(block):
    return block.gate if hasattr(block, "gate") else block.router


def router_terms(block, states):
    """Our loss terms for one MoE block, from their definitions."""
    logits = states @ router_of(block).weight.T
    experts = logits.shape[-1]
    chosen = logits.topk(router_of(block).top_k).indices
    shares = torch.nn.functional.one_hot(chosen, experts).float().mean((1, 2))
    means = logits.softmax(-1).mean(1)
    tokens = states.flatten(0, 1)
    ones = torch.ones(BATCH * LENGTH, 1)
    outputs = [block.experts(tokens, one.reshape(-1, 1), ones) for one in chosen.unbind(-1)]
    return dict(
        balance=experts * (shares * means).sum(-1).mean(),
        importance=(means.var(-1, correction=0) / means.mean(-1).square()).mean(),
        diversity=mean_squared_cosine(torch.stack(outputs, 1)),
        router_diversity=mean_squared_cosine(router_of(block).weight),
        z=logits.logsumexp(-1).square().mean(),
    )


def routing_margins(block, states):
    """For each sample, the least that a chosen expert's logit exceeds a rejected one's by."""
    best = (states @ router_of(block).weight.T).topk(router_of(block).top_k + 1).values
    return (best[..., -2] - best[..., -1]).amin(1)


@functools.cache
def train_reference(family, diversity):
    """Returns each step's metrics, the final logits, and the samples whose routing is clear."""
    model = random_model(family)
    weights = WEIGHTS | dict(diversity=diversity)
    layers = []
    for layer in model.model.layers:
        moe = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        if hasattr(moe, "experts"):
            moe.register_forward_pre_hook(lambda block, x: layers.append((block, x[0])))

    def terms_of(batch):
        layers.clear()
        step = dict(lm_loss=loss_of(model, batch))
        step["loss"] = step["lm_loss"]
        terms = [router_terms(*layer) for layer in layers]
        for name, weight in weights.items():
            if weight != 0:
                step[f"{name}_loss"] = torch.stack([layer[name] for layer in terms]).mean()
                step["loss"] = step["loss"] + weight * step[f"{name}_loss"]
        return step

    metrics = take_steps(model, terms_of)
    layers.clear()
    logits = logits_of(model).detach()
    # At a tie, rounding decides which expert a token gets, and either is right.
    margins = torch.stack([routing_margins(*layer) for layer in layers]).amin(0)
    return metrics, logits, margins > 2e-5


CASES = itertools.product(["mixtral", "olmoe", "qwen2_moe", "qwen3_moe"], [1, 2, 3, 4])


@pytest.mark.parametrize(("family", "ranks"), [*CASES, ("granitemoe", 3)])
def test_steps_and_exported_logits_agree(tmp_path, family, ranks):
    # Without the diversity loss, experts' outputs travel in another way.
    diversity = WEIGHTS["diversity"] if ranks % 2 else 0
    expected, expected_logits, clear = train_reference(family, diversity)
    random_model(family).save_pretrained(tmp_path / "start", max_shard_size="40KB")
    work = Workspace(tmp_path)
    weights = WEIGHTS | dict(diversity=diversity)
    metrics = work.train(
        "model.pretrained=start",
        "parallel.expert=3",
        f"optimizer.epsilon={EPSILON}",
        *(f"loss.{name}={weight}" for name, weight in weights.items()),
        ranks=ranks,
    )
    assert_close(metrics, expected)
    exported = work.export("--shard-gb", "4e-5")
    assert exported.config.model_type == family
    assert (~clear).sum() <= 2
    assert (logits_of(exported) - expected_logits)[clear].abs().max() < 1e-4
