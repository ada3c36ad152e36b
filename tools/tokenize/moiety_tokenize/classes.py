"""transformers' tokenizer classes that keep little but the vocabulary of a tokenizer.json.

They put steps of their own around it, which often are not the file's. This follows
transformers 5.27, and tests/python/test_auto_tokenizer.py compares the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from . import steps
from .errors import InputError
from .steps import Json

BPE: Json = {"type": "BPE"}
DECLARED = "the folder's unk_token"
MOST_SENTINELS = 1 << 20
EXACT_IN_JSON = 1 << 49  # with the digit after its point, such a number fits a double


def text_of(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def t5_sentinels(settings: Json) -> Json:
    listed = settings.get("additional_special_tokens") or []
    if any("<extra_id_" in text_of(token) for token in listed):
        return {}
    count = settings.get("extra_ids", 100)
    if count > MOST_SENTINELS:
        raise ValueError(f"extra_ids is over {MOST_SENTINELS}")
    return {"additional_special_tokens": listed + [f"<extra_id_{index}>" for index in range(count)]}


def xglm_fillers(settings: Json) -> Json:
    listed = settings.get("additional_special_tokens") or []
    return {"additional_special_tokens": listed + [f"<madeupword{index}>" for index in range(7)]}


def mpnet_mask(settings: Json) -> Json:
    mask = settings["mask_token"]
    return {"mask_token": {"content": mask, "lstrip": True}} if isinstance(mask, str) else {}


def whisper_opening(settings: Json) -> list[str]:
    language = settings.get("language")
    if language and len(language) > 3:
        raise InputError(f"give the tokenizer's language as a code, such as en, not {language!r}")
    stamps = None if settings.get("predict_timestamps") else "notimestamps"
    parts = ("startoftranscript", language, settings.get("task"), stamps)
    return [f"<|{part.lower()}|>" for part in parts if part]


def opening_with(*kinds: str) -> Callable[[Json], list[str]]:
    return lambda settings: [text_of(settings[f"{kind}_token"]) for kind in kinds]


def with_whole_scores(vocabulary: list[Any]) -> list[Any]:
    """Scales a unigram model's scores by a power of 2, if that makes them whole numbers.

    A class hands tokenizers the exact scores, but from JSON the library misreads the last bit of
    some fractions. That bit decides between equally good splits, as of a run of dashes.
    """
    scale = max(float(score).as_integer_ratio()[1] for _, score in vocabulary)
    if scale > EXACT_IN_JSON / max(1, *(abs(score) for _, score in vocabulary)):
        return vocabulary
    return [[piece, float(score * scale)] for piece, score in vocabulary]


@dataclass(frozen=True)
class TokenizerClass:
    """Its functions take the settings in tokenizer_config.json."""

    steps: Callable[[Json], Json]
    tokens: dict[str, str]  # the special tokens that it has unless they are declared
    model: Json = field(default_factory=lambda: BPE)
    amendments: Callable[[Json], Json] = lambda _: {}  # to the settings
    # The tokens before and after a text, unless it leaves them to the file.
    opening: Callable[[Json], list[str]] | None = None
    closing: str = ""
    # The special tokens that lose flags such as `lstrip`: all, or those given as bare text.
    resets: Literal["none", "bare", "all"] = "none"
    after_character_map: Json | None = None  # a second normalizer

    def pipeline(self, settings: Json, file: Json) -> Json:
        """What takes the place of these parts of tokenizer.json."""
        model = self.model | {"vocab": file["model"]["vocab"]}
        if model["type"] == "BPE":
            model["merges"] = file["model"]["merges"]
        if model["type"] == "Unigram":
            model["vocab"] = with_whole_scores(model["vocab"])
        if model.get("unk_token") == DECLARED:
            model["unk_token"] = text_of(settings["unk_token"])
        kept = {"normalizer": steps.character_map(file.get("normalizer"))}
        if self.after_character_map:
            both = filter(None, (kept["normalizer"], self.after_character_map))
            kept["normalizer"] = {"type": "Sequence", "normalizers": list(both)}
        return kept | self.steps(settings) | {"model": model}

    def frame(self, settings: Json, ids: dict[str, int]) -> Json:
        """The post-processor of a class that has an `opening`."""
        before = self.opening(settings) if self.opening else []
        after = [text_of(settings[self.closing])] if self.closing else []

        def marks(texts: list[str]) -> list[Json]:
            return [{"SpecialToken": {"id": text, "type_id": 0}} for text in texts]

        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*marks(before), first, *marks(after)],
            "pair": [*marks(before), first, *marks(after), second, *marks(after)],
            "special_tokens": {
                text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in before + after
            },
        }


def named(text: str, *kinds: str) -> dict[str, str]:
    return {f"{kind}_token": text for kind in kinds}


def spelled(pattern: str, *kinds: str) -> dict[str, str]:
    """Tokens that spell their kind, in lower or upper case."""
    return {f"{kind}_token": pattern.format(kind=kind, KIND=kind.upper()) for kind in kinds}


END = "<|endoftext|>"
GPT2_TOKENS = named(END, "bos", "eos", "unk")
QWEN_TOKENS = named(END, "eos", "unk", "pad")
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
ROBERTA_TOKENS = (
    named("<s>", "bos", "cls")
    | named("</s>", "eos", "sep")
    | spelled("<{kind}>", "unk", "pad", "mask")
)
INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}
BYTE_FALLBACK = BPE | {"fuse_unk": True, "byte_fallback": True}
WORD_PIECE = {
    "type": "WordPiece",
    "unk_token": DECLARED,
    "continuing_subword_prefix": "##",
    "max_input_chars_per_word": 100,
}
CLASSES = {
    "Bert": TokenizerClass(
        steps.bert,
        spelled("[{KIND}]", "unk", "sep", "pad", "cls", "mask"),
        WORD_PIECE,
        opening=opening_with("cls"),
        closing="sep_token",
    ),
    "CodeGen": TokenizerClass(steps.gpt2, GPT2_TOKENS),
    "CodeLlama": TokenizerClass(
        steps.code_llama,
        LLAMA_TOKENS | INFILLING_TOKENS,
        BYTE_FALLBACK | {"unk_token": DECLARED},
        opening=opening_with("bos"),
    ),
    "Cohere": TokenizerClass(
        steps.cohere,
        spelled("<{KIND}>", "unk", "pad", "cls", "sep")
        | spelled("<{KIND}_TOKEN>", "bos", "mask")
        | named("<|END_OF_TURN_TOKEN|>", "eos"),
        resets="bare",
    ),
    "Ergo": TokenizerClass(
        steps.ergo,
        spelled("<{kind}>", "bos", "unk", "pad") | named("<ctrl100>", "eos"),
        BYTE_FALLBACK | {"unk_token": DECLARED},
    ),
    "Gemma": TokenizerClass(
        steps.gemma,
        spelled("<{kind}>", "bos", "eos", "unk", "pad", "mask"),
        BYTE_FALLBACK | {"unk_token": "<unk>"},
    ),
    "GPT2": TokenizerClass(steps.gpt2, GPT2_TOKENS),
    "GPTNeoX": TokenizerClass(steps.gpt_neox, GPT2_TOKENS | named("<|padding|>", "pad")),
    "Llama": TokenizerClass(steps.llama, LLAMA_TOKENS, BYTE_FALLBACK),
    "MPNet": TokenizerClass(
        steps.bert,
        ROBERTA_TOKENS | named("[UNK]", "unk"),
        WORD_PIECE,
        mpnet_mask,
        opening=opening_with("cls"),
        closing="sep_token",
    ),
    "Qwen2": TokenizerClass(partial(steps.qwen, r"\p{L}"), QWEN_TOKENS, resets="all"),
    "Qwen3_5": TokenizerClass(partial(steps.qwen, r"[\p{L}\p{M}]"), QWEN_TOKENS),
    "Roberta": TokenizerClass(
        steps.gpt2, ROBERTA_TOKENS, opening=opening_with("cls"), closing="sep_token"
    ),
    "T5": TokenizerClass(
        steps.t5,
        named("</s>", "eos") | spelled("<{kind}>", "unk", "pad"),
        {"type": "Unigram", "unk_id": 2, "byte_fallback": False},
        t5_sentinels,
        opening=opening_with(),
        closing="eos_token",
    ),
    "Whisper": TokenizerClass(
        steps.gpt2, GPT2_TOKENS, opening=whisper_opening, closing="eos_token"
    ),
    "XGLM": TokenizerClass(
        steps.xglm,
        {key: text for key, text in ROBERTA_TOKENS.items() if key != "mask_token"},
        {"type": "Unigram", "unk_id": 3, "byte_fallback": False},
        xglm_fillers,
        opening=opening_with("eos"),
        after_character_map=steps.SINGLE_SPACES,
    ),
    "XLMRoberta": TokenizerClass(
        steps.xlm_roberta,
        ROBERTA_TOKENS,
        {"type": "Unigram", "unk_id": 3, "byte_fallback": False},
        opening=opening_with("bos"),
        closing="eos_token",
    ),
}
