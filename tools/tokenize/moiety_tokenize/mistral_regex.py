"""transformers' `fix_mistral_regex`, which corrects how Mistral's folders cut text into words."""

import json
from pathlib import Path

from packaging.version import Version

from .errors import InputError
from .steps import Json, isolating

FAMILIES = (None, "ministral", "mistral", "mistral3", "pixtral", "voxtral")
MOST_TOKENS_UNFIXED = 100_000
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
WORDS = (
    f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def applies(config: Json, tokens: int) -> bool:
    """Whether the setting counts beside this config.json."""
    return (
        tokens > MOST_TOKENS_UNFIXED
        and config.get("model_type") in FAMILIES
        and Version(config.get("transformers_version") or "0") < Version("5")
    )


def fix(spec: Json, folder: Path) -> None:
    steps = spec.get("pre_tokenizer")
    if steps is None:
        return
    rest = steps["pretokenizers"][1:] if steps["type"] == "Sequence" else [steps]
    if '"ByteLevel"' not in json.dumps(rest):
        raise InputError(
            '"fix_mistral_regex" is for byte-level tokenizers, and would spoil the '
            f"one in {folder}. Remove it from the tokenizer_config.json there"
        )
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [isolating(WORDS), *rest]}
