"""Conversations and pairs through moiety-tokenize, beside transformers' apply_chat_template."""

import json
import subprocess
from itertools import groupby
from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from chat_templates import BRACKETS, CHANNELS, PLAIN, THINKING, said, write_chat_tokenizer

TOOL = Path(__file__).resolve().parents[2] / "tools/moiety-tokenize"
SYSTEM = [dict(role="system", content="Be brief.")]
FUNCTION = dict(name="sky", arguments=dict(at="Café <b>"))
TOOLS = [dict(type="function", function=dict(name="sky", description="the <sky>"))]
CALLING = [
    *said("blue?"),
    dict(role="assistant", content="", tool_calls=[dict(type="function", function=FUNCTION)]),
    dict(role="tool", content="red"),
    dict(role="assistant", content="no"),
]
REASONED = [
    message | (dict(reasoning=f"hm {message['content']}") if message["role"] != "user" else {})
    for message in said("a", "b", "a", "c")
]


def tokenized(folder, rows, tokenizer=None, status=0, name="rows.jsonl", more=()):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)
    else:
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ["--tokenizer", tokenizer or folder, "--output=ids", "--force", "--workers=1"]
    done = subprocess.run([TOOL, name, *options, *more], cwd=folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    if status != 0:
        return done.stderr
    return [json.loads(line) for line in (folder / "ids.jsonl").read_text().splitlines()]


def check_targets(folder, tokenizer, cases):
    """Each case is a row, and the text of each run of its targets."""
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer)
    rows = tokenized(folder, [row for row, _ in cases], tokenizer)
    for ours, (row, turns) in zip(rows, cases, strict=True):
        settings = {key: row.get(key) for key in ("tools", "documents")}
        settings |= row.get("chat_template_kwargs", {})
        ids = theirs.apply_chat_template(row["messages"], **settings)["input_ids"]
        assert ours["input_ids"] == ids
        assert all(label in (-100, id) for id, label in zip(ids, ours["labels"], strict=True))
        runs = groupby(ours["labels"], lambda label: label >= 0)
        assert [theirs.decode(list(run)) for is_target, run in runs if is_target] == turns


@pytest.mark.parametrize(
    "name, end",
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
    ],
)
def test_published_templates(tmp_path, name, end):
    try:
        tokenizer = huggingface_hub.snapshot_download(name, allow_patterns="*.json")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    context = dict(tools=TOOLS, documents=[dict(title="t", text="the sky")])
    cases = [
        (dict(messages=said("Hi", "Héllo 猫")), [f"Héllo 猫{end}"]),
        (dict(messages=SYSTEM + said("a", "a", "a", "a", "a")), [f"a{end}", f"a{end}"]),
        (dict(messages=said(f"x{end}", f"y{end} z", "b", "")), [f"y{end} z{end}", end]),
        (dict(messages=said("Hi", " so."), **context), [f" so.{end}"]),
    ]
    check_targets(tmp_path, tokenizer, cases)


CASES = {
    "thinking": (
        THINKING,
        (dict(messages=REASONED), ["b<|close|>", "<think>hm c</think>\nc<|close|>"]),
        (
            dict(
                messages=said("a", "<the", "c", "d"),
                chat_template_kwargs={"enable_thinking": False},
            ),
            ["<the<|close|>", "d<|close|>"],
        ),
        (
            dict(messages=CALLING, tools=TOOLS),
            [
                f"<call>{json.dumps(FUNCTION, ensure_ascii=False)}</call><|close|>",
                "<think></think>\nno<|close|>",
            ],
        ),
    ),
    "channels": (
        CHANNELS,
        (
            dict(messages=REASONED),
            [
                " final<|says|>b<|close|>",
                " analysis<|says|>hm c<|close|><|open|>assistant final<|says|>c<|done|>",
            ],
        ),
        (
            dict(messages=CALLING),
            [' to=sky<|says|>{"at": "Café <b>"}<|call|>', " final<|says|>no<|done|>"],
        ),
    ),
    "brackets": (
        BRACKETS,
        (dict(messages=SYSTEM + said("a", " a ", "a", "c")), ["a</s>", "c</s>"]),
    ),
    "plain": (
        PLAIN,
        (dict(messages=said("a", "b", "c", "d")), ["b;\n", "d;\n"]),
        (dict(messages=said("a", "b", "c", "d")[1:]), ["b;\n", "d;\n"]),
    ),
    # Two line ends are one token at the end of a text, but two before a word.
    "spaced": (
        PLAIN.replace("\n", "\n\n"),
        (dict(messages=said("a", "b", "c", "d")), ["b;\n\n", "d;\n\n"]),
    ),
}


@pytest.mark.parametrize("kind", CASES)
def test_targets_are_the_assistants_turns(tmp_path, kind):
    template, *cases = CASES[kind]
    write_chat_tokenizer(tmp_path, template)
    check_targets(tmp_path, tmp_path, cases)


def test_named_templates_are_chosen_by_tools(tmp_path):
    write_chat_tokenizer(tmp_path, None)
    path = tmp_path / "tokenizer_config.json"
    listed = [dict(name="default", template=PLAIN), dict(name="tool_use", template=BRACKETS)]
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(chat_template=listed)))
    row = dict(messages=said("a", "b"))
    check_targets(tmp_path, tmp_path, [(row, ["b;\n"]), (row | dict(tools=TOOLS), ["b</s>"])])


def test_other_spellings_give_the_same_ids(tmp_path):
    write_chat_tokenizer(tmp_path, THINKING)
    texts = ["a", "b", "c\n\nd", "e"]
    speakers = zip(["human", "gpt"] * 2, texts, strict=True)
    parts = [dict(m, content=[dict(type="text", text=m["content"])]) for m in said(*texts)]
    parts[1]["role"] = "Assistant "
    rows = [
        dict(messages=SYSTEM + said(*texts)),
        dict(messages=SYSTEM + parts),
        dict(conversations=[{"from": who, "value": text} for who, text in speakers]),
        dict(history=[["a", "b"]], instruction="c", input="d", output="e", text="left over"),
    ]
    rows = [row | dict(system="Be brief.") for row in rows]
    first, *others = tokenized(tmp_path, rows)
    assert others == [first] * 3
    assert tokenized(tmp_path, rows[2:3], name="rows.parquet") == [first]


def test_a_table_gives_no_call_the_arguments_of_another(tmp_path):
    write_chat_tokenizer(tmp_path, THINKING)
    calls = [dict(function=dict(name="f", arguments={key: 1})) for key in ("at", "to")]
    rows = [dict(messages=[CALLING[0], CALLING[1] | dict(tool_calls=[call])]) for call in calls]
    assert tokenized(tmp_path, rows, name="rows.parquet") == tokenized(tmp_path, rows)


def test_a_null_content_is_empty_and_a_template_may_have_roles_of_its_own(tmp_path):
    write_chat_tokenizer(tmp_path, PLAIN.replace("m.content", "m.content + '' if m.role != 'x'"))
    calls = [[CALLING[0], CALLING[1] | dict(content=content)] for content in ("", None)]
    rows = [dict(messages=[dict(role="x", content="c"), *messages]) for messages in calls]
    empty, null = tokenized(tmp_path, rows)
    assert null == empty


@pytest.mark.parametrize("template, more", [(None, []), (PLAIN, ["--text-field=text"])])
def test_text_counts_when_it_is_asked_for_or_there_is_no_template(tmp_path, template, more):
    write_chat_tokenizer(tmp_path, template)
    rows = [dict(instruction="a", output="b", text="the sky")]
    (row,) = tokenized(tmp_path, rows, more=["--rows", *more])
    assert [row] == tokenized(tmp_path, [dict(text="the sky")], more=["--rows"])


def test_only_a_completion_is_learned(tmp_path):
    write_chat_tokenizer(tmp_path, PLAIN)
    decode = transformers.AutoTokenizer.from_pretrained(tmp_path).decode
    messages = said("a", "b", "c", "d")
    (row,) = tokenized(tmp_path, [dict(prompt=messages[:3], completion=messages[3:])])
    assert decode([label for label in row["labels"] if label >= 0]) == "d;\n"
    (row,) = tokenized(tmp_path, [dict(prompt="the", completion=" sky")], name="rows.parquet")
    assert (decode(row["prompt"]), decode(row["text"])) == ("<s>the", " sky</s>")


def test_pairs_become_a_prompt_and_two_answers(tmp_path):
    write_chat_tokenizer(tmp_path, THINKING)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    good, bad = said("a", "b", "c", "the sky"), said("a", "b", "c", "the red")
    rows = [
        dict(prompt=good[:3], chosen=good[3:], rejected=bad[3:]),
        dict(prompt="c", chosen=good, rejected=bad),
        dict(messages=good[:3], chosen="the sky", rejected=bad[3]),
        dict(prompt="the", chosen=" sky", rejected=" red"),
    ]
    *chats, text = ({k: theirs.decode(v) for k, v in r.items()} for r in tokenized(tmp_path, rows))
    assert chats == 3 * [
        dict(
            prompt=theirs.apply_chat_template(good[:3], add_generation_prompt=True, tokenize=False),
            chosen="<think></think>\nthe sky<|close|>",
            rejected="<think></think>\nthe red<|close|>",
        )
    ]
    assert text == dict(prompt="<s>the", chosen=" sky</s>", rejected=" red</s>")


@pytest.mark.parametrize(
    "template, messages, complaint",
    [
        (None, said("a", "b"), "has no chat template"),
        ("{% if %}", said("a", "b"), "is broken"),
        ("{{ messages.__class__.__mro__ }}", said("a", "b"), "is unsafe"),
        ("{{ messages.append(1) }}", said("a", "b"), "is unsafe"),
        (CHANNELS, said("a", "<|says|>"), "line 1: the chat template refuses it: it has tags"),
        (PLAIN, [dict(role="bot", content="c"), *said("a", "b")], "the role 'bot'"),
        (PLAIN, said("a"), "no message from the 'assistant'"),
    ],
)
def test_faults_are_named(tmp_path, template, messages, complaint):
    write_chat_tokenizer(tmp_path, template)
    assert complaint in tokenized(tmp_path, [dict(messages=messages)], status=2)
