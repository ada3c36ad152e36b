"""Cuts long documents, since a tokenizer may need many times a text's size in memory."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE_CHARACTERS = 1 << 16
CONTEXT_CHARACTERS = 64

# The last place before a lone space, or after a lone line end: tokens do not reach across those.
LAST_SAFE_CUT = re.compile(r".*\S(?:(?= \S)|\n(?=\w))", re.DOTALL)


class Piece(NamedTuple):
    text: str
    before: str  # the end of the previous piece; empty if this is the first
    last: bool


def pieces_of(parts: Iterable[str]) -> Iterator[Piece]:
    """The pieces of the document that these parts make up; none if it is empty."""
    before = rest = ""
    for part in parts:
        rest += part
        start = 0
        while len(rest) - start > PIECE_CHARACTERS:
            safe = LAST_SAFE_CUT.match(rest, start, start + PIECE_CHARACTERS)
            end = safe.end() if safe else start + PIECE_CHARACTERS
            yield Piece(rest[start:end], before, last=False)
            before = rest[max(start, end - CONTEXT_CHARACTERS) : end]
            start = end
        rest = rest[start:]
    if rest:
        yield Piece(rest, before, last=True)
