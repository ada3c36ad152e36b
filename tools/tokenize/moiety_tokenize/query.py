"""Answers the requests of the program itself, each a JSON object on standard input."""

from dataclasses import replace
from typing import Any

from .class_choice import Declarations
from .classes import CLASSES
from .encoder import Encoder
from .folder import Folder
from .steps import Json


def tokenizer_for_export(folder: Folder, family: str) -> Json:
    """What an export needs for transformers to give the ids that it gives in `folder`."""
    # The export has a config.json of its own.
    moved = replace(folder.declarations, family=family, config_class="", model_name="")
    there = moved.chosen_class()
    depends_on_config = folder.asks_for_mistral_regex or moved.needs_own_code()
    if (
        there is not None
        and there == folder.class_name
        and moved.tokenizer_class
        and not depends_on_config
    ):
        return {}
    reply: Json = {}
    if folder.chosen is not None or there is not None or depends_on_config:
        settings: Json = folder.named_tokens() | {"tokenizer_class": "PreTrainedTokenizerFast"}
        if folder.asks_for_mistral_regex:
            settings["fix_mistral_regex"] = False
        reply = {"tokenizer": folder.spec, "settings": settings}
    imposed = Declarations(family, "PreTrainedTokenizerFast").chosen_class()
    if imposed is not None and not folder.has_steps_of(CLASSES[imposed]):
        reply["problem"] = (
            f"transformers tokenizes for any {family} model in that family's own way, which is not "
            f"that of {folder.path}"
        )
    return reply


def answer(encoder: Encoder, request: dict[str, Any]) -> Json:
    """The request is {"encode": texts}, {"decode": ids, "after": ids} or {"family": name}."""
    if "family" in request:
        return tokenizer_for_export(encoder.folder, request["family"])
    placeholders = bool(request.get("placeholders"))
    return {
        "vocabulary": encoder.vocabulary,
        "stop_tokens": encoder.ending,
        "ids": [encoder.tokens(text, None, placeholders) for text in request.get("encode", [])],
        "texts": list(map(encoder.decode, request.get("decode", []), request.get("after", []))),
    }
