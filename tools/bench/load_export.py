"""Times loading and exporting a 1 GB Mixtral in moiety and in transformers.

moiety's times are those of the whole process. transformers' leave out starting Python and importing
it, and its export starts from a model that is in memory already. Files are in the page cache.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

MOIETY = Path(__file__).resolve().parents[2] / "build" / "moiety"
MODEL = """model {
  vocabulary: 32000 width: 768 layers: 6
  attention { heads: 12 kv_heads: 4 } experts { count: 8 width: 1792 } router { bias_rate: 0 }
}"""
PROMPT = list(range(1, 17))


def moiety(*arguments: str) -> None:
    subprocess.run([MOIETY, *arguments, "device=CPU"], check=True, stdout=subprocess.DEVNULL)


def prepare() -> None:
    np.save("tokens.npy", np.arange(64))
    Path("run.txtpb").write_text(f"""{MODEL} output: "run" train {{ steps: 1 global_batch: 1 }}
        data {{ train {{ path: "tokens.npy" }} sequence_length: 8 }}""")
    moiety("train", "run.txtpb")
    for dtype in ("fp32", "bf16"):
        moiety("export", "run", dtype, "--dtype", dtype)


def peer_load(folder: str) -> transformers.PreTrainedModel:
    """Both sides compute one token, since mapping a file is not yet reading it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        model(torch.tensor([PROMPT]), logits_to_keep=1)
    return model


def peer_export(model: transformers.PreTrainedModel, flush: bool) -> None:
    model.save_pretrained("out")
    for path in Path("out").iterdir() if flush else []:
        with path.open() as file:
            os.fsync(file.fileno())


def show(name: str, action: Callable[[], object], repeats: int) -> None:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
        shutil.rmtree("out", ignore_errors=True)
    spread = f"{min(times):.2f} to {max(times):.2f}"
    print(f"{name:<48}{statistics.median(times):6.2f} s ({spread})", flush=True)


def compare_loading(dtype: str, repeats: int) -> None:
    generate = ["generate", dtype, "--prompt-ids", ",".join(map(str, PROMPT)), "--max-tokens", "1"]
    show(f"load {dtype} files as fp32, moiety", lambda: moiety(*generate), repeats)
    show(f"load {dtype} files as fp32, transformers", lambda: peer_load(dtype), repeats)


def compare_export(repeats: int) -> None:
    model = peer_load("fp32")
    show("export fp32 and flush, moiety", lambda: moiety("export", "run", "out"), repeats)
    show("export fp32 and flush, transformers", lambda: peer_export(model, True), repeats)
    show("export fp32 without a flush, transformers", lambda: peer_export(model, False), repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep and reuse 5 GB of files"
    )
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        if not Path("bf16").exists():
            prepare()
        print(f"{Path('fp32/model.safetensors').stat().st_size / 1e9:.2f} GB in fp32")
        for dtype in ("fp32", "bf16"):
            compare_loading(dtype, options.repeats)
        compare_export(options.repeats)


if __name__ == "__main__":
    main()
