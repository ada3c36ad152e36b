"""Checkpoints as they are published: quantised, wrapped, and with tensors that are not trained."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from hf_support import COMMON, FAMILIES, Workspace, load, logits_of, loss_of, random_model, rope
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_layers import MtpModel

ONE_STEP = ["model.pretrained=start", "train.steps=1"]
STILL = [*ONE_STEP, "optimizer.learning_rate=0"]
BLOCK = (8, 5)
FP8 = dict(quant_method="fp8", weight_block_size=BLOCK)
INTEGERS = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=16)


def packed_as(**weights):
    groups = dict(group_0=dict(weights=INTEGERS | weights))
    return dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=groups)


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors, **settings):
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config_in(folder) | settings))


def start_from(model, path):
    model.save_pretrained(path / "start")
    return Workspace(path), tensors_in(path / "start")


def export(work, *options, ranks=1):
    """Returns what the program said, and the tensors."""
    shutil.rmtree(work.path / "exported", ignore_errors=True)
    said = work.run("export", "run", "exported", *options, ranks=ranks)
    assert "quantization_config" not in (work.path / "exported" / "config.json").read_text()
    return said, tensors_in(work.path / "exported")


def assert_same(tensors, expected):
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def as_fp8(name, shape, scale_type=torch.float32):
    """Random codes and scales, and what transformers makes of them."""
    grid = [
        *shape[:-2],
        *(-(-size // block) for size, block in zip(shape[-2:], BLOCK, strict=True)),
    ]
    codes = random_bytes(*grid[:-2], grid[-2] * BLOCK[0], grid[-1] * BLOCK[1])
    codes[codes % 128 == 127] = 1  # those are NaN
    codes = codes.view(torch.float8_e4m3fn)
    scales = (
        random_bytes(*grid, low=114, high=118).view(scale_type)
        if (scale_type.itemsize == 1)
        else (torch.rand(grid) / 500).to(scale_type)
    )
    # It takes only whole blocks.
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    cut = (..., slice(shape[-2]), slice(shape[-1]))
    return {name: codes[cut], f"{name}_scale_inv": scales}, values[cut]


def as_int4(name, shape):
    rows, width = shape
    words = torch.randint(-(2**31), 2**31, (rows, -(-width // 8)), dtype=torch.int32)
    scales = (torch.rand(rows, -(-width // 16)) / 20).bfloat16()
    codes = torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1)
    stored = dict(packed=words, scale=scales, shape=torch.tensor(shape, dtype=torch.int32))
    values = (codes[:, :width] - 8) * scales.float().repeat_interleave(16, 1)[:, :width]
    return {f"{name}_{key}": tensor for key, tensor in stored.items()}, values


def quantize(tensors, method, part="proj", **options):
    """Returns the tensors to store, and those that they stand for."""
    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if part in name and tensor.ndim > 1:
            del stored[name]
            entries, values[name] = method(name, tensor.shape, **options)
            stored |= entries
    return stored, values


@pytest.mark.parametrize(
    ("family", "scale_type", "ranks"),
    [
        ("qwen3_moe", torch.float32, 1),
        ("deepseek_v3", torch.uint8, 3),
        ("granitemoe", torch.float8_e8m0fnu, 1),
        ("minimax_m2", torch.bfloat16, 1),
    ],
)
def test_fp8_blocks_load_as_transformers_dequantises_them(tmp_path, family, scale_type, ranks):
    work, tensors = start_from(random_model(family), tmp_path)
    part = {"granitemoe": "_linear", "minimax_m2": "experts"}.get(family, "proj")
    stored, values = quantize(tensors, as_fp8, part, scale_type=scale_type)
    rewrite(tmp_path / "start", stored, quantization_config=FP8)
    work.train(*STILL, ranks=ranks)
    shutil.rmtree(tmp_path / "start")
    assert_same(export(work)[1], values)
    assert config_in(tmp_path / "exported").get("num_nextn_predict_layers", 0) == 0


def test_mxfp4_loads_as_transformers_dequantises_it(tmp_path):
    model = random_model("gpt_oss", hidden_size=64, intermediate_size=96)
    work, values = start_from(model, tmp_path)
    stored = dict(values)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        scales = stored[f"{name}_scales"] = random_bytes(*blocks.shape[:-1], low=119, high=124)
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rewrite(tmp_path / "start", stored, quantization_config=dict(quant_method="mxfp4"))
    work.train(*STILL, "parallel.expert=1", ranks=2)
    assert_same(export(work)[1], values)


def test_transposed_experts_of_several_bands_come_back_the_same(tmp_path):
    sizes = dict(hidden_size=601, intermediate_size=907, num_hidden_layers=1)
    model = random_model("gpt_oss", num_local_experts=2, num_experts_per_tok=1, **sizes)
    work, tensors = start_from(model.bfloat16(), tmp_path)
    data = ["model.pretrained=start", "data.sequence_length=2", "train.global_batch=1"]
    work.run("train", "run.txtpb", *STILL, *data)
    assert_same(export(work, "--dtype", "bf16")[1], tensors)


def test_other_methods_and_wrong_scales_are_refused_only_when_weights_are_read(tmp_path):
    work, tensors = start_from(random_model("qwen3_moe"), tmp_path)
    fp8, int4 = quantize(tensors, as_fp8)[0], quantize(tensors, as_int4)[0]
    name = "model.layers.1.self_attn.q_proj.weight"
    unscaled = {key: tensor for key, tensor in fp8.items() if key != f"{name}_scale_inv"}
    for stored, settings, complaint in [
        (unscaled, FP8, f"there is no {name}_scale_inv"),
        (fp8, FP8 | dict(weight_block_size=[8, 6]), "blocks of 8 by 6 need"),
        (fp8, FP8 | dict(weight_block_size=[0, 5]), "weight_block_size cannot be"),
        (fp8, None, "is F8_E4M3"),
        (int4, packed_as(symmetric=False), "quantised by compressed-tensors"),
        (int4 | {f"{name}_shape": torch.tensor([84, 99])}, packed_as(), "84 rows of 99"),
        (tensors, dict(quant_method="gptq"), "quantised by gptq"),
    ]:
        rewrite(tmp_path / "start", stored, quantization_config=settings)
        assert complaint in work.run("train", "run.txtpb", *ONE_STEP, status=2)
        assert not (tmp_path / "run" / "config.txtpb").exists()
    work.run("plan", "run.txtpb", *ONE_STEP)
    work.train("model.hf_config=start", "train.steps=1")
    export(work)


def wrapped_model(name, **outer):
    torch.manual_seed(5)
    vision = dict(hidden_size=8, intermediate_size=6, patch_size=2)
    if name == "kimi_k25":
        text = COMMON | FAMILIES["deepseek_v3"] | dict(model_type="deepseek_v3", num_mtp_layers=0)
        vision |= dict(num_hidden_layers=1, num_attention_heads=2, pos_emb_height=2)
        outer |= dict(projection_hidden_size=8)
    elif name == "qwen3_5_moe":
        text = COMMON | FAMILIES["qwen3_5_moe_text"]
        vision |= dict(depth=1, num_heads=2, out_hidden_size=36)
    elif name == "gemma4":
        text = COMMON | FAMILIES["gemma4_text"]
        vision |= dict(num_hidden_layers=1, position_embedding_size=4, head_dim=4)
    else:
        text = COMMON | FAMILIES["qwen3_moe"] | dict(norm_topk_prob=False)
        text |= rope("default", 700.0, mrope_section=[3, 2, 2], mrope_interleaved=True)
        vision |= dict(depth=1, num_heads=2, out_hidden_size=36, deepstack_visual_indexes=[0])
    config = transformers.AutoConfig.for_model(
        name, text_config=copy.deepcopy(text), vision_config=vision, **outer
    )
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight.normal_(1 if "norm" in key else 0, 0.2)
    return model


def load_wrapped(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()), report
    return model


def is_of_tower(name):
    return "language_model" not in name and "lm_head" not in name


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "kimi_k25", "qwen3_5_moe", "gemma4"])
def test_a_wrapped_model_trains_and_keeps_its_tower(tmp_path, name):
    model = wrapped_model(name, tie_word_embeddings=False)
    work, tensors = start_from(model, tmp_path)
    (tmp_path / "start" / "preprocessor_config.json").write_text('{"patch_size": 2}')
    assert work.loss("start") == pytest.approx(loss_of(model).item(), abs=1e-5)
    loss = work.train(*ONE_STEP, "model.router.top_k=2")[-1]["validation_loss"]
    exported = export(work, "--transformers-only", "--shard-gb", "5e-5", ranks=2)[1]
    assert exported.keys() == tensors.keys()
    assert all(torch.equal(exported[k], v) for k, v in tensors.items() if is_of_tower(k))
    assert (tmp_path / "exported" / "preprocessor_config.json").exists()
    again = load_wrapped(tmp_path / "exported")
    assert loss_of(again).item() == pytest.approx(loss, abs=1e-5)
    before, after = (each.config.text_config.rope_parameters for each in (model, again))
    assert after.get("mrope_section") == before.get("mrope_section")

    export(work, "--transformers-only", "--trained-only")
    assert loss_of(load(tmp_path / "exported")).item() == pytest.approx(loss, abs=1e-5)


def test_qwen3_vl_with_transposed_fp8_experts(tmp_path):
    work, tensors = start_from(wrapped_model("qwen3_vl_moe"), tmp_path)
    tensors = {k: v.mT if ".experts." in k else v for k, v in tensors.items()}
    stored, values = quantize(tensors, as_fp8, ".experts.")
    rewrite(tmp_path / "start", stored, quantization_config=FP8)
    loss = work.train(*STILL)[-1]["validation_loss"]
    assert_same(export(work)[1], values)
    assert loss_of(load_wrapped(tmp_path / "exported")).item() == pytest.approx(loss, abs=1e-5)


def test_kimi_with_packed_integers(tmp_path):
    work, tensors = start_from(wrapped_model("kimi_k25"), tmp_path)
    tensors = {k.replace("model.blocks.", "model.layers."): v for k, v in tensors.items()}
    stored, values = quantize(tensors, as_int4, ".experts.")
    text = config_in(tmp_path / "start")["text_config"]
    text |= dict(model_type="kimi_k2", quantization_config=packed_as())
    rewrite(tmp_path / "start", stored, text_config=text)
    work.train(*STILL)
    assert_same(export(work)[1], values)
    load_wrapped(tmp_path / "exported")


def test_a_tower_that_is_gone_or_changed_is_never_passed_over(tmp_path):
    work, tensors = start_from(wrapped_model("qwen3_vl_moe"), tmp_path)
    work.train(*STILL)
    (tmp_path / "start").rename(tmp_path / "moved")
    assert "--trained-only" in work.run("export", "run", "out", status=2)
    assert_same(export(work, "model.pretrained=moved")[1], tensors)
    name = "model.visual.pos_embed.weight"
    rewrite(tmp_path / "moved", tensors | {name: tensors[name] + 1})
    said = work.run("export", "run", "out", "model.pretrained=moved", status=2)
    assert f"{name} has changed" in said
    assert not (tmp_path / "out").exists()
    branch = ["model.pretrained=moved", "output=branch", "checkpoint.branch_from=run"]
    work.run("train", "run.txtpb", *work.data, *branch, "train.steps=2")
    assert f"{name} has changed" in work.run("export", "branch", "out", status=2)


def test_a_wrapped_config_alone_exports_as_the_text_family(tmp_path):
    wrapped_model("qwen3_vl_moe").config.save_pretrained(tmp_path / "start")
    work = Workspace(tmp_path)
    work.train("model.hf_config=start", "train.steps=1")
    assert work.export().config.model_type == "qwen3_moe"


def with_mtp(path, family, depths, **settings):
    """A folder whose MTP layers are those of an export, and the tensors of those layers."""
    work, plain = start_from(random_model(family, **settings), path)
    said = work.run("train", "run.txtpb", *work.data, *STILL, f"model.mtp.layers={depths}")
    assert "start fresh" in said
    tensors = export(work)[1]
    shutil.rmtree(path / "run")
    shutil.rmtree(path / "start")
    (path / "exported").rename(path / "start")
    assert config_in(path / "start")["num_nextn_predict_layers"] == depths
    mtp = {k: v + torch.randn(v.shape) / 9 for k, v in tensors.items() if k not in plain}
    rewrite(path / "start", plain | mtp)
    return SimpleNamespace(work=work, plain=plain, mtp=mtp)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ernie4_5_moe", {}),
        ("glm4_moe", dict(num_hidden_layers=46, hidden_size=6, n_routed_experts=3)),
    ],
)
def test_transformers_loads_the_trained_mtp_layer(tmp_path, family, settings):
    start = with_mtp(tmp_path, family, 1, **settings)
    before = MtpModel.from_pretrained(load(tmp_path / "start")).state_dict()
    start.work.run("train", "run.txtpb", *start.work.data[1:], *STILL, "loss.mtp=0.1")
    assert_same(MtpModel.from_pretrained(start.work.export()).state_dict(), before)


@pytest.mark.parametrize("family", ["deepseek_v3", "hy_v3"])
def test_mtp_layers_beyond_the_trained_ones_are_carried(tmp_path, family):
    start = with_mtp(tmp_path, family, 2)
    stored, mtp = quantize(start.mtp, as_fp8)
    rewrite(tmp_path / "start", start.plain | stored, quantization_config=FP8)
    start.work.train(*ONE_STEP, "model.mtp.layers=1")
    exported = export(start.work)[1]
    assert exported.keys() == (start.plain | mtp).keys()
    second = [name for name in mtp if name.startswith("model.layers.4.")]
    assert_same([exported[name] for name in second], [mtp[name] for name in second])
    name = "model.layers.3.eh_proj.weight"
    assert 0 < (exported[name] - mtp[name]).abs().max() < 2e-3
    if family == "deepseek_v3":
        assert_same(exported["model.layers.3.shared_head.head.weight"], exported["lm_head.weight"])
    assert config_in(tmp_path / "exported")["num_nextn_predict_layers"] == 2
    assert not export(start.work, "--trained-only")[1].keys() & second
    assert config_in(tmp_path / "exported")["num_nextn_predict_layers"] == 1


def test_ernies_mtp_is_carried_and_stray_or_missing_tensors_are_refused(tmp_path):
    start = with_mtp(tmp_path, "ernie4_5_moe", 1)
    tensors, name = start.plain | start.mtp, "model.mtp_hidden_norm.0.weight"
    train = ["train", "run.txtpb", *start.work.data, *STILL]
    rewrite(tmp_path / "start", {key: tensor for key, tensor in tensors.items() if key != name})
    assert f"has no tensor {name}" in start.work.run(*train, "loss.mtp=0.1", status=2)
    for stray in ("model.layers.3.input_layernorm.weight", "model.visual.norm.weight"):
        rewrite(tmp_path / "start", tensors | {stray: torch.ones(3)})
        assert f"has the tensor {stray}" in start.work.run(*train, status=2)
    rewrite(tmp_path / "start", tensors)
    start.work.run(*train)
    assert_same(export(start.work)[1], tensors)
    assert config_in(tmp_path / "exported")["num_nextn_predict_layers"] == 1


@pytest.mark.parametrize(("family", "dense"), [("mixtral", "false"), ("glm4_moe", "true")])
def test_mtp_that_the_family_cannot_hold_is_left_out(tmp_path, family, dense):
    work, tensors = start_from(random_model(family), tmp_path)
    work.train(*STILL, "loss.mtp=0.1", f"model.mtp.dense={dense}")
    said, exported = export(work)
    assert "leaves out the MTP layers" in said
    assert_same(exported, tensors)
    assert config_in(tmp_path / "exported").get("num_nextn_predict_layers", 0) == 0


LLAMA3 = dict(low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=16)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", rope("llama3", 5e5, factor=8.0, **LLAMA3)), ("mistral", dict(sliding_window=None))],
)
def test_llama_3_and_mistral_upcycle(tmp_path, family, settings):
    dense = random_model(family, **settings)
    work = start_from(dense, tmp_path)[0]
    work.train(*STILL, "model.experts.count=3")
    torch.testing.assert_close(logits_of(work.export()), logits_of(dense), atol=1e-4, rtol=0)


def test_biases_and_sinks_that_are_added_start_fresh(tmp_path):
    model = random_model("mixtral")
    work = start_from(model, tmp_path)[0]
    biases = ["model.experts.bias=true", "model.router.logit_bias=true"]
    loss = work.loss("start", *biases)
    assert loss == pytest.approx(loss_of(model).item(), abs=1e-5)
    assert work.train(*STILL, *biases, "model.attention.sinks=true")[0]["validation_loss"] != loss
