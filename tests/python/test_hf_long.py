"""Recurrences and sparse attention against transformers, at lengths of several chunks."""

import functools
import json
import sys

import numpy as np
import pytest
import torch
from hf_support import OTHER_AXES, VOCABULARY, Workspace, logits_of, loss_of, random_model
from reference_steps import assert_close
from test_hf_families import ONLY_LANGUAGE, InFloat64, save, train

LENGTH = 150
TOKENS = np.random.default_rng(4).integers(VOCABULARY, size=9 * LENGTH + 1)
SAMPLES = torch.from_numpy(TOKENS).unfold(0, LENGTH + 1, LENGTH)
LONG = [*ONLY_LANGUAGE, f"data.sequence_length={LENGTH}", "train.steps=3", "train.global_batch=3"]
SPARSE = ["deepseek_v32", "glm_moe_dsa"]
FAMILIES = ["qwen3_next", "qwen3_5_moe_text", "nemotron_h", "granitemoehybrid", "gemma4_text"]
FAMILIES += SPARSE


def model_of(family):
    """With few indexer heads, many scores are 0, and torch.topk breaks ties in any way."""
    return random_model(family, **dict(index_n_heads=32) if family in SPARSE else {})


def workspace(path, family):
    save(model_of(family), path / "start")
    work = Workspace(path)
    np.save(path / "tokens.npy", TOKENS)
    return work


@functools.cache
def reference(family):
    model = model_of(family).double()
    model.config._experts_implementation = "eager"
    with InFloat64():
        metrics = train(model, lambda batch: dict(loss=loss_of(model, batch)), SAMPLES.split(3))
        return metrics, logits_of(model, SAMPLES[:1]).detach()


LAYOUTS = [
    (1, []),
    (2, ["memory.recompute=BLOCKS"]),
    (3, ["parallel.context=3"]),
    (4, OTHER_AXES[0]),
]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_steps_and_exported_logits_agree(tmp_path, family, ranks, layout):
    expected, logits = reference(family)
    work = workspace(tmp_path, family)
    assert_close(work.train(*LONG, "loss.indexer=0", *layout, ranks=ranks), expected)
    assert (logits_of(work.export(), SAMPLES[:1]) - logits).abs().max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_have_the_loss_that_they_have_alone(tmp_path, family):
    rows = [row.tolist() for row in SAMPLES[0].split([9, 70, 2, 67, 3])]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps(dict(input_ids=row)) + "\n" for row in rows)
    )
    model = model_of(family)
    total = sum(loss_of(model, torch.tensor([row])).item() * (len(row) - 1) for row in rows)
    packed = ["data.validation.path=rows.jsonl", "data.sequence_length=160"]
    loss = workspace(tmp_path, family).loss("start", *packed)
    assert loss == pytest.approx(total / (LENGTH + 1 - len(rows)), abs=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_follows_transformers(tmp_path, family):
    model, work = model_of(family), workspace(tmp_path, family)
    for length in (7, 70):
        prompt = SAMPLES[0, :length].tolist()
        options = ["--prompt-ids", ",".join(map(str, prompt)), "--temperature", "0", "--json"]
        answer = json.loads(work.run("generate", "start", *options, "--max-tokens", "14"))["ids"]
        logits = logits_of(model, torch.tensor([prompt + answer]))
        assert answer == logits[0, length - 1 :].argmax(-1).tolist()


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
@pytest.mark.parametrize("family", SPARSE)
def test_by_default_the_indexer_learns_its_layers_attention(
    tmp_path, monkeypatch, family, ranks, layout
):
    model = model_of(family).double()
    model.set_attn_implementation("eager")
    source, scores, losses = sys.modules[type(model).__module__], [], []
    select = source.select_indexer_tokens
    monkeypatch.setattr(
        source,
        "select_indexer_tokens",
        lambda *given, **more: scores.append(given[0]) or select(*given, **more),
    )

    def with_gradient(indexer, hidden_states, q_resid, **rest):
        return type(indexer).forward.__wrapped__(
            indexer, hidden_states.detach(), q_resid.detach(), **rest
        )

    def add_loss(attention, inputs, outputs):
        wanted = outputs[1].detach().mean(1)
        logs = scores.pop().masked_fill(wanted == 0, -1e30).log_softmax(-1)
        losses.append(torch.nn.functional.kl_div(logs, wanted, reduction="none").sum(-1).mean())

    for attention in (layer.self_attn for layer in model.model.layers):
        if attention.indexer is not None:
            attention.indexer.forward = functools.partial(with_gradient, attention.indexer)
            attention.register_forward_hook(add_loss)

    def terms_of(batch):
        losses.clear()
        lm_loss = loss_of(model, batch)
        indexer_loss = torch.stack(losses).mean()
        return dict(loss=lm_loss + indexer_loss, indexer_loss=indexer_loss)

    with InFloat64():
        expected = train(model, terms_of, SAMPLES.split(3))
    assert_close(workspace(tmp_path, family).train(*LONG, *layout, ranks=ranks), expected)
