"""Models with images or audio leave as transformers' llava, or in parts, and come back."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hf_support import COMMON, FAMILIES, VOCABULARY, Workspace, load, loss_of
from PIL import Image
from safetensors.torch import load_file
from test_encoders import PIXELS, VISION, features, saved, saved_vision_tower
from test_fine_tuning import save_model

TOKEN = VOCABULARY - 1
PROMPT, ANSWER = [5, 9], [7, 3, 11, 2]
TRAIN = """
    output: "run"
    data { train { path: "rows.jsonl" } validation { path: "rows.jsonl" } sequence_length: 64 }
    train { steps: 3 global_batch: 2 }
    optimizer { learning_rate: 0.01 }"""
OWN = "width: 16 layers: 2 init_deviation: 0.3 attention { heads: 2 }"


def workspace(path, model, row=None):
    work = Workspace(path)
    work.data = []
    Image.fromarray(PIXELS).save(path / "picture.png")
    row = row or {"prompt": [PROMPT[0], "<image>", PROMPT[1]], "text": ANSWER}
    (path / "rows.jsonl").write_text(f"{json.dumps(row | {'images': ['picture.png']})}\n" * 4)
    (path / "run.txtpb").write_text(f"{TRAIN} model {{ {model} }}")
    return work


def load_whole(kind, folder):
    model, report = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        output_loading_info=True,
        **({"experts_implementation": "eager"} if "Llava" in kind.__name__ else {}),
    )
    assert not any(report.values()), report
    return model


def pixels_for(folder, image=PIXELS):
    return transformers.CLIPImageProcessorPil.from_pretrained(folder)(image, return_tensors="pt")


def llava_loss(model, pixels):
    image = [model.config.image_token_id] * model.config.image_seq_length
    ids = torch.tensor([[PROMPT[0], *image, PROMPT[1], *ANSWER]])
    logits = model(ids, **pixels).logits[0, -len(ANSWER) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ANSWER)).item()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("clip", ["model.image.connector.projector_layers=2"]),
        ("siglip", ["model.image.connector.scale=0.5", "model.tie_embeddings=true"]),
        (
            "dinov2",
            ["model.router.bias_rate=0", "model.embedding_scale=3", "model.logit_divisor=6"],
        ),
        ("vit", ["model.image.encoder.layers=1"]),
        ("", ["model.image.size=12"]),
    ],
)
def test_an_export_as_llava_has_our_loss_and_loads_back(tmp_path, family, settings):
    if family:
        saved_vision_tower(family, tmp_path / "encoder")
    encoder = f'pretrained: "{"encoder" if family else ""}" final_norm: false'
    work = workspace(
        tmp_path,
        f"{OWN} vocabulary: {VOCABULARY} image {{ fusion: EARLY encoder {{ {encoder} }} }}",
    )
    loss = work.train(*settings)[-1]["validation_loss"]
    assert "as llava" in work.run("export", "run", "llava", "--shard-gb=1e-5", ranks=2)
    model = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "llava")
    assert llava_loss(model, pixels_for(tmp_path / "llava")) == pytest.approx(loss, abs=1e-5)
    assert work.loss("llava", "data.validation.path=rows.jsonl") == pytest.approx(loss, abs=1e-5)


def test_a_llava_gives_our_logits_for_a_jpeg(tmp_path):
    """A row for each token gives the whole distribution, which is the logits less a constant."""
    image = "image { fusion: EARLY size: 12 encoder { final_norm: false } }"
    work = workspace(tmp_path, f"{OWN} vocabulary: {VOCABULARY} {image} heads {{ classes: 2 }}")
    work.train()
    work.run("export", "run", "llava")
    Image.fromarray(PIXELS).save(tmp_path / "photo.jpg")
    row = {"prompt": [PROMPT[0], "<image>", PROMPT[1]], "images": ["photo.jpg"]}
    rows = [json.dumps(row | {"text": [token]}) for token in range(VOCABULARY)]
    rows.insert(2, json.dumps({"prompt": PROMPT, "text": ANSWER}))  # which has a pass of its own
    rows.insert(5, json.dumps(row | {"label": 1}))  # which gets no line
    (tmp_path / "all.jsonl").write_text("\n".join(rows))
    work.run("eval", "run", "data.validation.path=all.jsonl", "--log-probabilities=found.jsonl")
    lines = (tmp_path / "found.jsonl").read_text().splitlines()
    ours = torch.tensor([json.loads(line)["log_probability"] for line in lines[:2] + lines[3:]])

    model = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "llava")
    places = [model.config.image_token_id] * model.config.image_seq_length
    pixels = pixels_for(tmp_path / "llava", Image.open(tmp_path / "photo.jpg"))
    logits = model(torch.tensor([[PROMPT[0], *places, PROMPT[1]]]), **pixels).logits[0, -1]
    torch.testing.assert_close(logits.log_softmax(0), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("tower", "text"), [("clip_vision_model", "qwen3_moe"), ("siglip_vision_model", "granitemoe")]
)
def test_a_llava_from_transformers_trains_and_goes_back(tmp_path, tower, text):
    config = transformers.LlavaConfig(
        vision_config=VISION | {"model_type": tower},
        text_config=COMMON | FAMILIES[text] | {"model_type": text},
        image_token_index=TOKEN,
        image_seq_length=9,
        vision_feature_select_strategy="default" if "clip" in tower else "full",
    )
    saved(transformers.LlavaForConditionalGeneration(config), tmp_path / "start")
    model = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "start")
    transformers.CLIPImageProcessorPil(size=12, crop_size=12).save_pretrained(tmp_path / "start")
    work = workspace(tmp_path, 'pretrained: "start"')
    first, *_, last = work.train()
    pixels = pixels_for(tmp_path / "start")
    assert first["initial_validation_loss"] == pytest.approx(llava_loss(model, pixels), abs=1e-5)
    shutil.rmtree(tmp_path / "start")
    work.run("export", "run", "llava")
    tuned = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "llava")
    assert last["validation_loss"] == pytest.approx(llava_loss(tuned, pixels), abs=1e-5)


def test_the_processor_of_a_model_of_bytes_gives_our_log_probabilities(tmp_path):
    row = {"prompt": "É <image>?", "text": "noise"}
    work = workspace(
        tmp_path, f"{OWN} image {{ fusion: EARLY size: 12 encoder {{ final_norm: false }} }}", row
    )
    loss = work.train()[-1]["validation_loss"]
    work.run("export", "run", "llava")
    assert work.loss("llava", "data.validation.path=rows.jsonl") == pytest.approx(loss, abs=1e-5)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "llava")
    text = "É <image>?noise<|endoftext|>"
    inputs = processor(images=Image.fromarray(PIXELS), text=text, return_tensors="pt")
    model = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "llava")
    theirs = torch.nn.functional.cross_entropy(
        model(**inputs).logits[0, -7:-1], inputs["input_ids"][0, -6:]
    )
    assert theirs.item() == pytest.approx(loss, abs=1e-5)


QUESTION = [{"type": "image", "image": "picture.png"}, {"type": "text", "text": "What is it?"}]
MESSAGES = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "Noise."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
]
TURNS = [("human", "<image>\nWhat is it?"), ("gpt", "Noise."), ("human", "Sure?"), ("gpt", "Yes.")]
TEMPLATE = """{% for m in messages %}<|open|>{{ m.role }}<|says|>{{ m.content }}<|close|>
{%- endfor %}{% if add_generation_prompt %}<|open|>assistant<|says|>{% endif %}"""


def test_conversations_with_images_train_as_the_exported_processor_reads_them(tmp_path):
    work = workspace(
        tmp_path,
        'pretrained: "model" image { fusion: EARLY size: 12 encoder { final_norm: false } }',
    )
    _, tokenizer = save_model(work, TEMPLATE)
    turns = [{"from": speaker, "value": text} for speaker, text in TURNS]
    (tmp_path / "llava.json").write_text(
        json.dumps([{"image": "picture.png", "conversations": turns}])
    )
    without = {"messages": MESSAGES[2:]}
    (tmp_path / "one.jsonl").write_text(json.dumps({"messages": MESSAGES}))
    (tmp_path / "rows.jsonl").write_text(
        f"{json.dumps(without)}\n{json.dumps({'messages': MESSAGES})}\n"
    )
    work.train("data.sequence_length=128", f"model.vocabulary={len(tokenizer) + 8}")
    loss = work.loss("run", "data.validation.path=one.jsonl")
    assert work.loss("run", "data.validation.path=llava.json") == loss

    shown = work.run("data", "run.txtpb", "data.train.path=one.jsonl", "data.sequence_length=128")
    assert (
        "<|says|><image>\nWhat is it?<|close|><|open|>assistant<|says|>⟦Noise.<|close|>⟧" in shown
    )

    work.run("export", "run", "llava")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "llava")

    def encoded(turns, **options):
        text = processor.apply_chat_template(MESSAGES[:turns], **options)
        return processor(
            images=Image.fromarray(PIXELS), text=text, add_special_tokens=False, return_tensors="pt"
        )

    whole = encoded(4)
    ids = whole["input_ids"][0]
    labels = torch.full_like(ids, -100)
    for turn in (1, 3):
        first = encoded(turn, add_generation_prompt=True)["input_ids"].shape[1]
        end = first + ids[first:].tolist().index(tokenizer.convert_tokens_to_ids("<|close|>")) + 1
        labels[first:end] = ids[first:end]
    model = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "llava")
    assert model(**whole, labels=labels[None]).loss.item() == pytest.approx(loss, abs=1e-5)
    assert work.loss("llava", "data.validation.path=one.jsonl") == pytest.approx(loss, abs=1e-5)


def test_other_models_leave_in_parts(tmp_path):
    saved_vision_tower("dinov2", tmp_path / "encoder")
    work = workspace(
        tmp_path,
        f"""{OWN} vocabulary: {VOCABULARY} heads {{ classes: 3 }}
            image {{ fusion: GATED encoder {{ pretrained: "encoder" }} }}
            audio {{ fusion: QUERY bins: 8 max_frames: 100 encoder {{ stem: true }} }}""",
    )
    work.train()
    assert "image_encoder, audio_encoder, remaining" in work.run("export", "run", "parts")
    parts = tmp_path / "parts"
    text = ["data.validation.path=tokens.npy", "data.sequence_length=13"]
    assert loss_of(load(parts)).item() == pytest.approx(work.loss("run", *text), abs=1e-5)

    tower = load_whole(transformers.AutoModel, parts / "image_encoder")
    theirs = tower(**pixels_for(parts / "image_encoder")).last_hidden_state[0]
    torch.testing.assert_close(
        theirs, features(work, "run", "--image", "picture.png"), atol=1e-4, rtol=0
    )
    load_whole(transformers.models.whisper.modeling_whisper.WhisperEncoder, parts / "audio_encoder")

    stored = load_file(next((tmp_path / "run/checkpoints").glob("step-*/model.safetensors")))
    remaining = load_file(parts / "remaining" / "model.safetensors")
    wanted = [
        key for key in stored if any(part in key for part in ("connector", "cross_", "heads."))
    ]
    assert sorted(remaining) == sorted(wanted)
    assert all(torch.equal(remaining[key], stored[key]) for key in wanted)


def test_reused_features_change_no_bit_and_are_forgotten_when_the_encoder_learns(tmp_path):
    work = workspace(tmp_path, f"{OWN} image {{ fusion: EARLY size: 12 }}")
    rows = []
    for index in range(7):
        Image.fromarray(np.roll(PIXELS, index, 0)).save(tmp_path / f"{index}.png")
        rows.append({"prompt": "<image><image>", "text": "ab", "images": [f"{index}.png", "0.png"]})
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    stages = [
        "optimizer.groups.name=eyes",
        "optimizer.groups.match=image.encoder",
        "train.steps=12",
    ]
    stages += [f"train.stages.{index}.steps=4" for index in range(3)]
    stages += ["train.stages.0.frozen=eyes", "train.stages.2.frozen=eyes", "train.eval_every=1"]

    def losses(*settings):
        return [(line["loss"], line["validation_loss"]) for line in work.train(*stages, *settings)]

    kept = losses()
    shutil.rmtree(tmp_path / "run")
    assert np.allclose(losses("data.media.feature_cache_mib=0"), kept, rtol=0, atol=1e-5)
    shutil.rmtree(tmp_path / "run")
    for _ in range(12):  # each job starts with nothing kept
        resumed = losses("train.time_limit_s=1e-6")
    assert resumed == kept
