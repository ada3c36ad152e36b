"""The steps that each tokenizer class puts around its vocabulary, as tokenizer.json spells them.

Each function takes the settings in tokenizer_config.json.
"""

from typing import Any

Json = dict[str, Any]
NFC = {"type": "NFC"}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|\p{N}"
    r"| ?[^\sLETTERS\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SINGLE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
SPACE_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


def byte_level(settings: Json, use_regex: bool = True) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": bool(settings.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def isolating(words: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}


def gpt2(settings: Json) -> Json:
    return {"normalizer": None, "pre_tokenizer": byte_level(settings), "decoder": byte_level({})}


def gpt_neox(settings: Json) -> Json:
    return gpt2(settings) | {"normalizer": NFC, "post_processor": None}


def qwen(letters: str, settings: Json) -> Json:
    words = QWEN_WORDS.replace("LETTERS", letters.strip("[]")).replace("LETTER", letters)
    parts = [isolating(words), byte_level(settings, use_regex=False)]
    steps = {"type": "Sequence", "pretokenizers": parts}
    return gpt2(settings) | {"normalizer": NFC, "pre_tokenizer": steps}


def llama(settings: Json) -> Json:
    puts_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not puts_space else "always" if settings.get("legacy") else "first"
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if puts_space else []
    return {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme,
            "split": False,
        },
        "decoder": {"type": "Sequence", "decoders": SPACE_DECODERS + strip},
    }


def gemma(_: Json) -> Json:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": SPACE_DECODERS},
    }


def ergo(settings: Json) -> Json:
    return gemma(settings) | {"post_processor": None}


def cohere(settings: Json) -> Json:
    digits = {"type": "Digits", "individual_digits": True}
    steps = {"type": "Sequence", "pretokenizers": [digits, byte_level(settings)]}
    return gpt2(settings) | {"normalizer": NFC, "pre_tokenizer": steps}


def code_llama(settings: Json) -> Json:
    return llama(settings | {"legacy": False}) | {"decoder": llama({})["decoder"]}


def bert(settings: Json) -> Json:
    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def xlm_roberta(settings: Json) -> Json:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
    # Without a prefix this is all that is left of that step, which tokenizers 1 would refuse.
    cut = {
        "type": "Split",
        "pattern": {"String": "▁"},
        "behavior": "MergedWithNext",
        "invert": False,
    }
    second = spaces if scheme == "always" else cut
    steps = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, second]}
    return {"pre_tokenizer": steps, "decoder": spaces}


def t5(_: Json) -> Json:
    return xlm_roberta({})


def xglm(settings: Json) -> Json:
    spaces = xlm_roberta(settings)["decoder"]
    return {"pre_tokenizer": spaces, "decoder": spaces}


def character_map(normalizer: Json | None) -> Json | None:
    """SentencePiece's own step, among those of a normalizer."""
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    return next((step for step in steps if step["type"] == "Precompiled"), None)
