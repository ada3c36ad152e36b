"""Times moiety on the CPU, in turn with its peer, and writes the tables in docs/performance.md."""

import argparse
import importlib
import re
import tempfile
from pathlib import Path

from compare import HERE, LIMITED_TO_AVX2
from side_by_side import Row

PAGE = HERE.parent.parent / "docs" / "performance.md"
# A child's peak memory starts at its parent's, so the section that imports PyTorch here comes last.
SECTIONS = ("shapes", "growth", "commands")


def line_of(row: Row) -> str:
    return f"| {' | '.join(row)} |"


def write_table(section: str, header: Row, names: list[str], measured: dict[str, str]) -> None:
    """A row that was not measured again stays as it is."""
    mark = f"<!-- {section}{', AVX2' if LIMITED_TO_AVX2 else ''} -->\n"
    before, opening, rest = PAGE.read_text().partition(mark)
    if not opening:
        return
    table, closing, after = rest.partition("<!-- end -->")
    rows = {line.split(" | ")[0][2:]: line for line in table.splitlines()} | measured
    lines = [line_of(header), "|" + "---|" * len(header)]
    lines += [rows[name] for name in names if name in rows]
    PAGE.write_text(before + opening + "\n".join(lines) + "\n" + closing + after)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/benchmark cpu", description=__doc__)
    parser.add_argument("--section", action="append", choices=SECTIONS, help="default: all")
    parser.add_argument("--rows", default="", help="a regular expression that picks rows by name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--print", action="store_true", help="leave the page as it is")
    options = parser.parse_args()
    for section in (each for each in SECTIONS if each in (options.section or SECTIONS)):
        module = importlib.import_module(section)
        measured = {}
        with tempfile.TemporaryDirectory() as folder:
            cases = dict(module.cases(Path(folder), options.rounds))
            for name in filter(re.compile(options.rows).search, cases):
                measured[name] = line_of(cases[name]())
                print(measured[name], flush=True)
                if not options.print:
                    write_table(section, module.HEADER, list(cases), measured)


if __name__ == "__main__":
    main()
