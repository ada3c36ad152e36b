"""From conversations to a tuned model that chats, with the defaults that nobody sets."""

import json
import math
import random
import re
import shutil

import pytest
import torch
import transformers
from chat_templates import CHANNELS, THINKING, said, write_chat_tokenizer
from hf_support import Workspace, load, random_model

TRAIN = ["train", "model.pretrained=model", "data.train.path=chats.jsonl", "output=run"]


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Workspace(tmp_path)


def save_model(space, template=THINKING, **settings):
    size = write_chat_tokenizer(space.path / "model", template)
    sizes = dict(vocab_size=size, num_hidden_layers=1, max_position_embeddings=700)
    model = random_model("mixtral", sliding_window=None, **sizes | settings)
    model.save_pretrained(space.path / "model")
    return model, transformers.AutoTokenizer.from_pretrained(space.path / "model")


def write_rows(space, rows, name="chats.jsonl"):
    (space.path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def chats(count):
    return [dict(messages=said(f"{n}", "the sky" if n % 2 else "red")) for n in range(count)]


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


def metrics(space, run="run"):
    return lines_of((space.path / run / "metrics.jsonl").read_text())


def setting(space, name):
    return re.search(rf"\b{name}: (.*)", (space.path / "run/config.txtpb").read_text())[1]


def test_packed_rows_have_the_loss_that_they_have_alone(space):
    model, _ = save_model(space)
    dice = random.Random(1)
    rows = [dict(input_ids=dice.choices(range(300), k=size)) for size in (5, 150, 9, 12, 7)]
    for row in rows:
        row["labels"] = [dice.choice([-100, id, 7]) for id in row["input_ids"][:-1]] + [3]
    total = count = 0
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        targets = (labels[0, 1:] >= 0).sum().item()
        total, count = total + model(ids, labels=labels).loss.item() * targets, count + targets
    padded = {key: [0, 0, *value] for key, value in rows[0].items()}
    write_rows(space, [padded | dict(attention_mask=[0, 0, 1, 1, 1, 1, 1]), *rows[1:]])
    said = space.run(*TRAIN, "data.validation.path=chats.jsonl", ranks=2)
    assert f"training: 5 rows, 183 tokens, {count} targets, in 1 sample" in said
    (step,) = metrics(space)
    scored = json.loads(space.run("eval", "model", "data.validation.path=chats.jsonl"))
    for loss in (step["lm_loss"], step["initial_validation_loss"], scored["validation_loss"]):
        assert loss == pytest.approx(total / count, abs=1e-5)
    assert not (space.path / "run/tokens").exists()


def test_a_run_on_conversations_needs_no_settings_and_resumes_on_another_day(space):
    _, tokenizer = save_model(space, CHANNELS)
    write_rows(space, chats(100))
    short = ["data.sequence_length=128", "train.epochs=0.5", "data.date=2020-02-29"]
    said = space.run(*TRAIN, *short, "train.time_limit_s=1e-3", ranks=2)
    assert "data: 100 rows" in said and "training: 90 rows" in said and "held out: 10 rows" in said
    samples = int(re.search(r"in (\d+) samples", said)[1])
    (kept,) = (space.path / "run/tokens").glob("*/ids.jsonl")
    assert "29 February 2020" in tokenizer.decode(lines_of(kept.read_text())[0]["input_ids"])
    stops = str(tokenizer.convert_tokens_to_ids(["<|done|>", "</s>"]))
    made = kept.stat().st_mtime_ns
    assert len(metrics(space)) == 1 and setting(space, "learning_rate") == "2e-05"
    assert setting(space, "stop_tokens") == stops

    shutil.move(space.path / "model", space.path / "gone")
    space.run(*TRAIN)
    steps = metrics(space)
    assert setting(space, "stop_tokens") == stops
    assert len(steps) == math.ceil(samples / 2 / int(setting(space, "global_batch")))
    assert steps[-1]["validation_loss"] < steps[0]["initial_validation_loss"]
    scored = json.loads(space.run("eval", "run"))
    assert scored["validation_loss"] == pytest.approx(steps[-1]["validation_loss"], abs=1e-6)
    assert kept.stat().st_mtime_ns == made and len(list(kept.parents[1].iterdir())) == 1
    assert not (space.path / "cache").exists()


def test_an_epoch_has_each_row_once_but_those_held_out(space):
    save_model(space)
    write_rows(space, [dict(input_ids=[1, n, 2]) for n in range(40)])
    data = ["data", *TRAIN[1:], "data.sequence_length=20", "data.held_out=0.25", "train.epochs=2"]
    assert "6 steps of 1 sample: 2.00 epochs" in space.run(*data)
    shown = [lines_of(space.run(*data, "--json", f"--sample={n}")) for n in range(3)]
    trained = {row["input_ids"][1] for rows in shown for row in rows}
    assert len(trained) == 30 and max(trained) > 29
    space.run("train", *data[1:], "train.steps=1", "optimizer.learning_rate=0")
    write_rows(space, [dict(input_ids=[1, n, 2]) for n in {*range(40)} - trained], "rest.jsonl")
    rest = json.loads(space.run("eval", "model", "data.validation.path=rest.jsonl"))
    assert metrics(space)[0]["validation_loss"] == pytest.approx(rest["validation_loss"], abs=1e-5)


def test_the_sequence_grows_to_the_longest_row_but_not_past_the_context(space):
    save_model(space)
    write_rows(space, [*chats(2), dict(messages=said("猫" * 5, "?" * 550))])
    shown = space.run("data", *TRAIN[1:], "data.shuffle=false")
    assert "of up to 576 tokens" in shown and "assistant\n⟦<think></think>\nred<|close|>⟧" in shown
    write_rows(space, chats(2), "chats.a.jsonl")
    write_rows(space, [{}, *chats(1), dict(messages=said("a", "?" * 750))], "chats.b.jsonl")
    both = [*TRAIN, "data.train.path=chats.?.jsonl"]
    assert re.search("chats.b.jsonl, row 3: .* context of 700", space.run(*both, status=2))
    assert "training: 3 rows" in space.run(*both, "data.train.skip_long_rows=true", "train.steps=1")
    assert metrics(space)[0]["malformed_rows"] == 1


def short_rows(count, length=3):
    return [dict(input_ids=[n] * length) for n in range(count)]


def test_a_branch_keeps_its_sources_settings_and_counts_its_own_epochs(space):
    save_model(space)
    write_rows(space, short_rows(8))
    own = ["data.sequence_length=2", "train.global_batch=2", "optimizer.learning_rate=1e-3"]
    space.run(*TRAIN, *own, "output=source")
    branch = [*TRAIN, "checkpoint.branch_from=source"]

    def steps_of(output, *words, ranks=1):
        space.run(*branch, f"output={output}", *words, ranks=ranks)
        return [line["step"] for line in metrics(space, output)]

    assert "has done train.epochs=1" in space.run(*branch, "train.epochs=1", status=2)
    assert steps_of("run", "train.epochs=1.5") == [5, 6]
    kept = [setting(space, name) for name in ("sequence_length", "global_batch", "learning_rate")]
    assert kept == ["2", "2", "0.001"]
    write_rows(space, short_rows(6, 40))
    assert steps_of("new", ranks=2) == [5, 6, 7]
    assert steps_of("new", "train.epochs=2") == [5, 6, 7, 8, 9, 10]
    assert steps_of("fresh", "checkpoint.branch_optimizer=false") == [1]
    write_rows(space, [dict(prompt=[1], chosen=[2], rejected=[3])])
    assert steps_of("dpo", "loss.dpo.beta=0.1") == [1]
    assert "learning_rate: 1e-06" in (space.path / "dpo/config.txtpb").read_text()


def test_a_published_selection_bias_is_balanced_gently_unless_a_source_did_otherwise(space):
    random_model("deepseek_v3", aux_loss_alpha=0.001).save_pretrained(space.path / "model")
    write_rows(space, short_rows(2))
    write_rows(space, [dict(prompt=[1], chosen=[2], rejected=[3])], "pairs.jsonl")

    def balancing(*words):
        shutil.rmtree(space.path / "run", ignore_errors=True)
        space.run(*TRAIN, "train.steps=2", *words)
        return [float(setting(space, name)) for name in ("bias_rate", "balance")]

    own = ["model.router.bias_rate=0.02", "loss.balance=0.03"]
    space.run(*TRAIN, "train.steps=1", *own, "output=source")
    branch = "checkpoint.branch_from=source"
    assert balancing(branch) == [0.02, 0.03]
    assert balancing() == [0, 1e-4]
    assert balancing(branch, "data.train.path=pairs.jsonl", "loss.dpo.beta=0.1") == [0, 1e-4]


def test_a_copy_of_the_configuration_takes_more_epochs(space):
    save_model(space)
    write_rows(space, short_rows(2))
    space.run(*TRAIN, "data.sequence_length=2")
    text = (space.path / "run/config.txtpb").read_text()
    (space.path / "copy.txtpb").write_text(text.replace("epochs: 1", "epochs: 2"))
    space.run("train", "copy.txtpb")
    assert len(metrics(space)) == 4
    assert "A larger train.steps" in space.run(*TRAIN, "train.epochs=9", "train.steps=4")


def test_eval_never_takes_trained_rows_for_held_out_ones(space):
    save_model(space)
    write_rows(space, short_rows(8))
    space.run(*TRAIN, "data.held_out=0.25")
    for change in ("seed=5", "data.held_out=0.5", "data.shuffle=false"):
        assert change.split("=")[0] + ": " in space.run("eval", "run", change, status=2)
    (space.path / "chats.jsonl").rename(space.path / "moved.jsonl")
    assert json.loads(space.run("eval", "run", "data.train.path=moved.jsonl"))["tokens"] == 4
    write_rows(space, short_rows(9))
    assert "modified: data.train[0]" in space.run("eval", "run", status=2)


def test_a_tokenizer_that_is_code_is_exported(space):
    save_model(space)
    (space.path / "model/tokenizer.json").unlink()
    files = {
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["own.Own", null]}}',
        "own.py": "from .helper import tools",
        "helper.py": "from .own import Own",
        "tiktoken.model": "IQ== 0",
    }
    for name, text in (files | {"modeling.py": "pass"}).items():
        (space.path / "model" / name).write_text(text)
    write_rows(space, short_rows(1))
    space.run(*TRAIN)
    space.run("export", "run", "out")
    assert {name: (space.path / "out" / name).read_text() for name in files} == files
    assert not (space.path / "out/modeling.py").exists()


def test_a_run_that_has_begun_keeps_its_optimizer(space):
    save_model(space)
    (space.path / "a.txt").write_text("the sky is blue. " * 9)
    text = [*TRAIN, "data.train.path=a.txt", "data.sequence_length=4", "train.global_batch=1"]
    space.run(*text, "train.steps=1", "optimizer.learning_rate=1e-3")
    space.run(*text, "train.steps=40", "train.time_limit_s=1e-3")
    kept = [setting(space, name) for name in ("learning_rate", "weight_decay", "warmup_steps")]
    assert kept == ["0.001", "0.1", "0"]


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_start_as_the_mean(space, tied):
    model, _ = save_model(space, tie_word_embeddings=tied)
    size = write_chat_tokenizer(space.path / "more", THINKING, ["<new>", "<newer>"])
    write_rows(space, [dict(messages=said("<new>", "<newer>"))])
    space.run(*TRAIN, "model.tokenizer=more", "optimizer.learning_rate=0", ranks=3)
    space.run("export", "run", "grown")
    grown = load(space.path / "grown")
    for name in ("model.embed_tokens", "lm_head"):
        before, after = (each.get_submodule(name).weight for each in (model, grown))
        assert len(after) == size and torch.equal(after[:-2], before)
        torch.testing.assert_close(after[-2:], before.mean(0).expand(2, -1))


def test_new_tokens_in_a_padded_vocabulary_learn_under_lora(space):
    save_model(space, vocab_size=384)
    assert write_chat_tokenizer(space.path / "more", THINKING, ["<new>"]) < 384
    write_rows(space, short_rows(1))
    space.run(*TRAIN, "lora.rank=2", "model.tokenizer=more")
    learning = re.findall(r'\blearn: "(.*)"', (space.path / "run/config.txtpb").read_text())
    assert learning == ["embedding", "head"]
    assert "learn in full" not in space.run(*TRAIN, "lora.rank=2", "output=plain")


def test_a_folder_or_file_in_the_wrong_place_is_named_with_the_remedy(space):
    save_model(space)
    write_rows(space, [dict(prompt="a", chosen="b", rejected="c")])
    assert "moiety: chats.jsonl has pairs" in space.run(*TRAIN, status=2)
    space.run(*TRAIN, "loss.dpo.beta=0.1", "lora.rank=2")
    assert "Export it" in space.run(*TRAIN, "model.pretrained=run", "output=next", status=2)
    space.run("export", "run", "adapter", "--adapter")
    assert "add lora.adapter=adapter" in space.run("chat", "adapter", status=2)


def test_chat_answers_as_transformers_does_and_keeps_its_cache(space):
    model, tokenizer = save_model(space)
    settings = dict(max_new_tokens=12, repetition_penalty=1.5)
    (space.path / "model/generation_config.json").write_text(json.dumps(settings))
    chat, typed = ["chat", "model", "--system=Be brief."], "\ufeffa\r\n\nb\\\nc\n/new\na"
    answers = lines_of(space.run(*chat, "--json", input=typed, ranks=2))
    messages = [dict(role="system", content="Be brief.")]
    for question, answer in zip(["a", "b\nc"], answers, strict=False):
        messages += said(question)
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        assert answer["prompt_ids"] == prompt[0].tolist()
        assert answer["ids"] == model.generate(prompt, **settings)[0, prompt.shape[1] :].tolist()
        assert answer["text"] == tokenizer.decode(answer["ids"])
        messages.append(dict(role="assistant", content=answer["text"]))
    size = len(answers[0]["prompt_ids"])
    assert answers[0]["cached"] == 0 and answers[1]["cached"] >= size
    assert answers[2] == answers[0] | dict(cached=size - 1)
    for drawn in ("--top-k=1", "--min-p=1"):
        assert lines_of(space.run(*chat, "--json", drawn, input="a")) == answers[:1]
    assert lines_of(space.run(*chat, "--json", "--temperature=5", input="a")) != answers[:1]
    tools = dict(tools=[dict(type="function", function=dict(name="sky", description="é"))])
    (answer,) = lines_of(
        space.run(*chat, "--json", "--template-settings", json.dumps(tools), input="a")
    )
    expected = tokenizer.apply_chat_template(messages[:2], add_generation_prompt=True, **tools)
    assert answer["prompt_ids"] == expected["input_ids"]
    full = space.run(*chat, f"--context={size + 3}", input="a\nb\n", status=2, ranks=2)
    assert "cut short" in full and "the context is full: " in full
    (space.path / "model/chat_template.jinja").unlink()
    assert "has no chat template" in space.run(*chat, input="a", status=2)


def test_a_tuned_model_streams_what_it_learned(space):
    _, tokenizer = save_model(space, CHANNELS)
    (space.path / "model/generation_config.json").write_text('{"max_new_tokens": 60}')
    answer = dict(role="assistant", content="€ 😀", reasoning="hm")
    write_rows(space, [dict(messages=[*said("a"), answer])])
    space.run(*TRAIN, "train.steps=40", "optimizer.learning_rate=0.03")
    reply = " analysis<|says|>hm<|close|><|open|>assistant final<|says|>€ 😀"
    assert space.run("chat", "run", input="a\n") == reply + "\n"
    second = lines_of(space.run("chat", "run", "--json", input="a\nb\n"))[1]
    assert (
        second["prompt_ids"]
        == tokenizer.apply_chat_template(said("a", "€ 😀", "b"), add_generation_prompt=True)[
            "input_ids"
        ]
    )
    space.run("export", "run", "tuned")
    assert load(space.path / "tuned").generation_config.max_new_tokens == 60
