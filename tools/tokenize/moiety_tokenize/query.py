"""Answers the requests of the program itself, each a line of JSON on standard input."""

import json
import sys
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING

from .class_choice import Declarations
from .classes import CLASSES
from .encoder import Encoder
from .errors import InputError
from .folder import Folder
from .steps import Json

if TYPE_CHECKING:
    from .chats import Chats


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


class Server:
    def __init__(self, encoder: Encoder, now: datetime) -> None:
        self._encoder, self._now = encoder, now

    @cached_property
    def _chats(self) -> "Chats":
        from .chats import Chats  # other requests need not wait for Jinja to load

        return Chats(self._encoder, self._now)

    def _chat(self, history: list[Json], settings: Json, attached: list[str]) -> Json:
        stop = self._chats.stop_token(settings)
        return {
            "vocabulary": self._encoder.vocabulary,
            "stop_tokens": self._encoder.ending if stop is None else [stop],
            "ids": self._chats.prompt(history, settings, attached) if history else [],
        }

    def _answer(self, request: Json) -> Json:
        """It is {"encode": texts}, {"decode": ids, "after": ids}, {"family": name} or {"chat":
        messages, "settings": variables as JSON text, "attached": placeholders}."""
        encoder = self._encoder
        if "family" in request:
            return tokenizer_for_export(encoder.folder, request["family"])
        if "chat" in request:
            return self._chat(
                request["chat"], json.loads(request["settings"]), request.get("attached", [])
            )
        placeholders = bool(request.get("placeholders"))
        return {
            "vocabulary": encoder.vocabulary,
            "stop_tokens": encoder.ending,
            "ids": [encoder.tokens(text, None, placeholders) for text in request.get("encode", [])],
            "texts": list(map(encoder.decode, request.get("decode", []), request.get("after", []))),
        }

    def serve(self) -> None:
        for line in sys.stdin.buffer:
            try:
                reply = self._answer(json.loads(line))
            except InputError as error:
                reply = {"refusal": str(error).encode(errors="replace").decode()}
            print(json.dumps(reply), flush=True)
