#!/usr/bin/env python3
"""Checks that each file of the unity build in build/ also compiles alone, with Clang's parser.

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


def with_headers(sources: set[Path]) -> set[Path]:
    """Adds the headers that no source includes before all else."""
    headers = {ROOT / name for source in sources for name in all_includes(source)}
    firsts = {ROOT / name for source in sources for name in direct_includes(source)[:1]}
    return sources | {header for header in headers - firsts if header.is_file()}


def clang(*words: str | Path) -> bool:
    options = [
        "-std=c++20",
        "-Wno-everything",
        "-Werror=undefined-inline",
        "-fno-caret-diagnostics",
    ]
    return subprocess.run(["clang++-22", *options, *words]).returncode == 0


def check_group(files: list[Path], flags: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        if len(files) > 2:
            header, precompiled = Path(folder, "common.h"), f"{folder}/common.pch"
            common = sorted(set.intersection(*map(all_includes, files)))
            header.write_text("".join(f"#include <{name}>\n" for name in common))
            options = ["-xc++-header", "-fpch-instantiate-templates"]
            if not clang(*flags, *options, header, "-o", precompiled):
                return False
            flags = [*flags, "-include-pch", precompiled]
        passed = [clang(*flags, "-fsyntax-only", "-xc++", file) for file in files]
    return all(passed)


def main() -> int:
    sources: set[Path] = set()
    flags: dict[str, None] = {}  # of all units, since a precompiled header needs the same ones
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        if unit.parent.name == "Unity":
            sources |= sources_of(unit)
            flags |= dict.fromkeys(search_flags(entry["command"]))
    groups = defaultdict(list)
    for file in sorted(with_headers(sources)):
        groups[frozenset(all_includes(file) & SLOW_HEADERS)].append(file)
    largest_first = sorted(groups.values(), key=len, reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda files: check_group(files, list(flags)), largest_first))
    if all(passed):
        print(f"{sum(map(len, largest_first))} files compile alone.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
