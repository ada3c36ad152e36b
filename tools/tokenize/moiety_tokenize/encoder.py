"""Between text and ids."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from .errors import InputError
from .media import PLACEHOLDER

USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


def declared_end_token(folder: Path) -> str | None:
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if not path.is_file():
            continue
        try:
            token = json.loads(path.read_bytes()).get("eos_token")
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path} is not a JSON object: {error}") from error
        if token:
            return str(token["content"] if isinstance(token, dict) else token)
    return None


def load_tokenizer(path: Path) -> Any:
    """Version 1 of tokenizers is far faster, but beside transformers there may be version 0."""
    try:
        tokenizer: Any = Tokenizer.from_str(path.read_text("utf-8-sig"))
        if hasattr(tokenizer, "compile"):
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    except Exception as error:  # version 0 raises nothing more specific
        raise InputError(f"cannot read the tokenizer {path}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Encoder:
    """A tokenizer, and the special tokens that stand around a text."""

    def __init__(self, path: Path, end_token: str | None) -> None:
        path = path / "tokenizer.json" if path.is_dir() else path
        self._tokenizer = load_tokenizer(path)
        ids: dict[str, int] = self._tokenizer.get_vocab()
        self.vocabulary = max(ids.values(), default=0) + 1

        if end_token is None:
            usual = (token for token in USUAL_END_TOKENS if token in ids)
            end_token = declared_end_token(path.parent) or next(usual, "")
        if end_token and end_token not in ids:
            raise InputError(f"the end token {end_token!r} is not a token of {path}")
        self.end_token = ids[end_token] if end_token else None
        self.ending = [] if self.end_token is None else [self.end_token]

        framed, bare = self._tokenizer.encode("a").ids, self.ids("a")
        self.opening: list[int] = framed[: framed.index(bare[0])] if bare else []

    def ids(self, text: str, before: str = "") -> list[int]:
        """The ids that `text` has when it follows `before`.

        Some tokenizers treat the start of a text specially, as by putting a space there.
        """
        if not before:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
            return ids
        head, whole = self.ids(before), self.ids(before + text)
        return whole[len(head) :] if whole[: len(head)] == head else self.ids(text)

    def prompt(self, text: str) -> list[int]:
        ids = self.ids(text)
        # A chat template spells out the opening itself.
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def with_placeholders(self, text: str, before: str | None = None) -> list[int | str]:
        """Ids between placeholders, which stay strings. With no `before`, `text` is a prompt."""
        first, *rest = PLACEHOLDER.split(text)
        tokens: list[int | str] = [
            *(self.prompt(first) if before is None else self.ids(first, before))
        ]
        for placeholder, piece in zip(rest[::2], rest[1::2], strict=True):
            tokens += [placeholder, *self.ids(piece)]
        return tokens

    def decode(self, ids: list[int], after: list[int]) -> str:
        """The text that `ids` add to those before them, with any space between."""
        head, whole, alone = (
            self._tokenizer.decode(each, skip_special_tokens=False)
            for each in (after, after + ids, ids)
        )
        return str(whole[len(head) :] if whole.startswith(head) else alone)
