"""Turns one job into ids."""

import json
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from .encoder import Encoder
from .errors import InputError
from .inputs import Job, Layout, Record, row_of
from .media import HEAD_TARGETS, PLACEHOLDER, PLACEHOLDERS, check_counts, files_in, moved
from .pieces import CONTEXT_CHARACTERS, Piece, pieces_of
from .shards import Sample, packed, row_of_sample


@dataclass
class Encoded:
    data: bytearray = field(default_factory=bytearray)  # of the .bin, .jsonl or .tar file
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


class Form(Enum):
    DOCUMENTS = "documents"
    ANSWERS = "prompts and answers"
    EXAMPLES = "rows that need not be alike"
    SHARD = "WebDataset samples"


def form_of(record: Piece | Sample | dict[str, Any], layout: Layout) -> Form:
    if isinstance(record, Piece):
        return Form.DOCUMENTS
    if isinstance(record, Sample):
        return Form.SHARD
    has_prompt = bool(layout.prompt_field) and layout.prompt_field in record
    has_media = any(record.get(key) for key in PLACEHOLDERS) and (
        has_prompt or PLACEHOLDER.search(str(record.get(layout.text_field)))
    )
    if layout.rows or has_media:
        return Form.EXAMPLES
    return Form.ANSWERS if has_prompt else Form.DOCUMENTS


def parsed(record: Record) -> Piece | Sample | dict[str, Any]:
    return row_of(record) if isinstance(record, bytes) else record


@dataclass(frozen=True)
class Worker:
    encoder: Encoder
    layout: Layout
    id_type: str
    form: Form  # that of the first record
    folder: Path  # of the output

    def encode(self, job: Job) -> Encoded:
        result = Encoded()
        for number, record in job.records:
            try:
                self._add(parsed(record), job.path, number, result)
            except InputError as error:
                raise InputError(f"{job.name_of(number, record)}: {error}") from error
        return result

    def _check_form(self, record: Piece | Sample | dict[str, Any]) -> Form:
        """Returns the form in which to write the record."""
        form = form_of(record, self.layout)
        if self.form == Form.EXAMPLES and isinstance(record, dict):
            return self.form
        if form == self.form or (form, self.form) == (Form.EXAMPLES, Form.ANSWERS):
            return form
        if Form.SHARD in (form, self.form):
            raise InputError("either every input is a WebDataset shard or none is")
        if form == Form.EXAMPLES:
            raise InputError("it has media, but the first row is a plain document. Give --rows")
        raise InputError(f"either every row has {self.layout.prompt_field!r} or none does")

    def _add(
        self, record: Piece | Sample | dict[str, Any], path: Path, number: int, result: Encoded
    ) -> None:
        form = self._check_form(record)
        if isinstance(record, Piece):
            self._add_piece(record, result)
        elif isinstance(record, Sample):
            row = row_of_sample(record, self.layout.text_field, self.layout.prompt_field)
            folder = f"{path.name}/{number}"
            result.data += packed(record, self._row_of_ids(row, True, result), folder)
        elif form == Form.DOCUMENTS:
            for piece in pieces_of([string_in(record, self.layout.text_field)]):
                self._add_piece(piece, result)
        else:
            row = self._row_of_ids(record, form == Form.EXAMPLES, result)
            for key in PLACEHOLDERS.keys() & row.keys():
                row[key] = [moved(name, path.parent, self.folder) for name in row[key]]
            result.data += json.dumps(row, separators=(",", ":"), default=str).encode() + b"\n"

    def _add_piece(self, piece: Piece, result: Encoded) -> None:
        encoder = self.encoder
        ids = encoder.ids(piece.text, piece.before) if piece.before else encoder.prompt(piece.text)
        if piece.last:
            ids += encoder.ending
            result.ends.append(len(result.lengths) + 1)
        result.lengths.append(len(ids))
        result.data += np.array(ids, self.id_type).tobytes()

    def _tokens(self, text: str, before: str | None, placeholders: bool) -> list[int | str]:
        if placeholders:
            return self.encoder.with_placeholders(text, before)
        return [*(self.encoder.prompt(text) if before is None else self.encoder.ids(text, before))]

    def _row_of_ids(self, row: dict[str, Any], is_example: bool, result: Encoded) -> dict[str, Any]:
        layout, ending = self.layout, self.encoder.ending
        ids: dict[str, list[int | str]] = {}
        before = None
        if not is_example or (layout.prompt_field and row.get(layout.prompt_field) is not None):
            question = string_in(row, layout.prompt_field)
            # The prompt gets the ids that it gets in generation.
            ids["prompt"] = self._tokens(question, None, is_example) or [*ending]
            before = (PLACEHOLDER.split(question)[-1] if is_example else question)[
                -CONTEXT_CHARACTERS:
            ]
        targets = {key: row[key] for key in HEAD_TARGETS if row.get(key) is not None}
        if not (ids and targets) or row.get(layout.text_field) is not None:
            text = string_in(row, layout.text_field)
            ids["text"] = [*self._tokens(text, before, is_example), *ending]
        tokens = [token for part in ids.values() for token in part]
        check_counts(row, tokens)
        result.lengths.append(len(tokens))
        result.ends.append(len(result.lengths))
        media = {key: files_in(row, key) for key in PLACEHOLDERS if row.get(key)}
        return {**ids, **media, **targets}
