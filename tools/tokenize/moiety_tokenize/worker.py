"""Turns one job into ids."""

import json
import struct
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any

from .chats import Chats
from .encoder import Encoder
from .errors import InputError, MalformedRowError
from .inputs import ID_KEYS, Job, Layout, Record
from .json_rows import row_of
from .media import (
    HEAD_TARGETS,
    PLACEHOLDER,
    PLACEHOLDERS,
    check_counts,
    checked_string,
    files_in,
    moved,
    with_usual_keys,
)
from .messages import CONVERSATION_KEYS, PAIR_KEYS, holds_messages
from .pieces import CONTEXT_CHARACTERS, Piece, pieces_of
from .shards import Sample, packed, row_of_sample

NAMED_ROWS = 5
STRUCT_CODES = {"uint16": "H", "int32": "i", "int64": "q"}


class NeedsRowsError(Exception):
    """A row has what the form of the output cannot hold, so the work must start again."""


@dataclass
class Encoded:
    file: int  # its index among the inputs
    data: bytearray = field(default_factory=bytearray)  # of the .bin, .jsonl or .tar file
    lengths: list[int] = field(default_factory=list)  # of each sequence or row
    ends: list[int] = field(default_factory=list)  # how many of those each document's end follows
    rows: int = 0  # that were read
    skipped: list[int] = field(default_factory=list)  # which of them, as malformed
    faults: list[str] = field(default_factory=list)  # of the first of those
    unused_keys: set[str] = field(default_factory=set)


def string_in(row: dict[str, Any], key: str) -> str:
    if key not in row:
        raise MalformedRowError(
            f"it has no {key!r}. Give --text-field, one of {list(row)}, or a source's text_field"
        )
    if not isinstance(row[key], str):
        raise MalformedRowError(f"its {key!r} is not a string")
    return checked_string(row[key], key)


class Form(Enum):
    DOCUMENTS = "documents"
    ANSWERS = "prompts and answers"
    EXAMPLES = "rows that need not be alike"
    SHARD = "WebDataset samples"
    CONVERSATIONS = "conversations"
    LABELLED = "rows of input_ids"
    PAIRS = "preference pairs"


TUNING_FORMS = (Form.CONVERSATIONS, Form.LABELLED, Form.PAIRS)


def form_of(record: Piece | Sample | dict[str, Any], layout: Layout) -> Form:
    if isinstance(record, Piece):
        return Form.DOCUMENTS
    if isinstance(record, Sample):
        return Form.SHARD
    if layout.has_pair(record):
        return Form.PAIRS
    if layout.has_ids(record):
        return Form.LABELLED
    if layout.has_conversation(record) or any(
        holds_messages(record.get(key)) for key in (layout.text_field, "completion")
    ):
        return Form.CONVERSATIONS
    has_prompt = bool(layout.prompt_field) and layout.prompt_field in record
    has_media = any(record.get(key) for key in PLACEHOLDERS) and (
        has_prompt or PLACEHOLDER.search(str(record.get(layout.text_field)))
    )
    if has_prompt:
        return Form.EXAMPLES if layout.rows or has_media else Form.ANSWERS
    has_more = has_media or any(key in record for key in HEAD_TARGETS)
    return Form.EXAMPLES if layout.rows or (has_more and layout.rows is None) else Form.DOCUMENTS


def parsed(record: Record) -> Piece | Sample | dict[str, Any]:
    return with_usual_keys(row_of(record)) if isinstance(record, bytes | dict) else record


def as_bytes(numbers: list[int], type_name: str) -> bytes:
    return struct.pack(f"<{len(numbers)}{STRUCT_CODES[type_name]}", *numbers)


def line_of(row: dict[str, Any]) -> bytes:
    return json.dumps(row, separators=(",", ":"), default=str).encode() + b"\n"


@dataclass(frozen=True)
class Worker:
    encoder: Encoder
    chats: Chats
    layout: Layout
    id_type: str
    form: Form  # that of the first record
    folder: Path  # of the output

    def encode(self, job: Job) -> Encoded:
        result = Encoded(job.file, rows=len(job.records))
        for index, (number, record) in enumerate(job.records):
            try:
                self._add(parsed(record), job.path, number, result)
            except MalformedRowError as error:
                result.skipped.append(index)
                if len(result.skipped) <= NAMED_ROWS:
                    result.faults.append(f"{job.name_of(number, record)}: {error}")
            except InputError as error:
                raise InputError(f"{job.name_of(number, record)}: {error}") from error
        return result

    def _check_form(self, record: Piece | Sample | dict[str, Any]) -> Form:
        """Returns the form in which to write the record."""
        form = form_of(record, self.layout)
        if form != self.form and (form in TUNING_FORMS or self.form in TUNING_FORMS):
            raise MalformedRowError(f"it is not like the first row, which is of {self.form.value}")
        if self.form == Form.EXAMPLES and isinstance(record, dict):
            return self.form
        if form == self.form or (form, self.form) == (Form.EXAMPLES, Form.ANSWERS):
            return form
        if Form.SHARD in (form, self.form):
            raise InputError("either every input is a WebDataset shard or none is")
        if isinstance(record, Piece):
            raise InputError(
                "it is plain text, but other inputs have prompts, media or labels. Tokenize them "
                "apart, or give --no-rows to leave labels out"
            )
        if form == Form.EXAMPLES and self.layout.rows is None:
            raise NeedsRowsError
        raise MalformedRowError(f"either every row has {self.layout.prompt_field!r} or none does")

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
            result.unused_keys |= record.keys() - {self.layout.text_field}
        elif form in TUNING_FORMS:
            self._add_row(self._tuning_row(record, result), path, result)
        else:
            self._add_row(self._row_of_ids(record, form == Form.EXAMPLES, result), path, result)

    def _add_row(self, row: dict[str, Any], path: Path, result: Encoded) -> None:
        for key in PLACEHOLDERS.keys() & row.keys():
            row[key] = [moved(name, path.parent, self.folder) for name in row[key]]
        result.data += line_of(row)

    def _tuning_row(self, row: dict[str, Any], result: Encoded) -> dict[str, Any]:
        if self.form == Form.PAIRS and any(row.get(key) for key in PLACEHOLDERS):
            raise MalformedRowError(f"it has media, which {self.form.value} cannot have")
        used = {"prompt", *CONVERSATION_KEYS}
        if self.form == Form.PAIRS:
            used |= PAIR_KEYS
            ids = self.chats.pair(row, result.unused_keys)
            length = sum(map(len, ids.values()))
        elif self.form == Form.LABELLED:
            used = {*ID_KEYS}
            ids = {key: row[key] for key in ID_KEYS if key in row}
            if not isinstance(ids["input_ids"], list):
                raise MalformedRowError("its 'input_ids' is not a list")
            ids |= {key: files_in(row, key) for key in PLACEHOLDERS if row.get(key)}
            length = len(ids["input_ids"])
        else:
            if holds_messages(row.get(self.layout.text_field)):
                used.add(self.layout.text_field)
                row["messages"] = row[self.layout.text_field]
            ids = self.chats.conversation(row, result.unused_keys)
            length = len(ids["input_ids"])
        result.unused_keys |= row.keys() - used - PLACEHOLDERS.keys()
        result.lengths.append(length)
        result.ends.append(len(result.lengths))
        return ids

    def _add_piece(self, piece: Piece, result: Encoded) -> None:
        encoder = self.encoder
        text, before = encoder.trimmed(piece.text) if piece.last else piece.text, piece.before
        ids = encoder.continuation(text, before) if before else encoder.prompt(text)
        if piece.last:
            ids += encoder.missing_end(ids)
            result.ends.append(len(result.lengths) + 1)
        result.lengths.append(len(ids))
        result.data += as_bytes(ids, self.id_type)

    def _row_of_ids(self, row: dict[str, Any], is_example: bool, result: Encoded) -> dict[str, Any]:
        layout, encoder = self.layout, self.encoder
        ids: dict[str, list[int | str]] = {}
        before = None
        if layout.is_usual and "text" not in row and "completion" in row:
            row["text"] = row.pop("completion")
        if layout.prompt_field and layout.prompt_field in row:
            question = string_in(row, layout.prompt_field)
            # The prompt gets the ids that it gets in generation.
            ids["prompt"] = encoder.tokens(question, None, is_example) or [*encoder.ending]
            before = PLACEHOLDER.split(question)[-1] if is_example else question
            before = before[-CONTEXT_CHARACTERS:]
        targets = {key: row[key] for key in HEAD_TARGETS if key in row}
        if not (ids and targets) or layout.text_field in row:
            text = encoder.trimmed(string_in(row, layout.text_field))
            starts_text = "prompt" in ids and not row[layout.prompt_field]
            answer: list[int | str] = encoder.tokens(
                text, None if starts_text else before, is_example
            )
            if starts_text:
                answer = answer[len(encoder.opening) :]
            ids["text"] = [*answer, *encoder.missing_end(answer)]
        tokens = [token for part in ids.values() for token in part]
        check_counts(row, tokens)
        result.lengths.append(len(tokens))
        result.ends.append(len(result.lengths))
        result.unused_keys |= row.keys() - layout.keys()
        media = {key: files_in(row, key) for key in PLACEHOLDERS if row.get(key)}
        return {**ids, **media, **targets}
