"""Cases that pass or fail. Each returns a few words on what it found."""

import json
import platform
import shutil
import threading
from collections import defaultdict
from collections.abc import Sequence

from cuda_libraries import toolkits
from inputs import write_inputs
from node import HOME, Attempt, Failed, Skipped

Metrics = list[dict[str, float]]

# Sizes are multiples of 8, so that bf16 takes the fast paths.
SMALL_RUN = """
model {
  vocabulary: 264 width: 64 layers: 2
  attention { heads: 2 kv_heads: 1 head_size: 64 qk_norm: PER_HEAD }
  experts { count: 8 width: 64 }
  router { top_k: 2 }
}
data { train { path: "train.txt" } sequence_length: 128 }
train { steps: 8 global_batch: 7 }
optimizer { learning_rate: 0.003 }
loss { balance: 0.01 z: 0.001 }
parallel { threads: 1 timeout_s: 60 }
"""

# Relative differences in the first step and in later ones. Those are looser because Adam turns a
# tiny gradient's rounding into a whole update, and a near tie then picks another expert.
TOLERANCES = {
    "FP32": {"loss": (1e-5, 2e-4), "grad_norm": (1e-4, 5e-3)},
    "BF16": {"loss": (5e-4, 1e-2), "grad_norm": (1e-2, 5e-2)},
}


def doctor(attempt: Attempt) -> str:
    node = attempt.node
    ranks = node.gpus if node.on_gpu else 2
    attempt.figures = json.loads(attempt.run(node.moiety(["doctor", "--json"], max(1, ranks))))
    rows = attempt.figures["ranks"]
    found = f"{len(rows)} x {rows[0]['device']}, fast paths: {rows[0].get('fast_paths', 'none')}"
    found += f"; the start-up test takes {max(row['start_up_test_s'] for row in rows):.3f} s"
    slow = [f"{path['part']}: {path['why']}" for path in rows[0]["paths"] if path["why"]]
    return "\n".join([found, *slow, *attempt.figures["warnings"]])


def unit_tests(attempt: Attempt, pattern: str, wrapper: Sequence[str] = ()) -> str:
    """`pattern` is a GoogleTest filter, in which @ stands for the device."""
    cpu = "neon" if platform.machine() == "aarch64" else "avx2"
    chosen = pattern.replace("@", "cuda" if attempt.node.on_gpu else cpu)
    options = [f"--gtest_filter={chosen}", "--gtest_brief=1", "--gtest_output=json:tests.json"]
    attempt.run([*wrapper, str(HOME / "bin/moiety_tests"), *options])
    suites = json.loads((attempt.folder / "tests.json").read_text())["testsuites"]
    results = {
        f"{suite['name']}.{test['name']}": test["result"]
        for suite in suites
        for test in suite["testsuite"]
    }
    passed = list(results.values()).count("COMPLETED")
    skipped = [name for name, result in results.items() if result == "SKIPPED"]
    attempt.figures = {"passed": passed, "skipped": len(skipped)}
    if passed == 0:
        raise Failed(f"no test ran ({len(skipped)} skipped): is the device there?")
    return "\n".join([f"{passed} passed", *(f"skipped {name}" for name in skipped)])


def large_tests(attempt: Attempt, pattern: str) -> str:
    if not attempt.node.on_gpu:
        raise Skipped("these sizes need a GPU")
    return unit_tests(attempt, pattern)


def sanitized_tests(attempt: Attempt, tool: str, pattern: str) -> str:
    if not attempt.node.on_gpu:
        raise Skipped("compute-sanitizer needs a GPU")
    places = [None, *(root / "bin" for root in toolkits())]
    program = next(filter(None, (shutil.which("compute-sanitizer", path=p) for p in places)), None)
    if program is None:
        raise Skipped("this node has no compute-sanitizer")
    # Libraries probe with calls that are meant to fail, and moiety checks its own calls.
    options = ["--target-processes=all", "--error-exitcode=1", "--report-api-errors=no"]
    if tool == "racecheck":
        # It does not model the asynchronous barriers of the libraries' kernels.
        options.append("--kernel-name=kns=run_rows")
    return unit_tests(attempt, pattern, [program, f"--tool={tool}", *options])


def train(
    attempt: Attempt, settings: Sequence[str], ranks: int = 1, resume: bool = False
) -> Metrics:
    write_inputs(attempt.folder)
    (attempt.folder / "run.txtpb").write_text(SMALL_RUN)
    output = attempt.folder / "run"
    if not resume:
        shutil.rmtree(output, ignore_errors=True)
    shorter = ["train.steps=4"] if attempt.node.quick or attempt.node.standin else []
    words = ["train", "run.txtpb", "output=run", *shorter, *settings]
    attempt.run(attempt.node.moiety(words, ranks))
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


_baselines: dict[tuple[str, ...], Metrics] = {}
_baseline_locks: defaultdict[tuple[str, ...], threading.Lock] = defaultdict(threading.Lock)


def baseline(attempt: Attempt, *settings: str) -> Metrics:
    """A run on one rank, which the cases that need it share."""
    with _baseline_locks[settings]:
        if settings not in _baselines:
            _baselines[settings] = train(attempt, settings)
        return _baselines[settings]


def compare(attempt: Attempt, actual: Metrics, expected: Metrics, precision: str) -> str:
    if len(actual) != len(expected):
        raise Failed(f"{len(actual)} steps, not {len(expected)}")
    for key, (first, later) in TOLERANCES[precision].items():
        errors = [
            abs(ours[key] / theirs[key] - 1) for ours, theirs in zip(actual, expected, strict=True)
        ]
        attempt.figures[f"{key}_differences"] = errors
        for step, error in enumerate(errors):
            if not error <= (later if step else first):
                values = f"{actual[step][key]:.7g}, not {expected[step][key]:.7g}"
                raise Failed(f"{key} at step {step + 1} is {values}")
    if not actual[-1]["loss"] < actual[0]["loss"]:
        raise Failed("the loss did not fall")
    return f"losses within {max(attempt.figures['loss_differences']):.0e}"


def against_cpu(attempt: Attempt, precision: str, settings: str = "") -> str:
    # Two threads, so that a rehearsal on the CPU does not compare a run with itself.
    actual = train(attempt, [f"precision={precision}", "parallel.threads=2", *settings.split()])
    expected = baseline(attempt, "device=CPU", "precision=FP32", *settings.split())
    return compare(attempt, actual, expected, precision)


def against_cpu_with_teacher(attempt: Attempt, precision: str) -> str:
    train(attempt, ["device=CPU", "model.width=32", "train.steps=2"])
    (attempt.folder / "run").rename(attempt.folder / "teacher")
    return against_cpu(
        attempt, precision, "loss.distill.teacher=teacher loss.distill.temperature=2"
    )


def repeats_exactly(attempt: Attempt, precision: str, ranks: int = 1, changes: str = "") -> str:
    """The second run stops after two steps, and resumes."""
    settings = [f"precision={precision}", "optimizer.schedule=CONSTANT", *changes.split()]
    first = train(attempt, settings, ranks)
    train(attempt, [*settings, "train.steps=2"], ranks)
    second = train(attempt, settings, ranks, resume=True)
    for step, (one, other) in enumerate(zip(first, second, strict=True), 1):
        for key in ("loss", "grad_norm"):
            if one[key] != other[key]:
                raise Failed(f"{key} at step {step} was {one[key]}, and then {other[key]}")
    return "the same bits twice, across a resume"


def against_one_rank(
    attempt: Attempt, ranks: int, precision: str, layout: str = "", settings: str = ""
) -> str:
    """`layout` applies to the spread run alone, and `settings` to both."""
    common = [f"precision={precision}", *settings.split()]
    actual = train(attempt, [*common, *layout.split()], ranks)
    found = compare(attempt, actual, baseline(attempt, *common), precision)
    node = attempt.node
    return found + (", sharing a GPU" if node.on_gpu and node.gpus < ranks else "")
