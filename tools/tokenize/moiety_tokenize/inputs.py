"""Reads the input files, as small jobs for the workers."""

import glob
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from .errors import InputError
from .media import HEAD_TARGETS, PLACEHOLDERS
from .pieces import PIECE_CHARACTERS, Piece, pieces_of
from .shards import Sample, samples_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

JOB_BYTES = 1 << 18
PARQUET_ROWS = 128
JSON_NAME = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)
TAR_NAME = re.compile(r"\.(tar(\.\w+)?|tgz)$", re.IGNORECASE)
ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")

# A line of JSONL, which its worker parses; a row of Parquet; some plain text; or a sample.
Record = bytes | dict[str, Any] | Piece | Sample


@dataclass(frozen=True)
class Layout:
    text_field: str
    prompt_field: str
    lines: bool
    rows: bool


@dataclass(frozen=True)
class Job:
    path: Path
    unit: str  # what the file is made of, such as "line"
    records: list[tuple[int, Record]]  # each with its number there

    def name_of(self, number: int, record: Record) -> str:
        return f"{self.path}, {self.unit} {record.key if isinstance(record, Sample) else number}"


def expand(patterns: list[str]) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        literal = Path(pattern).exists()
        found = [pattern] if literal else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not found:
            raise InputError(f"no file matches {pattern}")
        paths += map(Path, found)
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Name a folder's files as 'FOLDER/*'")
    return paths


def row_of(record: bytes | dict[str, Any]) -> dict[str, Any]:
    try:
        row = json.loads(record.decode("utf-8-sig")) if isinstance(record, bytes) else record
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise InputError("it is not a whole JSON object on one line, in UTF-8")
    return row


def size_of(record: Record) -> int:
    if isinstance(record, Sample):
        return sum(map(len, record.members.values())) + 1
    if isinstance(record, dict):
        return sum(len(value) for value in record.values() if isinstance(value, str)) + 1
    return len(record.text if isinstance(record, Piece) else record)


def jobs_of(path: Path, unit: str, records: Iterable[tuple[int, Record]]) -> Iterator[Job]:
    job, size = Job(path, unit, []), 0
    for numbered in records:
        job.records.append(numbered)
        size += size_of(numbered[1])
        if size >= JOB_BYTES:
            yield job
            job, size = Job(path, unit, []), 0
    if job.records:
        yield job


def parquet_rows(file: IO[bytes], layout: Layout) -> Iterator[tuple[int, Record]]:
    import pyarrow
    import pyarrow.parquet  # slow to load, and seldom needed

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        keeps_rows = layout.rows or layout.prompt_field in names
        if layout.text_field not in names and not keeps_rows:
            raise InputError(f"it has no {layout.text_field!r}. Give --text-field, one of {names}")
        wanted = [layout.text_field, layout.prompt_field]
        wanted += [*PLACEHOLDERS, *HEAD_TARGETS] if keeps_rows else []
        columns = [name for name in names if name in wanted]
        batches = table.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise InputError(str(error)) from error


def json_lines(stream: IO[bytes]) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(stream, 1):
        if line.removeprefix(b"\xef\xbb\xbf").strip():
            yield number, line


def checked_text(text: str) -> str:
    if "\0" in text:
        raise InputError("it has a zero byte, so it is not UTF-8 text")
    return text


def text_pieces(stream: IO[bytes], lines: bool) -> Iterator[tuple[int, Record]]:
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        documents: Iterable[Iterable[str]] = (
            ([line.removesuffix("\n")] for line in text if line.strip())
            if lines
            else [iter(partial(text.read, PIECE_CHARACTERS), "")]
        )
        for number, parts in enumerate(documents, 1):
            for piece in pieces_of(map(checked_text, parts)):
                yield number, piece


def unpacked(file: io.BufferedReader) -> Any:
    start = file.peek(4)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    return zstd.open(file) if ZSTD_MAGIC.match(start) else file


def jobs_in(path: Path, file: io.BufferedReader, layout: Layout) -> Iterator[Job]:
    if file.peek(4).startswith(b"PAR1") or path.suffix.lower() == ".parquet":
        return jobs_of(path, "row", parquet_rows(file, layout))
    if JSON_NAME.search(path.name):
        return jobs_of(path, "line", json_lines(unpacked(file)))
    if TAR_NAME.search(path.name):
        return jobs_of(path, "sample", enumerate(samples_of(unpacked(file)), 1))
    return jobs_of(path, "document", text_pieces(unpacked(file), layout.lines))


def read_jobs(paths: list[Path], layout: Layout, advance: Callable[[int], object]) -> Iterator[Job]:
    """`advance` hears how many more of the files' bytes have been read."""
    for path in paths:
        try:
            with path.open("rb") as file:
                size, done, empty = path.stat().st_size, 0, True
                for job in jobs_in(path, file, layout):
                    reached = max(done, size if file.closed else file.tell())
                    advance(reached - done)
                    done, empty = reached, False
                    yield job
                advance(size - done)
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text") from error
        except (InputError, OSError, EOFError, zlib.error, zstd.ZstdError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        if empty:
            raise InputError(f"{path} is empty")
