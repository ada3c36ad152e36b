#!/usr/bin/env python3
"""Holds the source to its design: includes point one way, and each class has a name of its own."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

LAYERS = ("runtime", "parallel", "model", "launcher")  # each may use those before it
INCLUDE = re.compile(rf'^\s*(?:#\s*include|import(?: public)?) "((?:{"|".join(LAYERS)})/.*)"', re.M)
# clang-format starts a line with each of these, and indents a class that is inside another.
SCOPE_OR_CLASS = re.compile(
    r"^(?:namespace (?P<opens>[\w:]*) ?\{$|(?P<closes>\}  // namespace)"
    r"|(?:class|struct|union|enum(?: class)?) (?:\[\[\w+\]\] )?(?P<name>\w+)\s(?:final\s)?\s*[:{])",
    re.M,
)

Sources = dict[Path, str]


def include_faults(sources: Sources) -> Iterator[str]:
    uses: defaultdict[Path, dict[Path, str]] = defaultdict(dict)  # with an example of each
    for path, text in sources.items():
        for header in map(Path, INCLUDE.findall(text)):
            if LAYERS.index(header.parts[0]) > LAYERS.index(path.parts[0]):
                yield f"{path} includes {header}, from a layer above it"
            elif header.parent != path.parent:
                uses[path.parent].setdefault(header.parent, f"{path} includes {header}")
    while True:
        try:
            TopologicalSorter(uses).prepare()
            return
        except CycleError as error:
            steps = [uses[user].pop(used) for used, user in pairwise(error.args[1])]
            yield "\n  ".join(["These folders form a cycle:", *reversed(steps)])


def class_faults(sources: Sources) -> Iterator[str]:
    """The linker keeps one class's inline functions for both of that name, and says nothing."""
    homes: dict[str, Path] = {}
    for path, text in sources.items():
        scopes: list[str] = []
        for match in SCOPE_OR_CLASS.finditer(text):
            if match["opens"] is not None:
                scopes.append(match["opens"])
            elif match["closes"]:
                scopes.pop()
            elif "" not in scopes:
                name = "::".join([*scopes, match["name"]])
                if homes.setdefault(name, path) != path:
                    yield f"{homes[name]} and {path} both define {name}"


def read(root: Path, *folders: str, suffixes: str) -> Sources:
    paths = sorted(path for folder in folders for path in (root / folder).rglob("*"))
    chosen = (path for path in paths if path.suffix in suffixes.split())
    return {path.relative_to(root): path.read_text() for path in chosen}


def main() -> int:
    root = Path(__file__).resolve().parent.parent
    faults = [
        *include_faults(read(root, *LAYERS, suffixes=".h .cc .cu .proto")),
        *class_faults(read(root, *LAYERS, "tests", suffixes=".h .cc .cu")),
    ]
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
