"""The images and clips of a row, and the placeholders that say where they belong."""

import os
import re
from pathlib import Path
from typing import Any

from .errors import MalformedRowError

PLACEHOLDERS = {"images": "<image>", "audio": "<audio>"}
PLACEHOLDER = re.compile("(" + "|".join(PLACEHOLDERS.values()) + ")")
OTHER_SPELLINGS = {"image": "images", "audios": "audio"}
HEAD_TARGETS = ("label", "action")


def with_usual_keys(row: dict[str, Any]) -> dict[str, Any]:
    for other, usual in OTHER_SPELLINGS.items():
        if other in row and row.get(usual):
            row[f"{other}, beside {usual}"] = row.pop(other)  # to be named as unused
        elif other in row:
            row[usual] = row.pop(other)
    return row


def name_in(entry: Any, key: str) -> str:
    """The datasets library stores a file as its path, its bytes, or both."""
    if isinstance(entry, dict) and entry.get("bytes"):
        raise MalformedRowError(f"its {key!r} holds a file's bytes. Save the files, and name them")
    name = entry.get("path") if isinstance(entry, dict) else entry
    if not isinstance(name, str):
        raise MalformedRowError(f"its {key!r} is not a list of files' names")
    return checked_string(name, key)


def checked_string(text: str, key: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise MalformedRowError(
            f"its {key!r} is not UTF-8, or has half of a surrogate pair"
        ) from error
    return text


def files_in(row: dict[str, Any], key: str) -> list[str]:
    value = row.get(key)
    names = [] if value is None else value if isinstance(value, list) else [value]
    return [name_in(name, key) for name in names]


def check_counts(row: dict[str, Any], tokens: list[int | str]) -> None:
    for key, placeholder in PLACEHOLDERS.items():
        placed, named = tokens.count(placeholder), len(files_in(row, key))
        if placed != named:
            raise MalformedRowError(
                f"the number of {placeholder} placeholders is {placed}, but {key!r} names {named}"
            )


def split_at_first(text: str, placeholders: list[str]) -> list[str]:
    """As PLACEHOLDER.split, but only once for each of these. Any more stay text."""
    left, parts, start = list(placeholders), [], 0
    for found in PLACEHOLDER.finditer(text):
        if found[0] in left:
            left.remove(found[0])
            parts += [text[start : found.start()], found[0]]
            start = found.end()
    return [*parts, text[start:]]


def moved(name: str, source: Path, target: Path) -> str:
    """The path that leads from the folder `target` to where `name` leads from `source`."""
    if Path(name).is_absolute():
        return name
    return str(Path(os.path.relpath(source.resolve(), target.resolve()), name))
