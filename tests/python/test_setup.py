"""tools/setup, in a folder where all that it calls is a stub."""

import os
import shutil
import subprocess
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def test_only_an_installed_tokenizer_tool_is_brought_up_to_date(tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("setup", "common.sh"):
        shutil.copy(TOOLS / name, tools)
    stubs = {"cmake": "", "dpkg-query": "echo installed", "moiety-tokenize": "echo updated >&2"}
    for name, line in stubs.items():
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)
    command = [tools / "setup", "-DMOIETY_CUDA=OFF"]
    env = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    assert subprocess.run(command, env=env, capture_output=True, check=True).stderr == b""
    (tmp_path / "build/python/tokenize").mkdir(parents=True)
    assert subprocess.run(command, env=env, capture_output=True, check=True).stderr == b"updated\n"


def test_a_system_with_old_packages_is_told_so_before_anything_is_installed(tmp_path):
    for name in ("setup", "common.sh"):
        shutil.copy(TOOLS / name, tmp_path)
    stubs = {
        "dpkg-query": "",
        "apt-cache": "echo '  Candidate: 3.22.1-1'",
        "apt-get": "echo called",
    }
    for name, line in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    result = subprocess.run([tmp_path / "setup"], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "cmake 3.22.1-1, where moiety needs 3.25" in result.stderr and "conda" in result.stderr
