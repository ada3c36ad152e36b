"""How much communication two ranks hide on a loopback limited to 1 Gbit/s. It needs root."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from compare import HERE, WARM_STEPS, Measurement, make_workload, time_moiety, time_script

MPIRUN = ["mpirun", "-np", "2", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
MPIRUN += ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]


def limit_link(gigabits: float | None) -> None:
    queue = f"tbf rate {gigabits}gbit burst 256kb latency 100ms" if gigabits else "pfifo"
    subprocess.run(f"tc qdisc replace dev lo root {queue}".split(), check=True)


def bytes_sent() -> int:
    return int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark slow-link", description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value overrides for moiety")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabits", type=float, default=1, help="both directions together")
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:  # a private network, so that the machine's own loopback is untouched
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--inside"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    with tempfile.TemporaryDirectory() as folder:
        work = make_workload("cpu-fine", 8, 512, WARM_STEPS + 4, Path(folder))

        def ours(*settings: str) -> Callable[[], Measurement]:
            return lambda: time_moiety(work, [*options.settings, *settings], MPIRUN)

        peer = [*MPIRUN, sys.executable, str(HERE / "parallel_peer.py")]
        cases = {
            "unlimited link": (False, options.rounds, ours()),
            "overlapped": (True, options.rounds, ours()),
            "serial": (True, options.rounds, ours("parallel.overlap=false")),
            "peer": (True, options.peer_rounds, lambda: time_script(work, peer)),
        }
        seconds: dict[str, list[float]] = {}
        link_s: dict[str, float] = {}
        for round_ in range(options.rounds):
            for name, (limited, rounds, measure) in cases.items():
                if round_ < rounds:
                    limit_link(options.gigabits if limited else None)
                    before = bytes_sent()
                    step_s = work.batch * work.length / measure().tokens_per_s
                    seconds.setdefault(name, []).append(step_s)
                    link_s[name] = (bytes_sent() - before) / work.steps / (options.gigabits * 125e6)

    step = {name: statistics.median(values) for name, values in seconds.items()}
    for name, values in seconds.items():
        print(f"{name:15} {step[name]:.3f} s a step ({min(values):.3f} to {max(values):.3f})")
    print(f"{'the link alone':15} {link_s['overlapped']:.3f} s a step, for the bytes sent")
    hidden = (step["serial"] - step["overlapped"]) / (step["serial"] - step["unlimited link"])
    print(f"hidden: {hidden:.0%}")
    if "peer" in step:
        print(f"{step['peer'] / step['overlapped']:.2f} times the peer's tokens/s")


if __name__ == "__main__":
    main()
