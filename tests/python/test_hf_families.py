"""With its published settings, each family trains and exports as transformers does."""

import functools
import json

import pytest
import torch
from hf_support import LENGTH, Workspace, logits_of, loss_of, random_model, rope, yarn
from reference_steps import adamw, assert_close, take_steps
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

# Larger than usual, since one of Mistral's gradients is 2e-7 here, among others of 2e-2.
EPSILON = 1e-5
train = functools.partial(take_steps, make_optimizer=functools.partial(adamw, epsilon=EPSILON))
ONLY_LANGUAGE = ["model.pretrained=start", "loss.balance=0", f"optimizer.epsilon={EPSILON}"]
LLAMA3 = rope(
    "llama3",
    5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=128,
)
CASES = {
    family: (family, {})
    for family in (
        *("granitemoe", "granitemoeshared", "glm4_moe", "hy_v3", "ernie4_5_moe", "gpt_oss"),
        *("deepseek_v3", "deepseek_v2", "glm4_moe_lite", "deepseek_v32", "glm_moe_dsa", "mistral"),
        *("qwen3_next", "qwen3_5_moe_text", "nemotron_h", "granitemoehybrid", "gemma4_text"),
    )
} | {
    "minimax_m2": ("minimax_m2", dict(head_dim=12, rotary_dim=6)),
    "kimi_k2": (
        "deepseek_v3",
        yarn(5e4, 32.0, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0)
        | dict(n_group=1, topk_group=1, routed_scaling_factor=2.827),
    ),
    "llama3": ("llama", LLAMA3 | dict(head_dim=20)),
}


def save(model, folder, **changes):
    model.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class InFloat64(torch.overrides.TorchFunctionMode):
    """Also where transformers asks for float32, as in norms and routers."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        named = {name: widened(value) for name, value in (kwargs or {}).items()}
        return function(*map(widened, args), **named)


@functools.cache
def reference(name):
    """In float32, its own rounding would move DeepSeek-V2's logits by 1.3e-4."""
    family, settings = CASES[name]
    model = random_model(family, **settings).double()
    model.config._experts_implementation = "eager"
    with InFloat64():
        metrics = train(model, lambda batch: dict(loss=loss_of(model, batch)))
        return metrics, logits_of(model).detach()


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("name", CASES)
def test_steps_and_exported_logits_agree(tmp_path, name, ranks):
    family, settings = CASES[name]
    expected, expected_logits = reference(name)
    model = random_model(family, **settings)
    save(model, tmp_path / "start", model_type="kimi_k2" if name == "kimi_k2" else family)
    work = Workspace(tmp_path)
    assert_close(work.train(*ONLY_LANGUAGE, ranks=ranks), expected)
    exported = work.export()
    assert exported.config.model_type == family
    assert (logits_of(exported) - expected_logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    "scaling",
    [
        "kind=LINEAR factor=3",
        "kind=YARN factor=4 original_length=64",
        "kind=YARN factor=4 original_length=64 beta_fast=4 truncate=false attention_factor=1.5",
        "kind=LLAMA3 factor=8 original_length=32",
    ],
)
def test_a_models_own_scaling_means_the_same_in_transformers(tmp_path, scaling):
    model = random_model("mixtral")
    model.save_pretrained(tmp_path / "start")
    work = Workspace(tmp_path)
    settings = [f"model.attention.rope_scaling.{each}" for each in scaling.split()]
    loss = work.train(*ONLY_LANGUAGE, *settings, "optimizer.learning_rate=0")[-1]["validation_loss"]
    assert loss_of(work.export("--transformers-only")).item() == pytest.approx(loss, abs=1e-5)
    assert abs(loss_of(model).item() - loss) > 1e-3


def as_published(layers, first):
    """An MtpModel's tensors, under the names that DeepSeek's and GLM's files have."""
    for name, tensor in layers.state_dict().items():
        depth, rest = name.split(".", 1)
        rest = rest.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
        yield f"model.layers.{first + int(depth)}.{rest}", tensor.contiguous()


@pytest.mark.parametrize(("family", "depths", "ranks"), [("deepseek_v3", 1, 3), ("glm4_moe", 2, 2)])
def test_multi_token_prediction_follows_transformers(tmp_path, family, depths, ranks):
    model = random_model(family, num_mtp_layers=depths)
    ahead = MtpModel(model, depths)
    with torch.no_grad():
        for name, weight in [*ahead.layers.named_parameters(), *ahead.layers.named_buffers()]:
            weight.normal_(1 if "norm" in name else 0, 0.2)
    save(model, tmp_path / "start", num_nextn_predict_layers=depths)
    path = tmp_path / "start" / "model.safetensors"
    save_file(
        load_file(path) | dict(as_published(ahead.layers, model.config.num_hidden_layers)), path
    )

    def losses_of(batch):
        states = model.model(batch[:, :-1], use_cache=False).last_hidden_state
        lm_loss = torch.nn.functional.cross_entropy(model.lm_head(states).mT, batch[:, 1:])
        losses = []
        for depth in range(1, depths + 1):
            positions = torch.arange(depth, LENGTH)[None]
            states = ahead.forward_layer(
                depth - 1, states[:, :-1], positions, None, input_ids=batch[:, depth:-1]
            )
            logits = model.lm_head(states).mT
            losses.append(
                torch.nn.functional.cross_entropy(logits, batch[:, depth + 1 :], reduction="none")
            )
        mtp_loss = torch.cat(losses, 1).mean()
        return dict(loss=lm_loss + 0.3 * mtp_loss, lm_loss=lm_loss, mtp_loss=mtp_loss)

    metrics = Workspace(tmp_path).train(*ONLY_LANGUAGE, "loss.mtp=0.3", ranks=ranks)
    assert_close(metrics, train(torch.nn.ModuleList([model, ahead.layers]), losses_of))


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text"])
def test_qwens_multi_token_prediction_follows_vllms_formula(tmp_path, family):
    model = random_model(family)
    one_layer = dict(num_hidden_layers=1, layer_types=["full_attention"])
    block = random_model(family, **one_layer)
    block.save_pretrained(tmp_path / "block")
    del block.model.embed_tokens
    join = torch.nn.ModuleDict(dict(fc=torch.nn.Linear(72, 36, bias=False)))
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        join[name] = type(model.model.norm)(36, model.config.rms_norm_eps)
        join[name].weight.data.normal_(0, 0.2)
    save(model, tmp_path / "start", mtp_num_hidden_layers=1, num_nextn_predict_layers=1)
    stored = load_file(tmp_path / "block/model.safetensors")
    ahead = {name[6:]: each for name, each in stored.items() if "layers" in name or "norm" in name}
    ahead = {f"mtp.{name}": each for name, each in (ahead | join.state_dict()).items()}
    path = tmp_path / "start/model.safetensors"
    save_file(load_file(path) | ahead, path)

    def losses_of(batch):
        states = model.model(batch[:, :-1], use_cache=False).last_hidden_state
        lm_loss = torch.nn.functional.cross_entropy(model.lm_head(states).mT, batch[:, 1:])
        tokens = join.pre_fc_norm_embedding(model.model.embed_tokens(batch[:, 1:-1]))
        joined = join.fc(torch.cat([tokens, join.pre_fc_norm_hidden(states[:, :-1])], -1))
        states = block.model(inputs_embeds=joined, use_cache=False).last_hidden_state
        mtp_loss = torch.nn.functional.cross_entropy(model.lm_head(states).mT, batch[:, 2:])
        return dict(loss=lm_loss + 0.3 * mtp_loss, lm_loss=lm_loss, mtp_loss=mtp_loss)

    metrics = Workspace(tmp_path).train(*ONLY_LANGUAGE, "loss.mtp=0.3")
    assert_close(metrics, train(torch.nn.ModuleList([model, block.model, join]), losses_of))


def test_a_branch_may_scale_rope_but_a_resume_may_not(tmp_path):
    work = Workspace(tmp_path)
    small = [
        "model.width=16",
        "model.layers=1",
        "model.init_deviation=0.3",
        "model.router.bias_rate=0",
    ]
    before = work.train(*small)[-1]["validation_loss"]
    scaled = [f"model.attention.rope_scaling.{each}" for each in ("kind=LINEAR", "factor=4")]
    assert "rope_scaling" in work.run("train", "run.txtpb", *work.data, *small, *scaled, status=2)
    assert "needs a" in work.run("train", "run/config.txtpb", "output=new", scaled[1], status=2)
    branch = ["checkpoint.branch_from=run", "checkpoint.branch_optimizer=false", "output=long"]
    work.run("train", "run.txtpb", *small, *scaled, *branch, "optimizer.learning_rate=0")
    assert work.loss("long") == work.loss("run", *scaled) != before
