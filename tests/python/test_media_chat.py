"""`moiety chat` about images and clips."""

import json
import wave

import numpy as np
import pytest
import transformers
from PIL import Image
from test_encoders import PIXELS
from test_fine_tuning import lines_of, save_model
from test_media_export import QUESTION, TEMPLATE, load_whole, workspace

CHAT = ["chat", "run", "--json", "--max-tokens=6"]
IMAGE = "size: 12 encoder { final_norm: false }"


def trained(path, media, template=TEMPLATE):
    row = {"messages": [{"role": "user", "content": "<image>"}, {"role": "gpt", "content": "a"}]}
    work = workspace(path, f'pretrained: "model" {media}', row)
    _, tokenizer = save_model(work, template)
    work.train("data.sequence_length=128", f"model.vocabulary={len(tokenizer) + 8}")
    return work


def test_chat_about_an_image_answers_as_the_export_does(tmp_path):
    work = trained(tmp_path, f"image {{ fusion: EARLY {IMAGE} }}")
    work.run("export", "run", "llava")
    model = load_whole(transformers.LlavaForConditionalGeneration, tmp_path / "llava")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "llava")
    chat = [*CHAT, "--image=picture.png", "--repetition-penalty=1.5"]
    answers = lines_of(work.run(*chat, input="What is it?\nSure?", ranks=2))
    messages = []
    for question, answer in zip([QUESTION, "Sure?"], answers, strict=True):
        messages.append({"role": "user", "content": question})
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(
            images=Image.fromarray(PIXELS), text=text, add_special_tokens=False, return_tensors="pt"
        )
        theirs = model.generate(
            **inputs,
            max_new_tokens=6,
            repetition_penalty=1.5,
            suppress_tokens=range(len(processor.tokenizer), model.config.text_config.vocab_size),
        )
        assert answer["ids"] == theirs[0, inputs["input_ids"].shape[1] :].tolist()
        messages.append({"role": "assistant", "content": answer["text"]})
    assert answers[1]["cached"] >= len(answers[0]["prompt_ids"])

    # The context counts an image's rows, and not its placeholder.
    rows = len(answers[0]["prompt_ids"]) - 1 + model.config.image_seq_length
    assert f"has {rows} tokens" in work.run(
        *chat, f"--context={rows}", input="What is it?", status=2
    )
    (short,) = lines_of(work.run(*chat, f"--context={rows + 2}", input="What is it?"))
    assert short["ids"] == answers[0]["ids"][:2]
    assert "lost.png" in work.run(*CHAT, "--image=lost.png", input="", status=2)
    assert "model.audio" in work.run(*CHAT, "--audio=picture.png", input="", status=2)


@pytest.mark.parametrize("fusion", ["EARLY", "GATED"])
def test_the_cache_follows_items_wherever_messages_place_them(tmp_path, fusion):
    audio = f"audio {{ fusion: {fusion} bins: 8 max_frames: 100 }}"
    work = trained(tmp_path, f"image {{ fusion: {fusion} {IMAGE} }} {audio}")
    with wave.open(str(tmp_path / "clip.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.random.default_rng(1).integers(-9999, 9999, 4000, np.int16).tobytes())
    files = ["--image=picture.png", "--audio=clip.wav"]
    typed = ["a", "b <image>", "/new", "c", "/new", "<audio>d<image><image>", "/new", "e<image>"]
    answers = lines_of(work.run(*CHAT, *files, input="\n".join(typed)))
    placed = [[id for id in answer["prompt_ids"] if isinstance(id, str)] for answer in answers]
    assert placed == [["<image>", "<audio>"]] * 3 + [["<audio>", "<image>"]] * 2
    assert [answer["cached"] > 0 for answer in answers] == [False, True, True, False, False]
    for answer in answers:
        ids = ",".join(map(str, answer["prompt_ids"]))
        options = ["--json", "--max-tokens=6", "--temperature=0", f"--prompt-ids={ids}"]
        assert json.loads(work.run("generate", "run", *files, *options))["ids"] == answer["ids"]


def test_a_template_that_drops_the_image_is_refused(tmp_path):
    work = trained(tmp_path, f"image {{ fusion: EARLY {IMAGE} }}")
    (tmp_path / "model/chat_template.jinja").write_text(
        TEMPLATE.replace("m.content", "m.content | replace('<image>', '')")
    )
    chat = [*CHAT, "model.tokenizer=model", "--image=picture.png"]
    assert "leaves out the placeholder" in work.run(*chat, input="a", status=2)
