"""Each fusion's gradients are those of its formulas, written apart in PyTorch."""

import json

import numpy as np
import pytest
import torch
from hf_support import Workspace
from multimodal_reference import Reference
from safetensors.torch import load_file

MODELS = {
    "NATIVE": {
        "image.connector.norm": True,
        "image.connector.projector_layers": 2,
        "norm.kind": "LAYER",
        "norm.placement": "POST",
        "norm.modality_offsets": True,
        "heads.classes": 3,
    },
    "EARLY": {
        "image.encoder.stem": True,
        "image.encoder.activation": "SWISH",
        "image.connector.pool_to": 4,
        "image.connector.scale": 0.5,
        "attention.modality_bias": True,
        "activation": "MIXED",
        "heads.actions": 2,
        "heads.pooling": "LAST",
    },
    "QUERY": {
        "image.connector.queries": 3,
        "image.connector.query_layers": 2,
        "cross_attention.temperature": 0.5,
        "norm.placement": "SANDWICH",
    },
    "GATED": {
        "cross_attention.every": 2,
        "cross_attention.temperature": 2,
        "layers": 3,
        "norm.placement": "SANDWICH",
        "norm.shared": True,
    },
}
# With beta1 at 0, a checkpoint's first moments are its step's gradients.
RUN = """
    output: "run"
    model {
      width: 16 layers: 2 init_deviation: 0.2 attention { heads: 2 } experts { count: 0 }
      image { size: 12 patch: 4 encoder { width: 32 layers: 1 heads: 2 inner_width: 9 } }
    }
    data { train { path: "rows.jsonl" } }
    train { steps: 4 global_batch: 1 }
    checkpoint { every: 1 }
    optimizer { learning_rate: 0.02 schedule: CONSTANT warmup_steps: 0 beta1: 0 clip_norm: 0 }"""


@pytest.mark.parametrize("fusion", MODELS)
def test_gradients_match(tmp_path, fusion):
    space = Workspace(tmp_path)
    pictures = np.random.default_rng(1).integers(256, size=(2, 12, 12, 3), dtype=np.uint8)
    for index, picture in enumerate(pictures):
        (tmp_path / f"{index}.ppm").write_bytes(b"P6 12 12 255\n" + picture.tobytes())
    row = {"prompt": "a<image>b<image>?", "text": "yes", "images": ["0.ppm", "1.ppm"]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"label": 1, "action": [0.5, -1]}))
    (tmp_path / "run.txtpb").write_text(RUN)
    settings = MODELS[fusion] | {"image.fusion": fusion}
    overrides = [f"model.{key}={value}" for key, value in settings.items()]
    space.run("train", "run.txtpb", *overrides)

    checkpoints = tmp_path / "run" / "checkpoints"
    weights = load_file(checkpoints / "step-00000003" / "model.safetensors")
    weights = {name: weight.double().requires_grad_() for name, weight in weights.items()}
    first, second = torch.tensor(pictures / 127.5 - 1)
    prompt = [ord("a"), first, ord("b"), second, ord("?")]
    Reference(weights, settings).loss(prompt, [*b"yes", 256], 1, [0.5, -1]).backward()
    for name, ours in load_file(checkpoints / "step-00000004" / "means.safetensors").items():
        expected = weights[name].grad
        assert (ours - expected).abs().max() <= 1e-4 * expected.abs().max() + 1e-7, name
