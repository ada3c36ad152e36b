#!/usr/bin/env python3
"""Checks that each file of the unity build in build/ also compiles alone, with Clang's parser.

Given files, it checks only those and the ones that include them directly.

A missing include goes unseen in a unity build, and a full build without one takes many times as
long. Here, similar files share a precompiled header of only what each of them includes anyway.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tidy import BUILD, search_flags, sources_of

ROOT = BUILD.parent
# Files are similar if they include the same ones of these, which take longest to parse.
SLOW_HEADERS = {
    "gmock/gmock.h",
    "gtest/gtest.h",
    "launcher/config/config.pb.h",
    "model/config/architecture.pb.h",
    "nlohmann/json.hpp",
    "runtime/autograd/tape.h",
    "runtime/base/error.h",
    "runtime/core/tensor.h",
}


@cache
def direct_includes(path: Path) -> list[str]:
    unconditional = re.sub(r"^#if.*?^#endif", "", path.read_text(), flags=re.M | re.S)
    return re.findall(r'^#include ["<](.*)[">]', unconditional, re.M)


@cache
def all_includes(path: Path) -> set[str]:
    names = set(direct_includes(path))
    return names.union(*(all_includes(ROOT / name) for name in names if (ROOT / name).is_file()))


def clang(*words: str | Path) -> bool:
    options = [
        "-std=c++20",
        "-Wno-everything",
        "-Werror=undefined-inline",
        "-fno-caret-diagnostics",
    ]
    return subprocess.run(["clang++-22", *options, *words]).returncode == 0


def shared_includes(sources: set[Path]) -> list[set[str]]:
    """What all files of a kind include, for each kind that has enough to repay precompiling."""
    kinds = defaultdict(list)
    for names in map(all_includes, sources):
        kinds[frozenset(names & SLOW_HEADERS)].append(names)
    return [set.intersection(*members) for members in kinds.values() if len(members) >= 6]


def precompile(names: set[str], header: Path, flags: list[str]) -> bool:
    header.write_text("".join(f"#include <{name}>\n" for name in sorted(names)))
    options = ["-xc++-header", "-fpch-instantiate-templates"]
    return clang(*flags, *options, header, "-o", f"{header}.pch")


def check(source: Path, headers: dict[Path, set[str]], flags: list[str]) -> bool:
    fitting = [Path(f"{path}.pch") for path in headers if headers[path] <= all_includes(source)]
    if fitting:
        largest = max(fitting, key=lambda path: path.stat().st_size)
        flags = [*flags, "-include-pch", str(largest)]
    return clang(*flags, "-fsyntax-only", source)


def main() -> int:
    sources: set[Path] = set()
    flags: list[str] = []  # of all units, since a precompiled header needs the same ones
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        if unit.parent.name == "Unity":
            sources |= sources_of(unit)
            flags += [flag for flag in search_flags(entry["command"]) if flag not in flags]
    if wanted := set(sys.argv[1:]):
        sources = {
            path
            for path in sources
            if wanted & {os.path.relpath(path, ROOT), *direct_includes(path)}
        }
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        headers = {Path(folder, f"{i}.h"): each for i, each in enumerate(shared_includes(sources))}
        if not all(pool.map(lambda path: precompile(headers[path], path, flags), headers)):
            return 1
        failed = list(pool.map(lambda source: check(source, headers, flags), sources)).count(False)
    print(f"{len(sources) - failed} of {len(sources)} files compile alone.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
