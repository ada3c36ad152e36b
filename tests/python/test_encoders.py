"""Published encoders give the features that transformers does."""

import json
import wave

import numpy as np
import pytest
import torch
import transformers
from hf_support import Workspace
from PIL import Image

VISION = dict(
    hidden_size=24,
    num_hidden_layers=2,
    num_attention_heads=3,
    intermediate_size=29,
    image_size=12,
    patch_size=4,
)
TEXT = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
WHISPER = dict(
    d_model=24,
    encoder_layers=2,
    encoder_attention_heads=3,
    encoder_ffn_dim=29,
    decoder_layers=1,
    decoder_attention_heads=1,
    decoder_ffn_dim=4,
    num_mel_bins=20,
    max_source_positions=50,
)
PIXELS = np.random.default_rng(1).integers(256, size=(12, 12, 3), dtype=np.uint8)
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def saved(model, folder):
    torch.manual_seed(2)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name and "weight" in name else 0, 0.2)
    model.save_pretrained(folder)
    return model.eval()


def features(space, *arguments):
    return torch.tensor(json.loads(space.run("features", *arguments))["features"])


def saved_vision_tower(family, folder, size=12):
    """Returns its features of PIXELS, whatever size it was made for."""
    vision = VISION | {"image_size": size}
    if family == "vit":
        whole = transformers.ViTForImageClassification(transformers.ViTConfig(**vision))
        tower = saved(whole, folder).vit
    elif family == "dinov2":
        del vision["intermediate_size"]
        tower = saved(transformers.Dinov2Model(transformers.Dinov2Config(**vision)), folder)
    elif family == "siglip":
        config = transformers.SiglipConfig(vision_config=vision, text_config=TEXT)
        tower = saved(transformers.SiglipModel(config), folder).vision_model
    else:
        config = transformers.CLIPConfig(vision_config=vision, text_config=TEXT)
        tower = saved(transformers.CLIPModel(config), folder).vision_model
    settings = {"image_mean": MEAN, "image_std": DEVIATION}
    if family == "vit":
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    else:
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    (folder.parent / "picture.ppm").write_bytes(b"P6 12 12 255\n" + PIXELS.tobytes())
    pixels = torch.tensor((PIXELS / 255 - MEAN) / DEVIATION).float().permute(2, 0, 1)
    options = {} if family == "dinov2" else {"interpolate_pos_encoding": size not in (12, 13)}
    return tower(pixels[None], **options).last_hidden_state[0]


@pytest.mark.parametrize(
    ("family", "size"),
    [
        ("vit", 12),
        ("clip", 12),
        ("vit", 20),
        ("clip", 8),
        ("siglip", 13),
        ("siglip", 8),
        ("dinov2", 20),
    ],
)
def test_vision_features_match(tmp_path, family, size):
    expected = saved_vision_tower(family, tmp_path / "encoder", size)
    ours = features(Workspace(tmp_path), "encoder", "--image", "picture.ppm", "model.image.size=12")
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("resample", [0, 1, 2, 3])
def test_the_newer_processor_file_wins_and_its_filter_is_used(tmp_path, resample):
    folder = tmp_path / "encoder"
    tower = saved(transformers.ViTModel(transformers.ViTConfig(**VISION)), folder)
    (folder / "preprocessor_config.json").write_text('{"image_std": [2, 2, 2], "resample": 4}')
    size = {"height": 12, "width": 12}
    settings = {"image_mean": MEAN, "size": size, "resample": resample}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    pixels = np.random.default_rng(1).integers(64, 192, size=(20, 20, 3), dtype=np.uint8)
    pixels[:4] = pixels[-4:] = pixels[:, :4] = pixels[:, -4:] = 128  # edges are treated otherwise
    (tmp_path / "picture.ppm").write_bytes(b"P6 20 20 255\n" + pixels.tobytes())
    ours = features(Workspace(tmp_path), "encoder", "--image", "picture.ppm")

    def distance(**changes):
        processor = transformers.ViTImageProcessorPil.from_pretrained(folder, **changes)
        theirs = tower(**processor(pixels, return_tensors="pt")).last_hidden_state[0]
        return (ours - theirs).abs().max().item()

    # Pillow rounds to bytes, so the two cannot be equal.
    others = [distance(resample=other) for other in {0, 1, 2, 3} - {resample}]
    assert distance() < min(0.03, min(others) / 2)


def write_frozen_run(folder):
    row = {"prompt": "<image>", "text": "noise", "images": ["picture.ppm"]}
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 5)
    (folder / "run.txtpb").write_text("""
        output: "run"
        model { width: 16 layers: 1 image { fusion: GATED encoder { pretrained: "encoder" } } }
        data { train { path: "rows.jsonl" } }
        train { steps: 3 global_batch: 2 }
        optimizer { groups { match: "image.encoder" frozen: true } }""")


def square(side):
    return {"height": side, "width": side}


def write_processor(folder, maker, **settings):
    settings["image_processor_type"] = f"{maker}ImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def resize_unrounded(planes, size, resample, **_):
    """As the processor does, but Pillow would round to bytes."""
    images = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    return np.stack([image.resize(size[::-1], resample) for image in images])


def write_noise(path, height, width):
    pixels = np.random.default_rng(1).integers(64, 192, size=(height, width, 3), dtype=np.uint8)
    path.write_bytes(f"P6 {width} {height} 255\n".encode() + pixels.tobytes())
    return pixels


@pytest.mark.parametrize(
    ("maker", "settings", "shape"),
    [
        ("CLIP", {"size": {"shortest_edge": 17}, "crop_size": square(12)}, (31, 47)),
        ("CLIP", {"size": 20, "crop_size": 12}, (53, 29)),
        ("CLIP", {"size": square(17), "crop_size": [12, 12]}, (31, 47)),
        ("ViT", {"size": 18, "crop_size": 12, "do_center_crop": True}, (9, 40)),
        ("DeiT", {"size": 19, "crop_size": 12}, (31, 47)),
        ("Bit", {"size": 19, "crop_size": 12}, (31, 47)),
    ],
)
def test_an_image_is_resized_and_cropped_as_by_its_processor(
    tmp_path, monkeypatch, maker, settings, shape
):
    monkeypatch.setattr("transformers.image_processing_backends.np_resize", resize_unrounded)
    folder = tmp_path / "encoder"
    tower = saved(transformers.ViTModel(transformers.ViTConfig(**VISION)), folder)
    write_processor(folder, maker, **settings)
    pixels = write_noise(tmp_path / "picture.ppm", *shape)
    processor = getattr(transformers, f"{maker}ImageProcessorPil").from_pretrained(folder)
    theirs = tower(**processor(pixels, return_tensors="pt")).last_hidden_state[0]
    ours = features(Workspace(tmp_path), "encoder", "--image", "picture.ppm")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"size": 20, "crop_size": 16}, "squares of 16 pixels, but the encoder's image_size is 12"),
        ({"size": 10, "crop_size": 12}, "size is 10, and a larger crop_size would pad"),
        ({"size": 12, "do_center_crop": False}, "the encoder takes only squares"),
        ({"size": {"height": 12, "width": 16}}, "neither a square nor a shortest edge"),
        ({"size": {"shortest_edge": 12, "longest_edge": 12}}, "neither a square nor"),
        ({"size": 12, "crop_size": "12"}, 'crop_size is "12", and it is neither'),
        ({"do_resize": False}, "cannot crop without resizing"),
        ({"crop_pct": 0.9}, "crop_pct is 0.9"),
    ],
)
def test_resizing_that_does_not_fit_the_encoder_is_refused(tmp_path, settings, complaint):
    saved_vision_tower("vit", tmp_path / "encoder")
    write_processor(tmp_path / "encoder", "CLIP", **settings)
    space, command = Workspace(tmp_path), ("encoder", "--image", "picture.ppm")
    message = space.run("features", *command, status=2)
    assert complaint in message
    remedy = "model.image.size=16" if "model.image.size" in message else "model.image.resize=CROP"
    assert len(features(space, *command, remedy)) == (17 if "=16" in remedy else 10)


@pytest.mark.parametrize("first_size", [12, 18])
def test_a_resumed_run_resizes_as_it_did(tmp_path, first_size):
    folder, space = tmp_path / "encoder", Workspace(tmp_path)
    saved_vision_tower("vit", folder)
    write_processor(folder, "CLIP", size=first_size, crop_size=12)
    write_frozen_run(tmp_path)
    published = features(space, "encoder", "--image", "picture.ppm")
    space.run("train", "run.txtpb")
    write_processor(folder, "CLIP", size=24, crop_size=12 if first_size == 12 else 30)
    space.run("train", "run.txtpb", "train.steps=4")
    assert torch.equal(features(space, "run", "--image", "picture.ppm"), published)


def test_whisper_features_match(tmp_path):
    config = transformers.WhisperConfig(**WHISPER)
    model = saved(transformers.WhisperModel(config), tmp_path / "encoder")
    noise = np.random.default_rng(1).normal(0, 500, 9000)
    samples = (8000 * np.sin(np.arange(9000) ** 1.3 / 40) + noise).astype(np.int16)
    with wave.open(str(tmp_path / "clip.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    extractor = transformers.WhisperFeatureExtractor(feature_size=20, chunk_length=1)
    mel = extractor(samples / 32768, sampling_rate=16000, return_tensors="pt").input_features
    ours = features(Workspace(tmp_path), "encoder", "--audio", "clip.wav")
    torch.testing.assert_close(ours, model.encoder(mel).last_hidden_state[0], atol=1e-4, rtol=0)


def test_a_frozen_encoder_is_unchanged_by_training_and_outlives_its_folder(tmp_path):
    saved_vision_tower("vit", tmp_path / "encoder")
    space = Workspace(tmp_path)
    write_frozen_run(tmp_path)
    published = features(space, "encoder", "--image", "picture.ppm")
    space.run("train", "run.txtpb", ranks=2)
    (tmp_path / "encoder").rename(tmp_path / "gone")
    space.run("train", "run.txtpb", "train.steps=4")
    assert torch.equal(features(space, "run", "--image", "picture.ppm"), published)
    assert "model.image.fusion=GATED" in space.run("export", "run", "exported")
    assert torch.equal(
        features(space, "exported/image_encoder", "--image", "picture.ppm"), published
    )


@pytest.mark.parametrize(
    ("change", "option", "complaint"),
    [
        ({"hidden_act": "relu"}, "--image", 'hidden_act cannot be "relu"'),
        ({"model_type": "swin"}, "--image", "swin is not supported"),
        ({"num_hidden_layers": 3}, "--image", "has no tensor vit.encoder.layer.2"),
        ({}, "--audio", "holds an encoder of images"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(tmp_path, change, option, complaint):
    saved_vision_tower("vit", tmp_path / "encoder")
    path = tmp_path / "encoder" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    space = Workspace(tmp_path)
    assert complaint in space.run("features", "encoder", option, "picture.ppm", status=2)
