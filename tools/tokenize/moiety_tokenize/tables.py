"""Rows of Parquet and Arrow files, and the folders that the datasets library saves."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from .errors import InputError
from .folder import json_object

PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
BATCH_ROWS = 128


def is_table(path: Path, start: bytes) -> bool:
    magic = (PARQUET_MAGIC, ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)
    return start.startswith(magic) or path.suffix.lower() in (".parquet", ".arrow")


def files_of_saved_dataset(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = json_object(folder / "dataset_dict.json").get("splits")
        raise InputError(f"{folder} has the splits {splits}. Name the folder of one")
    if not (folder / "state.json").is_file():
        raise InputError(f"{folder} is a folder. Name its files as 'FOLDER/*'")
    try:
        listed = json_object(folder / "state.json")["_data_files"]
        return [folder / entry["filename"] for entry in listed]
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / 'state.json'} does not list a data set's files") from error


def without_null_fields(value: Any) -> Any:
    """A table gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_null_fields(each) for key, each in value.items() if each is not None}
    # Lists of ids are long, and hold no objects.
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [without_null_fields(each) for each in value]
    return value


def table_rows(
    path: Path, file: IO[bytes], start: bytes, choose: Callable[[list[str]], list[str]]
) -> Iterator[dict[str, Any]]:
    """`choose` says which of the columns to read."""
    import pyarrow  # slow to load, and seldom needed
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        if start.startswith(PARQUET_MAGIC) or path.suffix.lower() == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            columns = choose(table.schema_arrow.names)
            batches = table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False)
        else:
            # Threads would make forking unsafe.
            options = pyarrow.ipc.IpcReadOptions(use_threads=False)
            if start.startswith(ARROW_FILE_MAGIC):
                table = pyarrow.ipc.open_file(file, options=options)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = table = pyarrow.ipc.open_stream(file, options=options)
            columns = choose(table.schema.names)
        for batch in batches:
            batch.validate(full=True)
            for first in range(0, batch.num_rows, BATCH_ROWS):
                rows = batch.select(columns).slice(first, BATCH_ROWS).to_pylist()
                yield from map(without_null_fields, rows)
    except pyarrow.ArrowException as error:
        raise InputError(f"it is a damaged table: {error}") from error
