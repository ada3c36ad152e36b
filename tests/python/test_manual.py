"""What the manual and the examples name must exist."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
ADVISED_PLANS = [
    line.split()
    for path in sorted(ROOT.glob("examples/*.txtpb"))
    for line in re.findall(r"moiety (plan .*)", path.read_text())
]


def quoted_in(page):
    return set(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))


@pytest.mark.parametrize("words", ADVISED_PLANS, ids=lambda words: words[1])
def test_a_large_example_fits_on_the_ranks_that_it_names(words):
    output = subprocess.check_output([ROOT / "build" / "moiety", *words, "--json"], cwd=ROOT)
    assert json.loads(output)["configured"]["fits"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_known_faults_name_real_tests():
    files = [*ROOT.glob("tests/**/*_test.cc"), *ROOT.glob("tests/python/test_*.py")]
    sources = "".join(path.read_text() for path in files)
    tests = {".".join(each) for each in re.findall(r"^TEST\w*\((\w+),\s+(\w+)\)", sources, re.M)}
    tests |= set(re.findall(r"^def (test_\w+)", sources, re.M))
    named = {
        each
        for each in quoted_in("internals/known-faults.md")
        if re.match(r"[A-Z]\w+\.|test_\w", each)
    }
    assert len(named) >= 37 and named - tests == set()


def test_the_map_from_other_trainers_names_real_settings():
    settings = {each.replace("[]", "") for each in quoted_in("configuration.md")}
    sections = {each.split(".")[0] for each in settings if "." in each} - {"", "config"}
    named = {each.split("=")[0] for each in quoted_in("migrating.md") if "." in each}
    named = {each for each in named if each.split(".")[0] in sections}
    assert len(named) > 40 and named - settings == set()


def table_of_settings(page):
    """Each generated row's path without "[]", and its default and range."""
    tables = (ROOT / "docs" / page).read_text().split("<!-- fields of")[1].split("<!-- end")[0]
    rows = re.findall(r"^\| `(\S+)` \| (.*?) \| (.*?) \|", tables, re.M)
    return [(path.replace("[]", ""), default, limits) for path, default, limits in rows]


def values_of(default, limits):
    """The default and every named value, or else one that any type of field can read."""
    names = re.findall(r"[A-Z]\w+", limits)
    return ([default.strip('"')] if default else []) + names or ["1"]


def complaint_about(*words):
    done = subprocess.run([ROOT / "build" / "moiety", *words], capture_output=True, text=True)
    assert done.returncode == 2
    return done.stderr


def test_every_listed_setting_and_value_is_accepted():
    rows = table_of_settings("configuration.md")
    settings = [f"{path}={value}" for path, *rest in rows for value in values_of(*rest)]
    assert len(rows) > 200
    # Settings are read in order, so all before the last one were accepted.
    assert complaint_about("plan", "/dev/null", *settings, "last=1").startswith("moiety: last:")


def test_every_setting_is_listed():
    paths = [path.split(".") for path, *_ in table_of_settings("configuration.md")]
    for group in {tuple(path[:depth]) for path in paths for depth in range(len(path))}:
        complaint = complaint_about("plan", "/dev/null", ".".join([*group, "unknown=1"]))
        fields = set(complaint.split("The fields here are ")[1].strip().split(", "))
        assert fields == {path[len(group)] for path in paths if tuple(path[: len(group)]) == group}


def test_the_listed_hardware_is_an_h100(tmp_path):
    listed = tmp_path / "hardware.txtpb"
    listed.write_text("".join(f"{row[0]}: {row[1]}\n" for row in table_of_settings("planning.md")))
    plan = [ROOT / "build" / "moiety", "plan", "/dev/null", "--ranks=16", "--json", "--hardware"]
    plans = [json.loads(subprocess.check_output([*plan, each])) for each in (listed, "h100")]
    assert plans[0]["layouts"] == plans[1]["layouts"]
