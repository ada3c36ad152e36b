"""moiety-tokenize chooses a folder's class as AutoTokenizer does, and refuses only what it must."""

import itertools
import json
import random
from pathlib import Path

import pytest
import transformers
from small_tokenizers import SPECS, text_of
from test_auto_tokenizer import ids_in_the_tools_environment
from transformers.convert_slow_tokenizer import SLOW_TO_FAST_CONVERTERS
from transformers.models.auto import tokenization_auto as auto

# isort: split
from moiety_tokenize import class_choice, classes
from moiety_tokenize.encoder import Encoder
from moiety_tokenize.errors import InputError
from moiety_tokenize.folder import Folder
from moiety_tokenize.query import tokenizer_for_export

PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
OWN_CODE = {"auto_map": {"AutoTokenizer": ["own.Own", None]}}
DICE = random.Random(4)
TEXTS = [text_of(DICE, marks=["</s>", "theSky", "./\n/"]) for _ in range(20)]
# By the class that such a folder declares. Of these, Llama's and Gemma's are not byte-level.
PIECE_FAMILIES = {
    "LlamaTokenizer": "llama mistral mixtral phi3 phimoe jamba",
    "GemmaTokenizer": "gemma2 gemma3 gemma4",
    "Ernie4_5_Tokenizer": "ernie4_5 ernie4_5_moe",
    "InternLM2Tokenizer": "internlm2",
    "BaichuanTokenizer": "baichuan",
}
BYTE_FAMILIES = {
    "PreTrainedTokenizerFast": """llama llama4 mistral glm4_moe gpt_oss hy_v3 nemotron_h falcon
        deepseek_v4 bailing_moe""",
    "PreTrainedTokenizer": "glm4 glm4_moe llama4",
    "TokenizersBackend": "glm_moe_dsa kimi_k2 kimi_k3",
    "LlamaTokenizerFast": "deepseek deepseek_v2 deepseek_v3 deepseek_v32 llama mistral3 qwen2",
    "GPT2Tokenizer": "granite granitemoe granitemoehybrid minimax minimax_m2 olmo2 olmo3 phi3 dbrx",
    "GPTNeoXTokenizer": "olmo olmoe",
    "OLMoTokenizer": "olmo hf_olmo",
    "CodeGenTokenizer": "phi",
    "Qwen2Tokenizer": "qwen2_moe qwen3_moe qwen3_next qwen3_vl_moe qwen3_5_moe qwen4_exp",
    "ChatGLM4Tokenizer": "chatglm glm",
    "TikTokenTokenizer": "kimi_k2 kimi_k25 kimi_k3 kimi_linear",
}


def write(folder, settings, config, spec=SPECS[True]):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(spec)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def their_ids(folder):
    return load(folder)(TEXTS, add_special_tokens=False).input_ids


def our_ids(folder):
    return list(map(Encoder(Folder(folder), None).ids, TEXTS))


def test_our_lists_of_families_and_paths_are_those_of_transformers():
    for family, name in auto.TOKENIZER_MAPPING_NAMES.items():
        assert (family in class_choice.PLAIN_FAMILIES.split()) == (name == "TokenizersBackend")
        if name != "TokenizersBackend":
            assert (family in class_choice.CLASS_OF_FAMILY) == (family in auto.CONFIG_MAPPING_NAMES)
            ours = class_choice.IMPOSED_CLASS[family]
            # It has no name for a class whose library is missing.
            assert name in (None, f"{ours}Tokenizer", f"{ours}TokenizerFast")
    assert class_choice.IMPOSED_CLASS.keys() <= auto.TOKENIZER_MAPPING_NAMES.keys()
    distrusted = set(class_choice.DISTRUSTED_FAMILIES.split())
    assert distrusted == auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    assert class_choice.HUB_NAMES.split() == sorted(auto.MODEL_IDS_TO_TOKENIZERS_BACKEND)


def test_our_list_of_classes_is_that_of_transformers():
    names = {*dir(transformers), *SLOW_TO_FAST_CONVERTERS, "BloomTokenizer"}
    names |= {*filter(None, auto.TOKENIZER_MAPPING_NAMES.values())}
    theirs = {name.removesuffix("Fast") for name in names}
    theirs = {name for name in theirs if name.endswith(("Tokenizer", "Backend"))}
    helpers = (
        "Auto",
        "Basic",
        "Character",
        "Mecab",
        "Wordpiece",
        "PilBackend",
        "TorchvisionBackend",
    )
    assert class_choice.KNOWN_CLASSES.keys() == theirs - {*map(class_choice.full_name, helpers)}

    def class_of(name):
        return auto.tokenizer_class_from_name(class_choice.full_name(name))

    for alias, name in class_choice.ALIASES.items():
        assert issubclass(class_of(alias), class_of(name))
    refused = class_choice.REFUSED_CLASSES.split()
    assert not {*refused} & {*classes.CLASSES, *class_choice.ALIASES, *class_choice.PLAIN_CLASSES}
    for name in refused:  # none is merely tokenizer.json, or a class that we have
        assert class_of(name).__init__ is not transformers.TokenizersBackend.__init__, name
        assert class_of(name) not in map(class_of, classes.CLASSES), name


def test_each_mix_of_declarations_gets_the_same_class(tmp_path, monkeypatch):
    only_the_class = classmethod(lambda chosen, *_, **__: chosen)
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "from_pretrained", only_the_class)
    names = ["LlamaTokenizerFast", "GPT2Tokenizer", "PreTrainedTokenizerFast", "OwnTokenizer", "T5"]
    declared = [({}, {}), ({}, {"tokenizer_class": "LlamaTokenizer"})]
    declared += [({"tokenizer_class": name}, {}) for name in names]
    families = ["llama", "mixtral", "phi3", "molmo", "qwen2", "olmoe", "code_llama", "unheard"]
    hints = [{}, {"model_name": "phi3"}, {"model_name": "mixtral"}]
    for case in itertools.product(declared, families, hints, [{}, OWN_CODE], [True, False]):
        (settings, config), family, hint, code, is_byte_level = case
        config = config | hint | {"model_type": family}
        write(tmp_path, settings | code, config, SPECS[is_byte_level])
        try:
            theirs = load(tmp_path).__name__
        except ValueError as error:
            assert "trust_remote_code" in str(error), case
            theirs = "own.Own"
        if theirs == "own.Own" or (theirs == "LlamaTokenizer" and is_byte_level):
            with pytest.raises(InputError, match=f"the class {theirs}"):
                Folder(tmp_path)
        else:
            ours = Folder(tmp_path).class_name or "TokenizersBackend"
            assert class_choice.full_name(ours) == theirs, case


@pytest.mark.parametrize("is_byte_level", [True, False])
def test_the_folders_of_common_models_give_the_same_ids(tmp_path, is_byte_level):
    for name, families in (BYTE_FAMILIES if is_byte_level else PIECE_FAMILIES).items():
        for family in families.split():
            config = {"model_type": family, "auto_map": {"AutoConfig": "own.Config"}}
            write(tmp_path, {"tokenizer_class": name}, config, SPECS[is_byte_level])
            assert our_ids(tmp_path) == their_ids(tmp_path), (name, family)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("TikTokenTokenizer", {"model_type": "kimi_k25"}),
        ("PreTrainedTokenizerFast", {"model_type": "deepseek_v3"}),
        ("Qwen2Tokenizer", {"model_type": "mixtral"}),
    ],
)
def test_own_code_that_transformers_can_do_without_is_passed_over(tmp_path, name, config):
    source = write(tmp_path / "source", {"tokenizer_class": name} | OWN_CODE, config)
    assert our_ids(source) == their_ids(source)
    assert their_ids(exported(source, "deepseek_v3")) == their_ids(source)


@pytest.mark.parametrize(
    ("name", "family", "cause"),
    [
        ("TikTokenTokenizer", "kimi_k2", "own.Own in its auto_map"),
        ("LlamaTokenizerFast", "deepseek_v2", "loses the spaces"),
    ],
)
def test_own_code_that_is_needed_is_refused_with_a_way_out(tmp_path, name, family, cause):
    write(tmp_path, {"tokenizer_class": name} | OWN_CODE, {"model_type": family})
    with pytest.raises(InputError, match=f"{cause}.*PreTrainedTokenizerFast"):
        Folder(tmp_path)
    if "spaces" in cause:
        assert load(tmp_path)("the sky").input_ids == load(tmp_path)("thesky").input_ids
    write(tmp_path, PLAIN | OWN_CODE, None)
    assert our_ids(tmp_path) == their_ids(tmp_path)


def test_a_file_for_each_version_of_transformers_is_refused_with_a_way_out(tmp_path):
    write(tmp_path, PLAIN | {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}, None)
    (tmp_path / "tokenizer.4.0.0.json").write_text(SPECS[False])
    chosen = their_ids(tmp_path)
    with pytest.raises(InputError, match=r"tokenizer\.4\.0\.0\.json.*fast_tokenizer_files"):
        Folder(tmp_path)
    write(tmp_path, PLAIN, None, SPECS[False])
    assert our_ids(tmp_path) == chosen


def test_a_model_of_two_parts_has_the_class_of_its_encoder(tmp_path):
    parts = {"encoder": {"model_type": "qwen3"}, "decoder": {"model_type": "gpt2"}}
    write(tmp_path, {}, {"model_type": "encoder-decoder"} | parts)
    assert our_ids(tmp_path) == their_ids(tmp_path)


def test_a_hub_name_is_refused_only_where_it_decides_the_ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, qwen = Path("AllenAI/dolma2-tokenizer"), {"tokenizer_class": "Qwen2Tokenizer"}
    write(name, qwen, {"model_type": "llama"})
    by_name, by_class = their_ids(name), their_ids(tmp_path / name)
    assert by_name != by_class
    for path in (name, tmp_path / name):
        with pytest.raises(InputError, match=r"name on the Hub.*rename the folder"):
            Folder(path)
    assert our_ids(write(name, PLAIN, None)) == by_name

    saved = {"_name_or_path": str(name)}
    other = write(Path("other"), qwen, saved | {"model_type": "qwen3"})
    assert our_ids(other) == their_ids(other) == by_class
    assert their_ids(write(other, qwen, saved | {"model_type": "unheard"})) == by_name
    with pytest.raises(InputError, match=r"_name_or_path.*remove that key"):
        Folder(other)

    coder = Path("deepseek-ai/deepseek-coder-1.3b-base")
    write(coder, {"tokenizer_class": "LlamaTokenizerFast"}, {"model_type": "llama"})
    assert our_ids(coder) == their_ids(coder) == their_ids(tmp_path / coder)


def exported(source, family):
    reply = tokenizer_for_export(Folder(source), family)
    spec = reply.get("tokenizer") or json.loads((source / "tokenizer.json").read_text())
    settings = json.loads((source / "tokenizer_config.json").read_text()) | reply.get(
        "settings", {}
    )
    return write(source.with_name("export"), settings, {"model_type": family}, json.dumps(spec))


def large_spec(tokens, kind):
    spec = json.loads(SPECS[kind != "Metaspace"])
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {f"unused{number}": number for number in range(len(vocabulary), tokens)}
    if kind == "Sequence":
        letters = {"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated"}
        parts = [letters | {"invert": False}, spec["pre_tokenizer"] | {"use_regex": False}]
        spec["pre_tokenizer"] = {"type": kind, "pretokenizers": parts}
    if kind == "Metaspace":
        spec["pre_tokenizer"] = {"type": kind, "replacement": "▁", "split": False}
    return json.dumps(spec)


@pytest.mark.parametrize(
    ("config", "tokens", "kind", "counts"),
    [
        ({"model_type": "mistral", "transformers_version": "4.52.0"}, 100_001, "Sequence", True),
        ({"model_type": "mistral", "transformers_version": "5.0.0rc1"}, 100_001, "ByteLevel", True),
        ({}, 100_001, "Sequence", True),
        ({"model_type": "mistral", "transformers_version": "5.0.0"}, 100_001, "Sequence", False),
        ({"model_type": "mistral"}, 100_000, "Sequence", False),
        ({"model_type": "mixtral"}, 100_001, "Sequence", False),
        (None, 100_001, "Sequence", False),
    ],
)
def test_fix_mistral_regex_counts_where_it_does_in_transformers(
    tmp_path, config, tokens, kind, counts
):
    spec = large_spec(tokens, kind)
    unfixed = our_ids(write(tmp_path / "source", PLAIN, config, spec))
    source = write(tmp_path / "source", PLAIN | {"fix_mistral_regex": True}, config, spec)
    expected = their_ids(source)
    assert (expected != unfixed) == counts
    assert our_ids(source) == expected
    if counts:
        assert ids_in_the_tools_environment({str(source): TEXTS}) == [expected]
    assert their_ids(exported(source, "mixtral" if counts else "mistral")) == expected


def test_fix_mistral_regex_is_refused_where_it_would_spoil_the_vocabulary(tmp_path):
    settings = PLAIN | {"fix_mistral_regex": True}
    write(tmp_path, settings, {"model_type": "mistral"}, large_spec(100_001, "Metaspace"))
    theirs = load(tmp_path)
    assert theirs.decode(theirs("the sky").input_ids, skip_special_tokens=True) != "the sky"
    with pytest.raises(InputError, match=r"fix_mistral_regex.*Remove it"):
        Folder(tmp_path)
