"""The page of `moiety report`, in headless Chromium."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "moiety"
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def report(browser):
    """Opens the report of some runs. Its page must raise no error, and ask for no other file."""
    page = browser.new_page(viewport={"width": 1300, "height": 900}, offline=True)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("request", lambda r: r.url.endswith("/report.html") or faults.append(r.url))

    def open_report(*runs):
        subprocess.run([PROGRAM, "report", *runs], check=True, capture_output=True)
        page.goto((runs[0] / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert faults == []


def write_log(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path.parent


def made_up_run(folder, steps, extras=lambda step: {}):
    """Its first expert gets no rows in the second half."""
    return write_log(
        folder / "metrics.jsonl",
        (
            dict(step=step, loss=1 + 1 / math.sqrt(step), step_s=0.5, tokens_per_s=2000)
            | dict(exposed_comm_s=0.1, expert_tokens=[[0 if step > steps / 2 else 9, 9, 9, 9]])
            | extras(step)
            for step in range(1, steps + 1)
        ),
    )


def card(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))


def point_at(chart, across, down=0.5):
    """Shares of the area within the axes."""
    chart.scroll_into_view_if_needed()
    x, y, width, height = chart.locator(".plot > svg > svg").evaluate(
        """inner => {
          const {left, top} = inner.parentNode.getBoundingClientRect();
          const [x, y, w, h] = ["x", "y", "width", "height"].map(key => +inner.getAttribute(key));
          return [left + x + 3, top + y + 3, w - 6, h - 6];
        }"""
    )
    chart.page.mouse.move(x + across * width, y + down * height)
    return chart.page.locator("#tip")


def test_real_runs_are_compared(report, tmp_path):
    for name, rate in (("slow", 0.001), ("fast", 0.02)):
        settings = [f"output={tmp_path / name}", f"optimizer.learning_rate={rate}"]
        command = [PROGRAM, "train", "tiny.txtpb", "diagnostics.every=2", *settings]
        subprocess.run(command, cwd=FIXTURE, check=True, capture_output=True)
    page = report(tmp_path / "slow", tmp_path / "fast")

    for title in ("Training loss", "Throughput", "Exposed communication", "Rank load"):
        expect(card(page, title).locator("path.line")).to_have_count(2)
    for title in ("Expert load over time", "Gradient flow"):
        expect(card(page, title).locator("image")).to_have_count(2)
    for title in ("Activations", "Router entropy"):
        expect(card(page, title)).to_have_count(2)
    last = json.loads((tmp_path / "fast" / "metrics.jsonl").read_text().splitlines()[-1])
    expect(point_at(card(page, "Training loss"), 0.99)).to_contain_text(f"fast{last['loss']:.4g}")
    differences = page.locator("table", has_text="What differs")
    expect(differences).to_contain_text("optimizer.learning_rate0.0010.02")
    expect(differences).not_to_contain_text("seed")

    page.get_by_role("checkbox", name="slow").uncheck()
    expect(card(page, "Training loss").locator("path.line")).to_have_count(1)
    expect(card(page, "Expert load over time")).to_have_count(1)


def test_a_long_run_is_small_and_keeps_a_spike_and_a_dead_expert(report, tmp_path):
    made_up_run(tmp_path, 100_000, lambda step: {"loss": 77} if step == 60_000 else {})
    page = report(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 1 << 20
    expect(page.locator("#summary")).to_contain_text("100,000100M13.9 h")
    heat_map = card(page, "Expert load over time")
    expect(point_at(heat_map, 0.25, 0.1)).to_contain_text("1×")
    expect(point_at(heat_map, 0.75, 0.1)).to_contain_text("no rows")
    expect(point_at(heat_map, 0.75, 0.9)).to_contain_text("1.33×")

    loss = card(page, "Training loss")
    point_at(loss, 0.55)
    page.mouse.down()
    point_at(loss, 0.65)
    page.mouse.up()
    expect(card(page, "Throughput").locator(".plot")).to_contain_text("58k60k62k")
    expect(loss.locator(".plot")).to_contain_text("204060")
    page.get_by_role("button", name="Show all steps").click()
    page.get_by_label("Along").select_option("tokens")
    expect(loss.locator(".plot")).to_contain_text("100M")


def test_names_stay_text(report, tmp_path):
    markup = "<img src=x onerror=alert(1)>&amp;'\"é"
    extras = {markup: 1, "__proto__": 2, "validation_loss/</script>" + markup: 3}
    first = made_up_run(tmp_path / markup, 3, lambda step: extras)
    (first / "config.txtpb").write_text('data { train { path: "<!--<script>" } }')
    write_log(first / "diagnostics.jsonl", [dict(step=1, gates={markup: [1]})])
    page = report(first, made_up_run(tmp_path / "<" / "script>", 2))

    expect(page.locator("h1")).to_have_text(f"{markup} · script>")
    expect(card(page, markup)).to_have_count(1)
    expect(card(page, "__proto__")).to_have_count(1)
    expect(card(page, "Gates")).to_contain_text(markup)
    expect(point_at(card(page, "Validation loss, by part"), 0.9)).to_contain_text("</script>")
    expect(page.locator(".settings")).to_contain_text("<!--<script>")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


def test_maps_and_histograms_follow_the_chosen_step(report, tmp_path):
    def record(step, weights, counts):
        return dict(
            step=step,
            attention_maps={"layers.0": {"weights": [weights]}},
            histogram_edges=[-1, 1],
            activations={"layers.0": {"image": {"deviation": None, "histogram": counts}}},
        )

    lines = [record(1, [0.5, 0.5], [1, 2, 1]), record(9, [0.1, 0.9], [0, 1, 0])]
    page = report(write_log(made_up_run(tmp_path, 9) / "diagnostics.jsonl", lines))
    for title, last, first in (("Cross-attention", "0.9", "0.5"), ("Activations", "100%", "50%")):
        expect(point_at(card(page, title), 0.55)).to_contain_text(last)
        card(page, title).get_by_label("Step").select_option("step 1")
        expect(point_at(card(page, title), 0.56)).to_contain_text(first)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_that_has_only_just_started(report, tmp_path, steps):
    with (made_up_run(tmp_path, steps) / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2, "lo')
    page = report(tmp_path)
    page.get_by_label("Logarithmic").check()
    page.get_by_label("Along").select_option("time")
    expect(card(page, "Training loss").locator("path.line")).to_have_count(steps)
    assert ("has no steps" in page.locator("#notes").inner_text()) == (steps == 0)


def test_a_benchmark_plots_through_the_same_page(browser, tmp_path):
    sweep = ["bench", "scaling", "--config=tiny.txtpb", "--repeats=1", f"--out={tmp_path}"]
    subprocess.run([PROGRAM, *sweep], cwd=FIXTURE, check=True, capture_output=True)
    page = browser.new_page(offline=True)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.goto((tmp_path / "scaling.html").as_uri())
    expect(page.locator(".legend")).to_have_text("strongweakideal")
    expect(page.locator("path.line")).to_have_count(3)
    assert faults == []
