"""Between text and ids."""

import json
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from .errors import InputError
from .folder import Folder
from .media import PLACEHOLDER

# Few tokens start with one of these and go on, so what follows one is tokenized as by itself.
SEPARATORS = ("\n", "\a", "0", ".", "|", "a")


class Encoder:
    """A tokenizer, and the special tokens that stand around a text."""

    def __init__(self, folder: Folder, end_token: str | None) -> None:
        self.folder = folder
        self._load()
        self.vocabulary = max(folder.ids.values(), default=0) + 1
        if end_token is None:
            end_token = folder.end_token()
        if end_token and end_token not in folder.ids:
            raise InputError(f"the end token {end_token!r} is not a token of {folder.path}")
        self.end_text = end_token or ""
        self.end_token = folder.ids[end_token] if end_token else None
        self.ending = [] if self.end_token is None else [self.end_token]

        bare, framed = self.ids("a"), self._encode("a").ids
        self.opening: list[int] = framed[: framed.index(bare[0])] if bare else []

    def _load(self) -> None:
        """Version 1 of tokenizers is far faster, but beside transformers there may be version 0."""
        splits = self.folder.splits_special_tokens
        try:
            tokenizer: Any = Tokenizer.from_str(json.dumps(self.folder.spec))
            if hasattr(tokenizer, "compile"):
                self._tokenizer = tokenizer.compile()
                self._encode = partial(self._tokenizer.encode, encode_special_tokens=splits)
            else:
                tokenizer.encode_special_tokens = splits
                self._tokenizer, self._encode = tokenizer, tokenizer.encode
        except Exception as error:  # version 0 raises nothing more specific
            raise InputError(f"cannot read the tokenizer {self.folder.path}: {error}") from error
        self._check_scores(tokenizer)

    def _check_scores(self, tokenizer: Any) -> None:
        """Those that `with_whole_scores` could not scale must have been read exactly."""
        model = self.folder.spec["model"]
        if not self.folder.chosen or model["type"] != "Unigram":
            return
        if all(float(score).is_integer() for _, score in model["vocab"]):
            return
        if json.loads(tokenizer.to_str())["model"]["vocab"] != model["vocab"]:
            raise self.folder.unlike_class(
                str(self.folder.class_name), "which reads its scores more exactly"
            )

    def ids(self, text: str) -> list[int]:
        try:
            ids: list[int] = self._encode(text, add_special_tokens=False).ids
        except Exception as error:
            raise InputError(f"{self.folder.path} cannot tokenize it: {error}") from error
        return ids

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def continuation(self, text: str, before: str) -> list[int]:
        """Ids that spell just `text` when they follow those of `before`, which may be empty.

        Some tokenizers put a space at the start of a text, so its own ids will not do. Those of
        the joined text will, unless a token reaches across the join.
        """
        head, whole = self.ids(before), self.ids(before + text)
        if before and whole[: len(head)] == head:
            return whole[len(head) :]
        spelled = self._text(whole) if before else None
        for separator in SEPARATORS:
            apart, joined = self.ids(separator), self.ids(separator + text)
            rest = joined[len(apart) :]
            stays_apart = apart and joined[: len(apart)] == apart
            if stays_apart and (spelled is None or self._text(head + rest) == spelled):
                return rest
        return self.ids(text)

    def prompt(self, text: str) -> list[int]:
        ids = self.ids(text)
        # A chat template spells out the opening itself.
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def tokens(self, text: str, before: str | None, placeholders: bool) -> list[int | str]:
        """With no `before`, `text` starts a row. Placeholders, if wanted, stay strings."""
        first, *rest = PLACEHOLDER.split(text) if placeholders else [text]
        tokens: list[int | str] = [
            *(self.prompt(first) if before is None else self.continuation(first, before))
        ]
        for placeholder, piece in zip(rest[::2], rest[1::2], strict=True):
            tokens += [placeholder, *self.continuation(piece, "")]
        return tokens

    def trimmed(self, text: str) -> str:
        """A chat template puts a line end after the end token, where a model must have stopped."""
        bare = text.rstrip()
        return bare if self.end_text and bare.endswith(self.end_text) else text

    def missing_end(self, tokens: list[Any]) -> list[int]:
        return [] if tokens[-1:] == self.ending else self.ending

    def decode(self, ids: list[int], after: list[int]) -> str:
        """The text that `ids` add to those before them, with any space between."""
        after = after or self.ids(SEPARATORS[0])
        head, whole = self._text(after), self._text(after + ids)
        return whole[len(head) :] if whole.startswith(head) else self._text(ids)
