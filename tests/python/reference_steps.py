"""Training steps in PyTorch, to hold the program's metrics against."""

import torch
from hf_support import BATCH, SAMPLES

# With a smaller one, AdamW turns the rounding error of a gradient near 0 into a visible step.
EPSILON = 1e-6
BATCHES = SAMPLES.split(BATCH)


def adamw(weights, epsilon=EPSILON):
    """With a Workspace's settings, for weights by name. The experts' biases are stacked vectors."""
    decays = {weight: weight.ndim > 1 and "bias" not in name for name, weight in weights.items()}
    groups = [
        dict(params=[weight for weight in decays if decays[weight] == wanted], weight_decay=decay)
        for wanted, decay in ((True, 0.1), (False, 0))
    ]
    return torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=epsilon)


def take_steps(model, terms_of, batches=BATCHES, make_optimizer=adamw):
    """Returns each step's metrics. `terms_of` gives those of a batch, among them the loss."""
    learning = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = make_optimizer(learning)
    metrics = []
    for batch in batches:
        terms = terms_of(batch)
        model.zero_grad()
        terms["loss"].backward()
        terms["grad_norm"] = torch.nn.utils.clip_grad_norm_(learning.values(), 1)
        optimizer.step()
        metrics.append({name: value.item() for name, value in terms.items()})
    return metrics


def assert_close(metrics, expected):
    pairs = list(zip(metrics, expected, strict=True))
    gaps = {
        name: max(abs(ours[name] - step[name]) for ours, step in pairs if name in step)
        for name in expected[-1]
    }
    print({name: f"{gap:.1e}" for name, gap in gaps.items()})
    assert all(gap < 1e-4 for gap in gaps.values()), gaps
