"""LoRA takes the steps that PEFT does, and its adapters mean the same there."""

import json
import re
import shutil

import peft
import pytest
import test_hf_published as published
import torch
from hf_support import (
    FAMILIES,
    OTHER_AXES,
    SAMPLES,
    Workspace,
    load,
    logits_of,
    loss_of,
    random_model,
)
from reference_steps import BATCHES, EPSILON, assert_close, take_steps
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

STEPS = 3
TUNE = ["model.pretrained=start", f"train.steps={STEPS}", f"optimizer.epsilon={EPSILON}"]
TUNE += ["loss.balance=0", "optimizer.weight_decay=0.1"]
FRESH = [*TUNE, "lora.rank=3", "optimizer.learning_rate=0.02"]
ONLY_Q = "lora.targets.match=layers.*.attention.q"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
SHIFTING = ["parallel.rebalance_every=1", "memory.resident_share=0.5"]


def adapted(model, path, **settings):
    """Saves the model, and an adapter whose B is not zero. By default, all has one."""
    model.save_pretrained(path / "start")
    unadapted = r"indexer|gate$|router|mixer\.out_proj"  # PEFT refuses the last
    linears = [
        name
        for name, module in model.model.layers.named_modules(prefix="model.layers")
        if isinstance(module, torch.nn.Linear) and not re.search(unadapted, name)
    ]
    has_experts = any(name.endswith(EXPERTS[0]) for name, _ in model.named_parameters())
    usual = dict(r=3, lora_alpha=5, target_modules=linears)
    usual |= dict(target_parameters=EXPERTS if has_experts else None)
    model = peft.get_peft_model(load(path / "start"), peft.LoraConfig(**usual | settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.05)
    model.save_pretrained(path / "first")
    return model


def with_adapter(path, folder):
    return peft.PeftModel.from_pretrained(load(path / "start"), path / folder, is_trainable=True)


def figures_of(metrics):
    return [step[key] for step in metrics for key in ("loss", "grad_norm")]


def assert_same_logits(model, expected):
    # At a tie, rounding decides which expert a token gets, and either is right.
    gaps = (logits_of(model) - expected).abs().amax((1, 2))
    assert gaps.sort().values[-2] < 1e-4


def check_training_and_exports(path, model, *overrides, ranks=1):
    expected = take_steps(model, lambda batch: dict(loss=loss_of(model, batch)), BATCHES[:STEPS])
    work = Workspace(path)
    metrics = work.train(*TUNE, "lora.adapter=first", *overrides, ranks=ranks)
    assert_close(metrics, expected)
    assert metrics[-1]["validation_loss"] == pytest.approx(loss_of(model).item(), abs=1e-4)
    logits = logits_of(model).detach()
    assert (logits - logits_of(load(path / "start"))).abs().max() > 0.1
    work.run("export", "run", "adapter", "--adapter")
    assert_same_logits(with_adapter(path, "adapter"), logits)
    assert_same_logits(work.export("--transformers-only"), logits)
    return work, metrics


@pytest.mark.parametrize("family", FAMILIES)
def test_steps_and_both_exports_agree_with_peft(tmp_path, family):
    model = adapted(random_model(family), tmp_path)
    work, metrics = check_training_and_exports(tmp_path, model)
    assert work.loss("start", "lora.adapter=adapter") == pytest.approx(
        metrics[-1]["validation_loss"], abs=1e-5
    )
    # vLLM reads the experts as the checkpoint has them.
    stacked = any(".experts.lora_A" in key for key in adapter_in(tmp_path / "adapter"))
    assert stacked == family.startswith(("gpt_oss", "granitemoe", "gemma4"))


def adapter_in(folder):
    return load_file(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("family", "ranks", "overrides", "settings"),
    [
        ("gpt_oss", 2, [*SHIFTING, "memory.recompute=EXPERTS"], dict(use_rslora=True)),
        ("deepseek_v3", 3, ["parallel.rebalance_every=1", "memory.recompute=BLOCKS"], {}),
        (
            "mixtral",
            3,
            [*SHIFTING, "parallel.expert=2"],
            dict(
                target_modules=["layers.0.self_attn.q_proj", "v_proj"],
                target_parameters=["layers.1.mlp.experts.down_proj", "layers.2.mlp." + EXPERTS[0]],
                rank_pattern={"v_proj": 5},
                alpha_pattern={"down_proj": 9},
                modules_to_save=["embed_tokens", "lm_head", "model.norm"],
            ),
        ),
    ],
)
def test_no_layout_changes_the_steps(tmp_path, family, ranks, overrides, settings):
    model = adapted(random_model(family), tmp_path, **settings)
    _, metrics = check_training_and_exports(tmp_path, model, *overrides, ranks=ranks)
    assert sum(step["experts_moved"] for step in metrics) > 0


@pytest.mark.parametrize(
    ("family", "axes"), list(zip(["gpt_oss", "granitemoe", "deepseek_v3"], OTHER_AXES, strict=True))
)
def test_no_other_axis_changes_the_steps(tmp_path, family, axes):
    check_training_and_exports(tmp_path, adapted(random_model(family), tmp_path), *axes, ranks=4)


def test_experts_whose_gate_and_up_each_have_an_a_train_as_peft_converts_them(tmp_path):
    random_model("olmoe").save_pretrained(tmp_path / "start")
    names = ["gate_proj", "up_proj", "down_proj"]
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=names).save_pretrained(tmp_path / "first")
    tensors = {}
    for name, weight in published.tensors_in(tmp_path / "start").items():
        if ".experts." in name:
            key = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{key}.lora_A.weight"] = torch.randn(2, weight.shape[1]) / 8
            tensors[f"{key}.lora_B.weight"] = torch.randn(weight.shape[0], 2) / 8
    save_file(tensors, tmp_path / "first" / "adapter_model.safetensors")
    check_training_and_exports(tmp_path, with_adapter(tmp_path, "first"))


def test_a_wrapped_models_adapter_has_its_names(tmp_path):
    model = published.wrapped_model("qwen3_vl_moe")
    work, _ = published.start_from(model, tmp_path)
    ours = work.train(*FRESH)[-1]["validation_loss"]
    before = loss_of(model).item()
    work.run("export", "run", "adapter", "--adapter")
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert ours == pytest.approx(loss_of(model).item(), abs=1e-4) != before


def test_new_tokens_learn_and_the_adapter_holds_them(tmp_path):
    model = random_model("qwen3_moe")
    work, _ = published.start_from(model, tmp_path)
    ours = work.train(*FRESH, "model.vocabulary=90")[-1]["validation_loss"]
    work.run("export", "run", "adapter", "--adapter")
    model.resize_token_embeddings(90, mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert ours == pytest.approx(loss_of(model).item(), abs=1e-4)
    again = work.loss("start", "lora.adapter=adapter", "model.vocabulary=90")
    assert ours == pytest.approx(again, abs=1e-5)


def test_adapters_start_as_in_peft(tmp_path):
    model = random_model("granitemoe")
    work, _ = published.start_from(model, tmp_path)
    said = work.run("train", "run.txtpb", *work.data, *FRESH, "optimizer.learning_rate=0")
    assert "vLLM misreads" in work.run("export", "run", "adapter", "--adapter")
    ours = adapter_in(tmp_path / "adapter")
    adapted(model, tmp_path)
    theirs = adapter_in(tmp_path / "first")
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    assert f" {sum(v.numel() for v in theirs.values()):,} parameters learn" in said
    assert not any(v.any() for k, v in ours.items() if "lora_B" in k)
    units = torch.cat([v.flatten() * v.shape[1] ** 0.5 for k, v in ours.items() if "lora_A" in k])
    assert 0.99 < units.abs().max() <= 1
    assert [units.mean(), units.var()] == pytest.approx([0, 1 / 3], abs=0.02)


def test_checkpoints_leave_out_the_base_and_verify_it(tmp_path):
    work, tensors = published.start_from(random_model("glm4_moe").bfloat16(), tmp_path)
    whole = figures_of(work.train(*FRESH))
    assert "base_is_bf16: true" in (tmp_path / "run" / "config.txtpb").read_text()
    shutil.rmtree(tmp_path / "run")
    work.train(*FRESH, "train.steps=1")
    (checkpoint,) = (tmp_path / "run" / "checkpoints").glob("step-*")
    assert all(".lora_" in key for key in published.tensors_in(checkpoint))
    assert "\nversion: 2\n" in (checkpoint / "manifest.txtpb").read_text()

    (tmp_path / "start").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "wide")
    published.rewrite(tmp_path / "wide", {k: v.float() for k, v in tensors.items()})
    for command in (["train", "run.txtpb", *FRESH], ["eval", "run"], ["export", "run", "out"]):
        assert "If it has moved" in work.run(*command, *work.data, status=2)
        changed = work.run(*command, *work.data, "model.pretrained=wide", status=2)
        assert "trained on other weights" in changed
    metrics = work.train(*FRESH, "model.pretrained=moved")
    assert figures_of(metrics) == whole
    assert work.loss("run", ranks=2) == pytest.approx(metrics[-1]["validation_loss"], abs=1e-5)
    # Holding the base in bf16 changes no bit.
    shutil.rmtree(tmp_path / "run")
    assert figures_of(work.train(*FRESH, "model.pretrained=wide")) == whole


def test_a_resumed_run_keeps_its_base_and_needs_no_other_file(tmp_path):
    adapted(random_model("mixtral"), tmp_path, modules_to_save=["model.norm"])
    work = Workspace(tmp_path)
    settings = [*TUNE, "lora.adapter=first"]
    rounding = ["lora.quantization=NF4", "lora.unquantized=layers.*.attention"]
    whole = figures_of(work.train(*settings, *rounding))
    shutil.rmtree(tmp_path / "run")
    unused = tmp_path / "start" / "consolidated.safetensors"
    shutil.copy(tmp_path / "start" / "model.safetensors", unused)
    work.train(*settings, *rounding, "train.steps=1")
    unused.unlink()
    shutil.rmtree(tmp_path / "first")
    assert figures_of(work.train(*settings)) == whole
    longer = [*settings, "train.steps=4", "lora.quantization=INT8"]
    assert "lora.quantization: NF4 -> INT8" in work.run("train", "run.txtpb", *work.data, *longer)


def test_an_adapter_is_refused_for_an_amended_model(tmp_path):
    work, _ = published.start_from(random_model("glm4_moe", tie_word_embeddings=True), tmp_path)
    amendments = ["model.attention.rope_theta=500", "model.router.top_k=4"]
    work.train(*FRESH, *amendments, "train.steps=1")
    error = work.run("export", "run", "adapter", "--adapter", status=2)
    assert " or ".join(amendments) in error
    shutil.rmtree(tmp_path / "run")
    work.train(*FRESH, "model.vocabulary=90", "lora.learn=final_norm", "train.steps=1")
    assert "model.vocabulary=90" in work.run("export", "run", "adapter", "--adapter", status=2)

    # A head that learns apart from the embedding is one of modules_to_save.
    shutil.rmtree(tmp_path / "run")
    ours = work.train(*FRESH, "model.tie_embeddings=false", "lora.learn=head")
    work.run("export", "run", "adapter", "--adapter")
    theirs = loss_of(with_adapter(tmp_path, "adapter")).item()
    assert ours[-1]["validation_loss"] == pytest.approx(theirs, abs=1e-4)


NF4 = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1]


@pytest.mark.parametrize(
    ("kind", "levels", "overrides"),
    [
        ("NF4", torch.tensor(NF4), SHIFTING),
        ("INT8", torch.arange(-127, 128) / 127, SHIFTING[:1]),
    ],
)
def test_a_quantized_base_computes_what_its_export_does(tmp_path, kind, levels, overrides):
    work, tensors = published.start_from(random_model("deepseek_v3", hidden_size=75), tmp_path)
    settings = [*FRESH, f"lora.quantization={kind}"]
    spread = work.train(*settings, *overrides, ranks=2)
    assert sum(step["experts_moved"] for step in spread) > 0
    merged = work.export("--transformers-only")
    assert spread[-1]["validation_loss"] == pytest.approx(loss_of(merged).item(), abs=1e-4)
    ids = ",".join(map(str, SAMPLES[0, :7].tolist()))
    options = ["--prompt-ids", ids, "--temperature", "0", "--max-tokens", "12", "--json"]
    expected = merged.generate(SAMPLES[:1, :7], max_new_tokens=12, do_sample=False)[0, 7:]
    assert json.loads(work.run("generate", "run", *options))["ids"] == expected.tolist()

    def nearest(block):
        scale = block.abs().amax(1, keepdim=True)
        return levels[(block / scale).unsqueeze(-1).sub(levels).abs().argmin(-1)] * scale

    for name in [name for name in tensors if "proj" in name]:
        tensors[name] = torch.cat([nearest(block) for block in tensors[name].split(64, 1)], 1)
    published.rewrite(tmp_path / "start", tensors)
    shutil.rmtree(tmp_path / "run")
    assert figures_of(spread) == pytest.approx(figures_of(work.train(*FRESH)), abs=1e-4)


def in_mxfp4(name, shape):
    blocks = published.random_bytes(shape[0], shape[2], shape[1] // 32, 16)
    scales = published.random_bytes(*blocks.shape[:-1], low=119, high=124)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


def in_int4(name, shape):
    stored, values = published.as_int4(name, shape)
    stored[f"{name}_scale"] = stored[f"{name}_scale"][:, ::2]
    return stored, values


@pytest.mark.parametrize(
    ("family", "kind", "method", "part", "settings"),
    [
        ("gpt_oss", "MXFP4", in_mxfp4, "up_proj", dict(quant_method="mxfp4")),
        ("ernie4_5_moe", "FP8", published.as_fp8, "proj", dict(quant_method="fp8")),
        ("mixtral", "INT4", in_int4, "experts", published.packed_as(group_size=32)),
    ],
)
def test_a_checkpoints_own_blocks_are_kept_exactly(
    tmp_path, monkeypatch, family, kind, method, part, settings
):
    monkeypatch.setattr(published, "BLOCK", (128, 128))
    model = random_model(family, hidden_size=192, num_hidden_layers=2)
    work, tensors = published.start_from(model, tmp_path)
    biases = {name: tensors.pop(name) for name in list(tensors) if name.endswith("_bias")}
    stored = published.quantize(tensors, method, part)[0] | biases
    published.rewrite(tmp_path / "start", stored, quantization_config=settings)
    kept = figures_of(work.train(*FRESH))
    assert f"quantization: {kind}" in (tmp_path / "run" / "config.txtpb").read_text()
    shutil.rmtree(tmp_path / "run")
    assert figures_of(work.train(*FRESH, "lora.quantization=NONE")) == kept


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    adapted(random_model("qwen3_moe"), tmp_path)
    work = Workspace(tmp_path)
    path = tmp_path / "first" / "adapter_config.json"
    usual = json.loads(path.read_text())

    def complaint(*overrides):
        return work.run("train", "run.txtpb", *work.data, *TUNE, *overrides, status=2)

    for key, value in dict(
        use_dora=True, bias="all", init_lora_weights="pissa", peft_type="IA3", peft_version="0.18.1"
    ).items():
        path.write_text(json.dumps(usual | {key: value}))
        assert f"{key} is" in complaint("lora.adapter=first")
    path.write_text(json.dumps(usual | dict(r=4)))
    assert "has rank 3" in complaint("lora.adapter=first")
    path.write_text(json.dumps(usual))
    assert "its own rank" in complaint("lora.adapter=first", "lora.rank=8")
    assert "attention.k" in complaint("lora.adapter=first", "lora.rank=3", "lora.alpha=5", ONLY_Q)
    router = "base_model.model.model.layers.0.mlp.gate.lora_A.weight"
    tensors = adapter_in(tmp_path / "first") | {router: torch.zeros(3, 36)}
    save_file(tensors, tmp_path / "first" / "adapter_model.safetensors")
    assert router in complaint("lora.adapter=first")
    assert "needs a lora.rank" in complaint("lora.quantization=NF4")
    assert "layers.*.attention.q" in complaint("lora.rank=2", "lora.targets.match=q_proj")
    assert "lora.learn" in complaint("lora.rank=2", "optimizer.groups.match=embedding")
    work.train(*FRESH, "lora.learn=layers.*.router")
    assert "router.weight" in work.run("export", "run", "adapter", "--adapter", status=2)
