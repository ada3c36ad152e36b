"""Every command of the walk-throughs runs as written, on small models and without a cluster."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from hf_support import Workspace
from PIL import Image
from test_encoders import PIXELS, saved_vision_tower
from test_fine_tuning import save_model
from test_media_export import TEMPLATE

ROOT = Path(__file__).resolve().parents[2]
# The hub has a small model under every name, training is short, and a job has one CPU rank.
STAND_INS = f"""
    hf() {{ cp -r "hub/$([[ $2 == *dinov2* ]] && echo encoder || echo model)" "$4"; }}
    moiety() {{
      [[ $1 != train ]] || set -- "$@" train.steps=3
      [[ $1$2 != train*llava* ]] || set -- "$@" model.image.size=24
      {ROOT}/build/moiety "$@"
    }}
    srun() {{ while [[ $1 == --* ]]; do shift; done; "$@"; }}
    sbatch() {{ while [[ $1 == --* ]]; do shift; done; [[ -f $1 ]]; moiety plan "$2" "${{@:4}}"; }}
    python() {{ {sys.executable} "$@"; }}
"""
RESULTS = {
    "fine-tune": ["my-adapter/adapter_model.safetensors", "my-model/config.json"],
    "pre-train": ["runs/mine/report.html", "my-model/config.json"],
    "slurm": [],
    "add-images": ["my-llava/processor_config.json"],
}


@pytest.mark.parametrize("guide", sorted(ROOT.glob("docs/guides/*.md")), ids=lambda path: path.stem)
def test_a_guide_runs(tmp_path, guide):
    def blocks(language):
        return "".join(re.findall(rf"^```{language}\n(.*?)^```", guide.read_text(), re.M | re.S))

    (tmp_path / "hub").mkdir()
    save_model(Workspace(tmp_path / "hub"), TEMPLATE, intermediate_size=32)
    saved_vision_tower("dinov2", tmp_path / "hub" / "encoder")
    for folder in ("examples", "tools"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for name in ("train.txt", "held_out.txt"):
        (tmp_path / name).write_text((ROOT / "README.md").read_text())
    (tmp_path / "images.jsonl").write_text(blocks("json"))
    Image.fromarray(PIXELS).save(tmp_path / "shoe.jpg")

    subprocess.run(["bash", "-ec", STAND_INS + blocks("sh")], cwd=tmp_path, check=True)
    assert all((tmp_path / name).exists() for name in RESULTS[guide.stem])
