"""Finds the node's CUDA libraries. As a program, prints their folders as a search path."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path


def toolkits() -> list[Path]:
    named = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    roots = [Path(root) for root in named if root]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    return roots + sorted(Path("/usr/local").glob("cuda*"))


def installations() -> list[list[Path]]:
    """The library folders of each, since libraries that came together work together."""
    listed = [Path(each) for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]
    wheels = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    return [listed, wheels, *([root / "lib64", root / "lib"] for root in toolkits())]


def search_path(needed: list[str]) -> str:
    """The installation with the most of these libraries, then any that add one."""

    def held_by(folders: list[Path]) -> set[str]:
        return {name for name in needed if any((folder / name).exists() for folder in folders)}

    chosen: list[Path] = []
    for folders in sorted(installations(), key=lambda each: -len(held_by(each))):
        if held_by(folders) - held_by(chosen):
            chosen += [folder for folder in folders if folder.is_dir()]
    return ":".join(map(str, chosen))


def for_this_package() -> str:
    return search_path((Path(__file__).parent.parent / "cuda-libraries").read_text().split())


if __name__ == "__main__":
    print(for_this_package())
