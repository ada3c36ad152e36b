"""The node under test, and the running of processes on it."""

import contextlib
import ctypes
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HOME = Path(__file__).resolve().parent.parent.parent

# With these and a host name of its own, each rank on a shared GPU passes for another machine.
SHARED_GPU = [
    "NCCL_SOCKET_IFNAME=lo",
    "NCCL_NET=Socket",
    "NCCL_P2P_DISABLE=1",
    "NCCL_SHM_DISABLE=1",
    "NCCL_IB_DISABLE=1",
    "NCCL_NVLS_ENABLE=0",
]


class Failed(Exception):
    pass


class Skipped(Exception):
    """The node lacks something that the case needs. It is shown, and is not a failure."""


def count_gpus() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


@dataclass(frozen=True)
class Node:
    on_gpu: bool
    gpus: int
    quick: bool
    out: Path
    # What earlier cases measured, by their names.
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)
    standin: Path | None = None  # a build's moiety-standin, in place of the folder's own program

    @property
    def program(self) -> str:
        return str(self.standin or HOME / "bin/moiety")

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def moiety(self, words: Sequence[str], ranks: int = 1) -> list[str]:
        """A command line, for this node's device unless `words` name one."""
        own = [self.program, *words]
        if not any(word.startswith("device=") for word in words):
            own.append(f"device={self.device.upper()}")
        if ranks == 1:
            return own
        sharing = SHARED_GPU if self.gpus < ranks else None
        mpirun = "mpirun" if self.standin else str(HOME / "bin/mpirun")
        command = [mpirun, "--oversubscribe", "--bind-to", "none"]
        for rank in range(ranks):
            settings = ["env", *sharing, f"NCCL_HOSTID=rank{rank}"] if sharing else []
            command += ["-np", "1", *settings, *own, ":"]
        return command[:-1]


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Ends a process and all that it started. mpirun's ranks leave its group, not its session."""
    leader.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        leader.wait(2)
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader.pid:
                os.kill(int(entry.name), signal.SIGKILL)
    # One that is stuck in the GPU's driver cannot be killed, and must not hold up the rest.
    with contextlib.suppress(subprocess.TimeoutExpired):
        leader.wait(2)


@dataclass
class Attempt:
    """One case's run: its scratch folder, its time, and what it has to report."""

    node: Node
    folder: Path
    deadline: float  # on time.monotonic's clock; it may be brought forward at any moment
    log: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    def run(self, command: Sequence[str], environment: dict[str, str] | None = None) -> str:
        """Returns the command's output. Fails if the command does, or runs out of time."""
        self.log += f"$ {shlex.join(command)}\n"
        start = time.monotonic()
        if start >= self.deadline:
            raise Failed("no time was left. Run it alone with --only, or give more --minutes")
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                # Two mpiruns that start at once race to make their common folder.
                env={**os.environ, "OMPI_MCA_orte_tmpdir_base": str(self.folder)}
                | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < self.deadline:
                time.sleep(0.02)
            status = process.returncode
            if status is None:
                end_session(process)
            out.seek(0)
            err.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in (out, err))
        self.log += output + errors
        if status is None:
            raise Failed(f"timed out after {time.monotonic() - start:.0f} s")
        if status != 0:
            ending = f"signal {-status}" if status < 0 else f"exit status {status}"
            raise Failed(f"{ending}: {telling_line(output + errors)}")
        return output


def telling_line(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if line.strip()] or ["no output"]
    for start in ("moiety: ", "[  FAILED  ] ", "========= ERROR SUMMARY", "========= RACECHECK"):
        for line in lines:
            if line.startswith(start):
                return line
    return lines[-1]
