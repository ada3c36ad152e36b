"""Prints how far `moiety features` is from transformers, for a published encoder's folder."""

import argparse
import json
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
from compare import MOIETY, run
from transformers import AutoFeatureExtractor, AutoModel

CLIP_SAMPLES = 48000


def write_image(folder: Path, size: int, path: Path) -> torch.Tensor:
    """Noise at the processor's own size, so that it is at most cropped."""
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    margin = 0
    if isinstance(crop := settings.get("crop_size"), dict):
        size = settings["size"]["shortest_edge"]
        margin = (size - crop["height"]) // 2
    pixels = np.random.default_rng(1).integers(256, size=(size, size, 3), dtype=np.uint8)
    path.write_bytes(f"P6 {size} {size} 255\n".encode() + pixels.tobytes())
    kept = pixels[margin : size - margin, margin : size - margin]
    normalised = (kept / 255 - settings["image_mean"]) / settings["image_std"]
    return torch.tensor(normalised).float().permute(2, 0, 1)[None]


def write_clip(folder: Path, path: Path) -> torch.Tensor:
    """Three seconds of a rising tone in noise."""
    times = np.arange(CLIP_SAMPLES)
    noise = np.random.default_rng(1).normal(0, 500, len(times))
    samples = (8000 * np.sin(times**1.3 / 40) + noise).astype(np.int16)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    extractor = AutoFeatureExtractor.from_pretrained(folder)  # type: ignore[no-untyped-call, unused-ignore]
    return torch.tensor(extractor(samples / 32768, sampling_rate=16000).input_features)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark encoder", description=__doc__)
    parser.add_argument("folder", type=Path, help="of ViT, CLIP, SigLIP, DINOv2 or Whisper")
    folder = parser.parse_args().folder
    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        if model.config.model_type == "whisper":
            option, path, encoder = "--audio", Path(scratch) / "clip.wav", model.encoder
            inputs, unpadded = write_clip(folder, path), CLIP_SAMPLES // 320
        else:
            option, path = "--image", Path(scratch) / "image.ppm"
            encoder = getattr(model, "vision_model", model)
            inputs, unpadded = write_image(folder, encoder.config.image_size, path), None
        printed, _ = run(
            [str(MOIETY), "features", str(folder), option, str(path), "device=CPU"], {}
        )
    ours = torch.tensor(json.loads(printed)["features"])
    with torch.no_grad():
        theirs = encoder(inputs).last_hidden_state[0]
        exact = encoder.double()(inputs.double()).last_hidden_state[0]
    print(f"{len(ours)} positions; the largest feature is {theirs.abs().max():.3g}")
    for name, difference in (
        ("moiety from transformers", ours - theirs),
        ("moiety from transformers in fp64", ours - exact),
        ("transformers from itself in fp64", theirs - exact),
    ):
        worst = difference.abs().amax(1)
        print(
            f"{name:33} at most {worst.max():.1e}, over 1e-4 at {(worst > 1e-4).sum()} positions;"
            f" outside padding at most {worst[:unpadded].max():.1e}"
        )


if __name__ == "__main__":
    main()
