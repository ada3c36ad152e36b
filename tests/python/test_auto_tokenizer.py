"""moiety-tokenize gives the ids of transformers' AutoTokenizer, whichever file says what."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from small_tokenizers import MARKS, SPECS, text_of, unigram_spec, word_piece_spec, write_tokenizer

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tools/tokenize"))
from moiety_tokenize import class_choice, classes  # noqa: E402
from moiety_tokenize.encoder import Encoder  # noqa: E402
from moiety_tokenize.errors import InputError  # noqa: E402
from moiety_tokenize.folder import Folder  # noqa: E402
from moiety_tokenize.query import tokenizer_for_export  # noqa: E402

DECODER_CLASSES = ["GPT2", "GPTNeoX", "Qwen2", "Qwen3_5", "Llama", "Gemma"]
CLASS_NAMES = [None, "PreTrainedTokenizerFast", "LlamaTokenizerFast"]
CLASS_NAMES += [f"{name}Tokenizer" for name in DECODER_CLASSES]
OTHER_CLASS_NAMES = [
    f"{name}Tokenizer"
    for name in (*classes.CLASSES, "Bart", "DistilBert", "Phi3", "Bloom", "Parakeet", "Unheard")
    if name not in DECODER_CLASSES
]
OTHER_FAMILIES = ["t5", "bert", "bart", "xlm-roberta", "mpnet", "whisper", "cohere", "granite"]
FAMILIES = [None, None, "llama", "mixtral", "qwen2", "qwen3_moe", "olmoe", "minimax_m2", "gpt2"]
WHISPER_MARKS = ["<|startoftranscript|>", "<|en|>", "<|translate|>", "<|notimestamps|>"]
# What only some classes treat in their own way.
PECULIAR = [*MARKS, "<mask>", "[MASK]", "<extra_id_1>", "▁<PRE>", "<CLS>", "Sky", "--", "\t"]
PECULIAR += ["<madeupword1>", "<ctrl100>"]


def spec_for(chosen, is_byte_level):
    """No class gets a vocabulary that lacks the letters which it makes."""
    model = classes.CLASSES[chosen].model if chosen else {}
    if model.get("type") == "Unigram":
        return unigram_spec(model["unk_id"])
    if model.get("type") == "WordPiece":
        return word_piece_spec()
    if model.get("unk_token"):
        return json.loads(SPECS[False])
    return json.loads(SPECS[is_byte_level or model == classes.BPE])


def write_random_folder(folder, seed, names, families):
    dice = random.Random(seed)

    def maybe(chance=0.5):
        return dice.random() < chance

    def described(text):
        return {"content": text} | {key: maybe(0.3) for key in ("lstrip", "rstrip", "normalized")}

    def declared():
        return {
            key: dice.choice(MARKS) for key in ("bos_token", "eos_token", "pad_token") if maybe()
        }

    name, family = dice.choice(names), dice.choice(families)
    if name is None and family in (None, "llama"):
        name = "PreTrainedTokenizerFast"
    chosen = class_choice.Declarations(family or "", name or "").chosen_class()
    spec = spec_for(chosen, is_byte_level=maybe() and name != "Phi3Tokenizer")
    for token in spec["added_tokens"]:
        token["normalized"] = maybe(0.3)
    if maybe():
        spec["post_processor"] = None
    settings = declared() | ({"tokenizer_class": name} if name else {})
    for key in ("add_bos_token", "add_eos_token", "legacy", "add_prefix_space"):
        settings |= {key: maybe()} if maybe(0.4) else {}
    if chosen in ("Bert", "MPNet"):
        keys = ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
        settings |= {key: maybe() for key in keys if maybe()}
    if chosen == "T5" and maybe():
        settings["extra_ids"] = dice.randrange(3)
    if chosen == "Whisper":
        prefix = {"language": "en", "task": "translate", "predict_timestamps": True}
        settings |= {key: value for key, value in prefix.items() if maybe()}
        for text in WHISPER_MARKS:
            spec["model"]["vocab"][text] = len(spec["model"]["vocab"])
    if "qwen" in f"{name} {family}".lower() or chosen == "Cohere":
        settings.pop("add_prefix_space", None)  # a space before every word, which version 1 refuses
    settings |= {"split_special_tokens": True} if maybe(0.1) else {}
    settings |= {"image_token": dice.choice(MARKS)} if maybe(0.2) else {}
    if maybe():
        key = dice.choice(["additional_special_tokens", "extra_special_tokens"])
        settings[key] = dice.sample(MARKS, 2)
    new = dict(enumerate(dice.sample(MARKS[3:], 2), len(spec["model"]["vocab"])))
    if maybe():
        own = {token["id"]: token["content"] for token in spec["added_tokens"]}
        settings["added_tokens_decoder"] = {
            number: described(text) | {"special": maybe()} for number, text in (own | new).items()
        }
    files = {"tokenizer.json": spec, "tokenizer_config.json": settings}
    if maybe():
        files["added_tokens.json"] = {text: number for number, text in new.items()}
    if maybe():
        older = {key: described(text) if maybe() else text for key, text in declared().items()}
        extra = {"additional_special_tokens": dice.sample(MARKS, 2)} if maybe() else {}
        files["special_tokens_map.json"] = older | extra
    if family:
        files["config.json"] = {"model_type": family}
    folder.mkdir()
    for file, contents in files.items():
        (folder / file).write_text(json.dumps(contents))
    return [text_of(dice) for _ in range(15)] + [text_of(dice, marks=PECULIAR) for _ in range(5)]


def ids_in_the_tools_environment(folders):
    """It has version 1 of tokenizers."""
    subprocess.run([ROOT / "tools/moiety-tokenize", "--help"], check=True, capture_output=True)
    script = """if True:
        import json, pathlib, sys
        from moiety_tokenize.encoder import Encoder, Folder
        for name, texts in json.load(sys.stdin).items():
            print(list(map(Encoder(Folder(pathlib.Path(name)), None).ids, texts)))"""
    command = [ROOT / "build/python/tokenize/bin/python", "-c", script]
    lines = subprocess.check_output(command, input=json.dumps(folders), text=True).splitlines()
    return list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("names", "families", "count"),
    [
        (CLASS_NAMES, FAMILIES, 200),
        (OTHER_CLASS_NAMES, [None, "gpt2"], 170),
        ([None], OTHER_FAMILIES, 30),
    ],
)
def test_random_folders_give_the_same_ids_and_end_token(tmp_path, names, families, count):
    folders, expected = {}, []
    for seed in range(count):
        folder = tmp_path / str(seed)
        folders[str(folder)] = texts = write_random_folder(folder, seed, names, families)
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ours = Encoder(Folder(folder), None)
        expected.append(theirs(texts, add_special_tokens=False).input_ids)
        assert [ours.ids(text) for text in texts] == expected[-1], seed
        # We close a text with the end token, in place of a class's own.
        framed = theirs("sky").input_ids
        is_closed = ours.folder.chosen and ours.folder.chosen.closing
        assert ours.prompt("sky") == (framed[:-1] if is_closed else framed), seed
        assert theirs.eos_token_id in (None, ours.end_token), seed
    for seed, pair in enumerate(zip(ids_in_the_tools_environment(folders), expected, strict=True)):
        assert pair[0] == pair[1], seed


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {"split_special_tokens": True, "image_token": "<tool>"},
            "added_tokens.json": {"<tool>": 340},
        },
        {
            "tokenizer_config.json": {"eos_token": "<tool>", "extra_special_tokens": ["<tool>"]},
            "special_tokens_map.json": {"pad_token": {"content": "<tool>", "rstrip": True}},
        },
    ],
)
def test_a_token_that_is_declared_twice_has_the_same_flags(tmp_path, files):
    write_tokenizer(tmp_path, is_byte_level=True)
    files["tokenizer_config.json"]["tokenizer_class"] = "PreTrainedTokenizerFast"
    for name, contents in files.items():
        (tmp_path / name).write_text(json.dumps(contents))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (
        Encoder(Folder(tmp_path), None).prompt("the<tool> sky") == theirs("the<tool> sky").input_ids
    )


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "XLNetTokenizerFast"}, "XLNetTokenizer"),
        ("config.json", {"model_type": "camembert"}, "CamembertTokenizer"),
    ],
)
def test_another_class_is_refused_and_the_advice_gives_its_ids(tmp_path, file, settings, name):
    (tmp_path / "tokenizer.json").write_text(json.dumps(unigram_spec(3)))
    (tmp_path / file).write_text(json.dumps(settings))
    with pytest.raises(InputError, match=f"the class {name}, .* save_pretrained"):
        Folder(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "new")
    path = tmp_path / "new" / "tokenizer_config.json"
    plain = {"tokenizer_class": "PreTrainedTokenizerFast"}
    path.write_text(json.dumps(json.loads(path.read_text()) | plain))
    ours, dice = Encoder(Folder(path.parent), None), random.Random(2)
    for text in (text_of(dice, marks=PECULIAR) for _ in range(20)):
        assert ours.ids(text) == theirs(text, add_special_tokens=False).input_ids


def test_equally_good_splits_are_decided_as_in_transformers(tmp_path):
    def write_scores(*scores):
        spec = unigram_spec(2)
        spec["model"]["vocab"][4:] = zip(("▁", "-", "---"), scores, strict=True)
        (tmp_path / "tokenizer.json").write_text(json.dumps(spec))

    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    write_scores(-2.0122928619384766, -5.129043102264404, -12.130167007446289)  # as in T5
    texts = ["-" * length for length in range(1, 60)]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, add_special_tokens=False)
    assert list(map(Encoder(Folder(tmp_path), None).ids, texts)) == expected.input_ids
    assert ids_in_the_tools_environment({str(tmp_path): texts}) == [expected.input_ids]

    write_scores(-2.0122928619384766, -5.1, -12.130167007446289)
    with pytest.raises(InputError, match="T5Tokenizer, which reads its scores more exactly"):
        Encoder(Folder(tmp_path), None)


@pytest.mark.parametrize("name", ["T5", "Bert", "Roberta"])
def test_an_export_under_another_family_keeps_the_ids(tmp_path, name):
    source, export = tmp_path / "source", tmp_path / "export"
    source.mkdir()
    export.mkdir()
    (source / "tokenizer.json").write_text(json.dumps(spec_for(name, is_byte_level=True)))
    (source / "config.json").write_text(json.dumps({"model_type": name.lower()}))
    reply = tokenizer_for_export(Folder(source), "mixtral")
    (export / "tokenizer.json").write_text(json.dumps(reply["tokenizer"]))
    (export / "tokenizer_config.json").write_text(json.dumps(reply["settings"]))
    (export / "config.json").write_text('{"model_type": "mixtral"}')
    dice = random.Random(3)
    texts = [text_of(dice, marks=PECULIAR) for _ in range(20)]
    before, after = map(transformers.AutoTokenizer.from_pretrained, (source, export))
    assert after(texts).input_ids == before(texts).input_ids


@pytest.mark.parametrize(
    ("is_byte_level", "settings"),
    [
        (False, {}),
        (False, {"tokenizer_class": "LlamaTokenizer"}),
        (False, {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
        (True, {}),
        (True, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    ],
)
def test_a_prompt_and_its_answer_spell_their_joined_text(tmp_path, is_byte_level, settings):
    write_tokenizer(tmp_path, is_byte_level, **settings)
    encoder, dice = Encoder(Folder(tmp_path), None), random.Random(1)
    for _ in range(500):
        text = "the" + text_of(dice, 6, [])
        cut = dice.randrange(1, len(text))
        prompt, answer = text[:cut], text[cut:]
        ids = encoder.continuation(answer, prompt)
        assert encoder.decode(ids, encoder.prompt(prompt)) == answer
        assert encoder.decode(encoder.continuation(answer, ""), []) == answer
