"""The shortcuts for many turns give the targets that finding each turn by itself does."""

import random
import sys
from datetime import datetime
from pathlib import Path

import pytest
from chat_templates import BRACKETS, CHANNELS, PLAIN, THINKING, said, write_chat_tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tools/tokenize"))
from moiety_tokenize import turns
from moiety_tokenize.chats import Chats
from moiety_tokenize.encoder import Encoder
from moiety_tokenize.errors import MalformedRowError
from moiety_tokenize.folder import Folder
from moiety_tokenize.template import Template

WORDS = ["a", "the sky", " ", "\n", "猫", "<|close|>", "</s>", "<think>", "</think>", "assistant"]
CALL = dict(type="function", function=dict(name="sky", arguments=dict(at="noon")))


def chats_with(folder, template):
    write_chat_tokenizer(folder, template)
    return Chats(Encoder(Folder(folder), None), datetime(2026, 1, 1))


def random_row(dice):
    texts = ["".join(dice.choices(WORDS, k=dice.randrange(4))) for _ in range(dice.randint(4, 12))]
    messages = said(*texts)
    for message in messages[1::2]:
        more = [dict(reasoning="hm"), dict(weight=0), dict(tool_calls=[CALL])]
        message |= dice.choice(more + [{}] * 9)
    settings = dice.choice([{}, dict(chat_template_kwargs=dict(enable_thinking=False))])
    return dict(messages=messages, **settings)


def outcome(chats, row):
    try:
        return chats.conversation(row, set())
    except MalformedRowError as error:
        return str(error)


@pytest.mark.parametrize("template", [THINKING, CHANNELS, BRACKETS, PLAIN], ids=range(4))
def test_the_shortcuts_change_no_target(tmp_path, monkeypatch, template):
    chats = chats_with(tmp_path, template)
    dice = random.Random(1)
    rows = [random_row(dice) for _ in range(150)]
    quick = [outcome(chats, row) for row in rows]
    assert sum(isinstance(each, dict) for each in quick) > 100
    monkeypatch.setattr(turns, "FEWEST_ANSWERS_AT_ONCE", 99)
    monkeypatch.setattr(chats, "_added", {})
    assert quick == [outcome(chats, row) for row in rows]


def test_the_work_is_linear_in_the_turns(tmp_path, monkeypatch):
    chats = chats_with(tmp_path, THINKING)
    sizes = []

    def counting(real):
        return lambda self, given, *more: sizes.append(len(given)) or real(self, given, *more)

    monkeypatch.setattr(Template, "render", counting(Template.render))
    monkeypatch.setattr(Encoder, "ids", counting(Encoder.ids))

    def work(answers):
        sizes.clear()
        chats.conversation(dict(messages=said(*["the sky"] * 2 * answers)), set())
        return sum(sizes)

    assert work(80) < 2.2 * work(40)
