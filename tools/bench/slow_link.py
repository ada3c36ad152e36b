"""How much communication ranks hide on a link that is limited to 1 Gbit/s. It needs root."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from compare import HERE, WARM_STEPS, Measurement, make_workload, time_moiety, time_script

ONE_HOST = ["mpirun", "-np", "2", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
ONE_HOST += ["--mca", "btl_tcp_if_include", "lo", "--mca", "oob_tcp_if_include", "lo"]
FAR_HOST = "10.77.0.2"
# Open MPI calls this in place of ssh.
AGENT = """#!/bin/sh
shift
exec ip netns exec far unshare --uts sh -c "hostname far; $*"
"""


def command(text: str) -> None:
    subprocess.run(text.split(), check=True)


class Loopback:
    """Two ranks, whose messages in both directions share one queue."""

    launcher = ONE_HOST

    def limit(self, gigabits: float | None) -> None:
        command(f"tc qdisc replace dev lo root {queue_for(gigabits)}")

    def bytes_sent(self) -> int:
        return counters_of("lo")[0]


class TwoHosts:
    """Two ranks here and two in another namespace. Only what crosses between them is limited."""

    def __init__(self, folder: Path) -> None:
        command("mount -t tmpfs tmpfs /run")
        command("ip netns add far")
        command("ip link add near type veth peer name far netns far")
        for name, address, inside in (("near", "10.77.0.1", ""), ("far", FAR_HOST, "-n far")):
            command(f"ip {inside} address add {address}/24 dev {name}")
            command(f"ip {inside} link set {name} up")
        command("ip -n far link set lo up")
        (folder / "agent").write_text(AGENT)
        (folder / "agent").chmod(0o755)
        self.launcher = ["mpirun", "--host", f"localhost:2,{FAR_HOST}:2", "--bind-to", "none"]
        self.launcher += ["--mca", "plm_rsh_agent", str(folder / "agent"), "--mca", "pml", "ob1"]

    def limit(self, gigabits: float | None) -> None:
        for name, inside in (("near", ""), ("far", "-n far")):
            command(
                f"tc {inside} qdisc replace dev {name} root {queue_for(gigabits and gigabits / 2)}"
            )

    def bytes_sent(self) -> int:
        counters = counters_of("near")
        return counters[0] + counters[8]


def queue_for(gigabits: float | None) -> str:
    return f"tbf rate {gigabits}gbit burst 256kb latency 100ms" if gigabits else "pfifo"


def counters_of(interface: str) -> list[int]:
    line = Path("/proc/net/dev").read_text().partition(f"{interface}:")[2].splitlines()[0]
    return [int(word) for word in line.split()]


def hidden_share(times: dict[str, float]) -> float:
    return (times["serial"] - times["overlapped"]) / (times["serial"] - times["unlimited link"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark slow-link", description=__doc__)
    parser.add_argument("settings", nargs="*", help="key=value overrides for moiety")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabits", type=float, default=1, help="both directions together")
    parser.add_argument("--peer-rounds", type=int, default=1)
    parser.add_argument("--hosts", action="store_true", help="four ranks on two hosts, and no peer")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:  # a private network, so that the machine's own loopback is untouched
        os.execvp("unshare", ["unshare", "--net", "--mount", sys.executable, *sys.argv, "--inside"])
    command("ip link set lo up")

    with tempfile.TemporaryDirectory() as folder:
        work = make_workload("cpu-fine", 8, 512, WARM_STEPS + 4, Path(folder))
        link = TwoHosts(Path(folder)) if options.hosts else Loopback()

        def ours(*settings: str) -> Callable[[], Measurement]:
            return lambda: time_moiety(
                work, ["parallel.threads=1", *options.settings, *settings], link.launcher
            )

        peer = [*link.launcher, sys.executable, str(HERE / "parallel_peer.py")]
        cases = {
            "unlimited link": (False, options.rounds, ours()),
            "overlapped": (True, options.rounds, ours()),
            "serial": (True, options.rounds, ours("parallel.overlap=false")),
            "peer": (
                True,
                0 if options.hosts else options.peer_rounds,
                lambda: time_script(work, peer),
            ),
        }
        seconds: dict[str, list[float]] = {}
        waits: dict[str, list[float]] = {}
        sent: dict[str, float] = {}
        for round_ in range(options.rounds):
            for name, (limited, rounds, measure) in cases.items():
                if round_ < rounds:
                    link.limit(options.gigabits if limited else None)
                    before = link.bytes_sent()
                    found = measure()
                    seconds.setdefault(name, []).append(
                        work.batch * work.length / found.tokens_per_s
                    )
                    waits.setdefault(name, []).append(found.waiting_s)
                    sent[name] = (link.bytes_sent() - before) / work.steps

    step = {name: statistics.median(values) for name, values in seconds.items()}
    waiting = {name: statistics.median(values) for name, values in waits.items()}
    for name, values in seconds.items():
        waited = "" if name == "peer" else f", of which {waiting[name]:.3f} waiting"
        print(
            f"{name:15} {step[name]:.3f} s a step ({min(values):.3f} to {max(values):.3f}){waited}"
        )
    link_s = sent["overlapped"] / (options.gigabits * 125e6)
    print(f"{'the link alone':15} {link_s:.3f} s a step, for {sent['overlapped'] / 1e6:.0f} MB")
    # The second leaves out the cost of copying, but also how the cores' speed varies between runs.
    print(f"hidden: {hidden_share(step):.0%} by steps, {hidden_share(waiting):.0%} by waits")
    if "peer" in step:
        print(f"{step['peer'] / step['overlapped']:.2f} times the peer's tokens/s")


if __name__ == "__main__":
    main()
