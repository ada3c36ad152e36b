"""In transformers, an exported model computes what it did here."""

import pytest
import torch
import transformers
from hf_support import VOCABULARY, Workspace, logits_of, loss_of
from safetensors.torch import load_file

# Large weights and a fast bias, so that any difference shows in the loss.
SMALL = [
    "model.width=36",
    "model.layers=4",
    "model.experts.count=5",
    "model.experts.width=11",
    "model.attention.heads=6",
    "model.init_deviation=0.2",
]
ARCHITECTURES = {
    "default": ("ernie4_5_moe", ""),
    "top_1": ("ernie4_5_moe", "router.top_k=1 tie_embeddings=true"),
    "shared_and_dense": (
        "ernie4_5_moe",
        "experts.shared_width=22 dense.layers=[0,2] attention.kv_heads=2 attention.head_size=10",
    ),
    "minimax": (
        "minimax_m2",
        "router.scoring=SIGMOID attention.qk_norm=ALL_HEADS tie_embeddings=true",
    ),
    "sigmoid": ("glm4_moe", "router.scoring=SIGMOID"),
    "sigmoid_with_more": (
        "glm4_moe",
        "router.scoring=SIGMOID router.renormalize=false experts.shared_width=11 dense.layers=[0] "
        "attention.qk_norm=PER_HEAD attention.qkv_bias=true attention.head_size=10",
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_with_a_selection_bias_is_exported_exactly(tmp_path, name):
    family, settings = ARCHITECTURES[name]
    settings += f" vocabulary={VOCABULARY} router.bias_rate=0.02"
    work = Workspace(tmp_path)
    loss = work.train(*SMALL, *(f"model.{each}" for each in settings.split()))[-1][
        "validation_loss"
    ]
    options = [] if name in ("default", "minimax") else ["--transformers-only"]
    if options:
        assert "--transformers-only" in work.run("export", "run", "exported", status=2)
    exported = work.export("--shard-gb", "2e-5", *options)
    assert exported.config.model_type == family
    assert loss_of(exported).item() == pytest.approx(loss, abs=1e-5)
    assert work.loss("exported") == pytest.approx(loss, abs=1e-6)

    with_bias = logits_of(exported)
    for key, tensor in exported.state_dict().items():
        if key.endswith("e_score_correction_bias"):
            tensor.zero_()
    assert (logits_of(exported) - with_bias).abs().max() > 0.1


@pytest.mark.parametrize(("option", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_narrow_types_are_rounded_as_torch_does_but_the_router_is_not(tmp_path, option, dtype):
    work = Workspace(tmp_path)
    work.train(*SMALL, f"model.vocabulary={VOCABULARY}")
    exact = work.export().state_dict()
    work.run("export", "run", "narrow", "--dtype", option)
    narrow = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", dtype="auto")
    assert narrow.dtype == dtype
    for key, tensor in narrow.state_dict().items():
        assert torch.equal(tensor, exact[key] if ".mlp.gate." in key else exact[key].to(dtype)), key


def test_a_model_of_bytes_gets_a_tokenizer(tmp_path):
    text = "Naïve café, 猫 \t and  more.\n"
    (tmp_path / "text.txt").write_text(text * 20)
    work = Workspace(tmp_path)
    work.train(*SMALL, "data.train.path=text.txt", "data.validation.path=text.txt")
    assert work.export().config.eos_token_id == 256
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode([*text.encode(), 256], skip_special_tokens=True) == text
    # Back here it is still a model of bytes.
    again = ["model.pretrained=exported", "output=again", "data.train.path=text.txt"]
    work.run("train", "run.txtpb", *again, "train.steps=1")


@pytest.mark.parametrize(("option", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_a_tensor_that_is_written_in_many_pieces_is_whole(tmp_path, option, dtype):
    work = Workspace(tmp_path)
    work.train(*SMALL, "model.vocabulary=40001", "train.steps=1")
    work.run("export", "run", "exported", "--dtype", option)
    saved = load_file(next(tmp_path.glob("run/**/model.safetensors")))
    exported = load_file(tmp_path / "exported/model.safetensors")
    assert torch.equal(exported["model.embed_tokens.weight"], saved["embedding"].to(dtype))


@pytest.mark.parametrize("damage", [b"\0\0\x80\x3f", b"\xff" * 4], ids=["one", "nan"])
def test_a_damaged_checkpoint_is_named_and_leaves_no_export(tmp_path, damage):
    work = Workspace(tmp_path)
    work.train(*SMALL, f"model.vocabulary={VOCABULARY}", "train.steps=1")
    path = next(tmp_path.glob("run/**/model.safetensors"))
    path.write_bytes(path.read_bytes()[:-4] + damage)
    assert "fail their checksum" in work.run("export", "run", "exported", status=2)
    assert not (tmp_path / "exported").exists()
