"""The images and clips of a row, and the placeholders that say where they belong."""

import os
import re
from pathlib import Path
from typing import Any

from .errors import InputError

PLACEHOLDERS = {"images": "<image>", "audio": "<audio>"}
PLACEHOLDER = re.compile("(" + "|".join(PLACEHOLDERS.values()) + ")")
HEAD_TARGETS = ("label", "action")


def files_in(row: dict[str, Any], key: str) -> list[str]:
    value = row.get(key)
    names = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"its {key!r} is not a list of files' names")
    return names


def check_counts(row: dict[str, Any], tokens: list[int | str]) -> None:
    for key, placeholder in PLACEHOLDERS.items():
        placed, named = tokens.count(placeholder), len(files_in(row, key))
        if placed != named:
            raise InputError(
                f"the number of {placeholder} placeholders is {placed}, but {key!r} names {named}"
            )


def moved(name: str, source: Path, target: Path) -> str:
    """The path that leads from the folder `target` to where `name` leads from `source`."""
    if Path(name).is_absolute():
        return name
    return str(Path(os.path.relpath(source.resolve(), target.resolve()), name))
