"""The event files of real runs, as TensorBoard's own readers see them."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

ROOT = Path(__file__).resolve().parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"
TAGS = ("train/loss", "speed/tflops", "experts/rank_load", "experts/idle", "least_load/layer_00")


def train(run, *settings, status=0):
    command = [ROOT / "build" / "moiety", "train", "tiny.txtpb", f"output={run}", *settings]
    assert subprocess.run(command, cwd=FIXTURE, capture_output=True).returncode == status


def logged(run):
    """For some tags, their steps and values in fp32."""
    scalars = {}
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        load = np.array(line["expert_tokens"])
        values = [
            line["loss"],
            line["tflops"],
            line["rank_load"],
            (load == 0).sum(),
            load[0].min() / load[0].mean(),
        ]
        for tag, value in zip(TAGS, values, strict=True):
            scalars.setdefault(tag, []).append((line["step"], np.float32(value)))
    return scalars


def shown(reader, wanted=TAGS):
    reader.Reload()
    tags = reader.Tags()
    scalars = {
        tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in tags.get("scalars", [])
    }
    for tag in set(tags["tensors"]) - {"settings"}:
        scalars[tag] = [(e.step, e.tensor_proto.float_val[0]) for e in reader.Tensors(tag)]
    return {tag: points for tag, points in scalars.items() if tag in wanted}


def readers(run):
    folder = str(run / "tensorboard")
    return [
        module.EventAccumulator(folder) for module in (event_accumulator, plugin_event_accumulator)
    ]


def test_each_step_shows_once_after_a_resume_from_an_earlier_checkpoint(tmp_path):
    train(tmp_path, "train.steps=6", "checkpoint.every=3")
    running = readers(tmp_path)
    for reader in running:
        assert shown(reader) == logged(tmp_path)

    # As if the job had been killed before its last save, and in the middle of an event.
    shutil.rmtree(tmp_path / "checkpoints" / "step-00000006")
    (first,) = (tmp_path / "tensorboard").iterdir()
    with first.open("ab") as file:
        file.write(first.read_bytes()[:20])
    train(tmp_path, "train.steps=5", "optimizer.learning_rate=0.5")

    assert [step for step, _ in logged(tmp_path)["train/loss"]] == [1, 2, 3, 4, 5]
    for reader in running + readers(tmp_path):
        assert shown(reader) == logged(tmp_path)
    files = sorted((tmp_path / "tensorboard").iterdir())
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    assert [event.step for event in events if len(event.summary.value) > 1] == [1, 2, 3, 4, 5]
    reader = readers(tmp_path)[1].Reload()
    assert reader.SummaryMetadata("settings").plugin_data.plugin_name == "text"
    assert (
        b"    optimizer.learning_rate=0.5\n"
        in reader.Tensors("settings")[-1].tensor_proto.string_val[0]
    )


def test_a_loss_that_is_not_finite_is_nan(tmp_path):
    train(tmp_path, "train.steps=20", "optimizer.learning_rate=1e30", status=1)
    scalars = shown(readers(tmp_path)[0], ["train/grad_norm", "train/skipped"])
    assert math.isnan(scalars["train/grad_norm"][-1][1])
    assert scalars["train/skipped"][-1][1] == 1
