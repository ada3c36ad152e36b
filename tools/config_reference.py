"""Writes the tables of settings in docs/ from the comments in the .proto files.

A page marks a table's place with `<!-- fields of MESSAGE -->` and `<!-- end -->`. With --check,
nothing is written, and a page that is out of date is an error.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIELD = re.compile(r"((?:^  //.*\n)*)^  (optional|repeated) (\S+) (\w+) = \d+([^;]*);", re.M)
LIMITS = {"min": "≥", "above": ">", "max": "≤", "below": "<"}


def read_messages() -> dict[str, str]:
    sources = [
        path.read_text() for top in ("model", "launcher") for path in (ROOT / top).rglob("*.proto")
    ]
    schema = "\n".join(text for text in sources if "package moiety.config;" in text)
    return dict(re.findall(r"^message (\w+) \{\n(.*?)^\}", schema, re.M | re.S))


def rows(messages: dict[str, str], name: str, prefix: str) -> Iterator[tuple[str, str]]:
    """The dotted path and the table row of each setting."""
    for comment, label, kind, field, options in FIELD.findall(messages[name]):
        path = prefix + field + ("[]" if label == "repeated" else "")
        if kind in messages and f"enum {kind} " not in messages[name]:
            yield from rows(messages, kind, path + ".")
            continue
        default = re.search(r"default = ([^,\]]+)", options)
        limits = [
            LIMITS[key] + " " + value
            for key, value in re.findall(r"\((\w+)\) = ([^,\]]+)", options)
        ]
        meaning = " ".join(line.removeprefix("  //").strip() for line in comment.splitlines())
        yield (
            path,
            f"| `{path}` | {default[1] if default else ''} | {', '.join(limits)} | {meaning} |",
        )


def tables(messages: dict[str, str], name: str) -> str:
    sections: dict[str, list[str]] = {}
    for path, row in rows(messages, name, ""):
        sections.setdefault(path.split(".")[0] if "." in path else "", []).append(row)
    header = "| Field | Default | Range | Meaning |\n|---|---|---|---|\n"
    return "\n".join(
        (f"### {title}\n\n" if title else "") + header + "\n".join(lines) + "\n"
        for title, lines in sections.items()
    )


def main() -> int:
    messages = read_messages()
    marked = re.compile(r"(<!-- fields of (\w+) -->\n).*?(<!-- end -->)", re.S)
    for page in (ROOT / "docs").glob("*.md"):
        text = page.read_text()
        fresh = marked.sub(lambda it: f"{it[1]}\n{tables(messages, it[2])}\n{it[3]}", text)
        if fresh == text:
            continue
        if "--check" in sys.argv:
            print(f"{page.relative_to(ROOT)} is out of date: run tools/lint --format")
            return 1
        page.write_text(fresh)
    return 0


if __name__ == "__main__":
    sys.exit(main())
