"""Writes the output files, which appear under their names only when they are whole."""

import os
import shutil
import struct
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO

from .encoder import Encoder
from .errors import InputError
from .record import printable, record_name, write_record
from .shards import END_OF_SHARD
from .worker import Encoded, Form, as_bytes

SUFFIXES = {Form.DOCUMENTS: [".bin", ".idx"], Form.SHARD: [".tar"]}
MEGATRON_TYPE_CODES = {"uint16": 8, "int32": 4}


def id_type(wanted: str | None, vocabulary: int) -> str:
    fits = vocabulary <= 1 << 16
    if wanted == "uint16" and not fits:
        raise InputError(f"uint16 cannot hold the tokenizer's ids, which reach {vocabulary - 1}")
    return wanted or ("uint16" if fits else "int32")


@dataclass
class Totals:
    sequences: int = 0
    documents: int = 0
    tokens: int = 0
    longest: int = 0
    rows: int = 0
    rows_by_file: Counter[int] = field(default_factory=Counter)
    skipped: list[int] = field(default_factory=list)

    def add(self, encoded: Encoded) -> None:
        self.skipped += [self.rows + index for index in encoded.skipped]
        self.rows += encoded.rows
        self.rows_by_file[encoded.file] += encoded.rows
        self.sequences += len(encoded.lengths)
        self.documents += len(encoded.ends)
        self.tokens += sum(encoded.lengths)
        self.longest = max([self.longest, *encoded.lengths])


class MegatronIndex:
    """Its three arrays grow in files of their own, so that memory does not."""

    def __init__(self, files: ExitStack, folder: Path, type_name: str) -> None:
        self._type_name = type_name
        self._arrays = [files.enter_context((folder / name).open("w+b")) for name in "abc"]
        self._arrays[2].write(struct.pack("<q", 0))

    def add(self, encoded: Encoded, before: Totals) -> None:
        size = len(as_bytes([0], self._type_name))
        starts = list(accumulate(encoded.lengths, initial=before.tokens))[:-1]
        lengths, offsets, ends = self._arrays
        lengths.write(as_bytes(encoded.lengths, "int32"))
        offsets.write(as_bytes([start * size for start in starts], "int64"))
        ends.write(as_bytes([before.sequences + end for end in encoded.ends], "int64"))

    def write(self, file: IO[bytes], totals: Totals) -> None:
        code = MEGATRON_TYPE_CODES[self._type_name]
        file.write(
            struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, totals.sequences, totals.documents + 1)
        )
        for array in self._arrays:
            array.seek(0)
            shutil.copyfileobj(array, file)


@dataclass(frozen=True)
class Output:
    prefix: Path
    id_type: str
    force: bool
    inputs: list[Path]

    def paths(self, form: Form) -> list[Path]:
        suffixes = SUFFIXES.get(form, [".jsonl"])
        if self.prefix.is_dir():
            raise InputError(f"{self.prefix} is a folder. Give --output {self.prefix / 'NAME'}")
        stem = self.prefix.with_suffix("") if self.prefix.suffix in suffixes else self.prefix
        return [Path(f"{stem}{suffix}") for suffix in suffixes]

    def _check_free(self, path: Path) -> None:
        if path.exists() and any(map(path.samefile, self.inputs)):
            raise InputError(f"{path} is an input. Give another --output")
        if path.exists() and not self.force:
            raise InputError(f"{path} exists. Give another --output, or --force")

    def _origins(self, totals: Totals, form: Form) -> dict[str, object]:
        """By these, the program names and numbers rows as the input does."""
        origins: dict[str, object] = {"malformed_rows": len(totals.skipped)}
        if form in SUFFIXES:
            return origins
        inputs = [(printable(self.inputs[at]), rows) for at, rows in totals.rows_by_file.items()]
        return origins | {"skipped_rows": totals.skipped, "inputs": inputs}

    def write(
        self, results: Iterable[Encoded], form: Form, encoder: Encoder, end_token: int | None
    ) -> Totals:
        paths = self.paths(form)
        for path in paths:
            self._check_free(path)
        self.prefix.parent.mkdir(parents=True, exist_ok=True)
        totals = Totals()
        with ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix=".tokenizing-", dir=self.prefix.parent)
            folder = Path(stack.enter_context(scratch))
            files = [stack.enter_context((folder / path.name).open("wb")) for path in paths]
            index = MegatronIndex(stack, folder, self.id_type) if form == Form.DOCUMENTS else None
            for encoded in results:
                files[0].write(encoded.data)
                if index:
                    index.add(encoded, totals)
                totals.add(encoded)
            if totals.tokens == 0:
                raise InputError("the input has no text")
            if index:
                index.write(files[1], totals)
            if form == Form.SHARD:
                files[0].write(END_OF_SHARD)
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            write_record(encoder, end_token, self._origins(totals, form), folder / paths[0].name)
            # An old index must never stand beside new ids.
            paths[-1].unlink(missing_ok=True)
            for path in [record_name(paths[0]), *paths]:
                (folder / path.name).replace(path)
        return totals
