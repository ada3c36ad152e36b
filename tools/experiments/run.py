"""Runs the experiments of docs/recipes.md, and prints their tables. Finished runs are reused."""

import argparse
from pathlib import Path

import experts
import multimodal
import optimizers
import recall
import text
from lab import Lab

ROOT = Path(__file__).resolve().parents[2]
# Each has EXPERIMENTS: functions of a Lab and the arguments, by name.
MODULES = [text, optimizers, experts, recall, multimodal]


def main() -> None:
    experiments = {name: each for module in MODULES for name, each in module.EXPERIMENTS.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(experiments)}; default: all")
    parser.add_argument("--program", type=Path, default=ROOT / "build" / "moiety")
    parser.add_argument("--output", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, each on its own core")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the steps of the tuned experiments"
    )
    for module in (text, optimizers, experts, multimodal):
        module.add_arguments(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in experiments]:
        parser.error(f"there is no experiment called {unknown[0]}")
    if not arguments.program.is_file():
        parser.error(f"{arguments.program} does not exist: run tools/setup")
    if arguments.jobs < 1 or arguments.scale <= 0:
        parser.error("--jobs and --scale must be above 0")
    lab = Lab(
        arguments.program.resolve(), arguments.output.resolve(), arguments.seeds, arguments.jobs
    )
    for name in arguments.names or experiments:
        try:
            print(f"## {name}\n\n{experiments[name](lab, arguments)}\n", flush=True)
        except OSError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
