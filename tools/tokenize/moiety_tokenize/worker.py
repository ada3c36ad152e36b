"""Turns one job into ids."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .encoder import Encoder
from .errors import InputError
from .inputs import Job, Layout, Record, row_of
from .pieces import CONTEXT_CHARACTERS, Piece, pieces_of


@dataclass
class Encoded:
    data: bytearray = field(default_factory=bytearray)  # of the .bin or .jsonl file
    lengths: list[int] = field(default_factory=list)  # of each sequence or row
    ends: list[int] = field(default_factory=list)  # how many of those each document's end follows


def string_in(row: dict[str, Any], key: str) -> str:
    if key not in row:
        raise InputError(f"it has no {key!r}. Give --text-field, one of {list(row)}")
    value = row[key]
    if not isinstance(value, str):
        raise InputError(f"its {key!r} is not a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"its {key!r} has half of a surrogate pair") from error
    return value


def has_prompt(record: Record, layout: Layout) -> bool:
    if isinstance(record, Piece) or not layout.prompt_field:
        return False
    return layout.prompt_field in row_of(record)


@dataclass(frozen=True)
class Worker:
    encoder: Encoder
    layout: Layout
    id_type: str
    with_prompts: bool

    def encode(self, job: Job) -> Encoded:
        result = Encoded()
        for number, record in job.records:
            try:
                self._add(record if isinstance(record, Piece) else row_of(record), result)
            except InputError as error:
                raise InputError(f"{job.place} {number}: {error}") from error
        return result

    def _add(self, record: Piece | dict[str, Any], result: Encoded) -> None:
        if has_prompt(record, self.layout) != self.with_prompts:
            raise InputError(f"either every row has {self.layout.prompt_field!r} or none does")
        if isinstance(record, Piece):
            self._add_piece(record, result)
        elif self.with_prompts:
            self._add_answer(record, result)
        else:
            for piece in pieces_of([string_in(record, self.layout.text_field)]):
                self._add_piece(piece, result)

    def _add_piece(self, piece: Piece, result: Encoded) -> None:
        encoder = self.encoder
        ids = encoder.ids(piece.text, piece.before) if piece.before else encoder.prompt(piece.text)
        if piece.last:
            ids += encoder.ending
            result.ends.append(len(result.lengths) + 1)
        result.lengths.append(len(ids))
        result.data += np.array(ids, self.id_type).tobytes()

    def _add_answer(self, row: dict[str, Any], result: Encoded) -> None:
        encoder = self.encoder
        if row.get("images") or row.get("audio"):
            raise InputError("it has images or audio, but only text can be tokenized")
        question = string_in(row, self.layout.prompt_field)
        # The prompt gets the ids that it gets in generation.
        prompt = encoder.prompt(question) or encoder.ending
        text = string_in(row, self.layout.text_field)
        answer = encoder.ids(text, question[-CONTEXT_CHARACTERS:]) + encoder.ending
        line = json.dumps({"prompt": prompt, "text": answer}, separators=(",", ":"))
        result.data += line.encode() + b"\n"
        result.lengths.append(len(prompt) + len(answer))
        result.ends.append(len(result.lengths))
