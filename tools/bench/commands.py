"""The other commands beside transformers, each on a small and a large input.

moiety's times are those of a whole process. The peer's leave out starting Python and importing its
libraries, except under start-up. Files are in the page cache, and what is written is synced.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import peer_commands
from compare import HERE, make_workload, time_moiety, time_script
from side_by_side import Row, as_peer, in_turn, moiety, ratio, seconds_of, summary
from tokenizers import ByteLevelBPETokenizer

HEADER = ["Command", "moiety, s", "Peer, s", "Ratio"]
LARGE = """vocabulary: 32000 width: 768 layers: 6 attention { heads: 12 kv_heads: 4 }
  experts { count: 8 width: 1792 } router { bias_rate: 0 }"""
WORDY = """vocabulary: 150000 width: 128 layers: 2 experts { count: 16 } router { bias_rate: 0 }"""
EXPERTS = ("grouped_mm", "eager", "batched_mm")
Timer = Callable[[], float]
Sides = tuple[Timer, Sequence[Timer]]  # moiety, and each setting of the peer


def cleared(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()
    return path


@dataclass
class Model:
    folder: Path
    architecture: str

    def train_one_step(self, output: Path) -> str:
        self.folder.mkdir(exist_ok=True)
        np.save(self.folder / "tokens.npy", np.arange(64))
        config = self.folder / "run.txtpb"
        config.write_text(f"model {{ {self.architecture} }} train {{ steps: 1 global_batch: 1 }}")
        data = [f"data.train.path={self.folder / 'tokens.npy'}", "data.sequence_length=8"]
        return moiety("train", config, f"output={output}", *data)

    @cached_property
    def run(self) -> Path:
        self.train_one_step(self.folder / "run")
        return self.folder / "run"

    def exported(self, dtype: str = "fp32") -> Path:
        if not (self.folder / dtype).exists():
            moiety("export", self.run, self.folder / dtype, "--dtype", dtype)
            os.sync()
        return self.folder / dtype

    def evaluate(self, samples: int, length: int) -> Sides:
        folder, tokens = self.exported(), self.folder / "validation.npy"
        np.save(tokens, np.random.default_rng(1).integers(0, 4096, samples * length + 1))
        data = [f"data.validation.path={tokens}", f"data.sequence_length={length}"]
        peer = partial(as_peer, peer_commands.evaluate, folder, tokens, length)
        ours = partial(seconds_of, moiety, "eval", folder, *data)
        return ours, [partial(peer, experts) for experts in EXPERTS[:2]]

    def generate(self, batch: int, length: int, count: int, dtype: str = "fp32") -> Sides:
        folder = self.exported(dtype)
        prompts = np.random.default_rng(1).integers(0, 4096, (batch, length)).tolist()
        words = [f"--prompt-ids={','.join(map(str, prompt))}" for prompt in prompts]
        peer = partial(as_peer, peer_commands.generate, folder, prompts, count)
        ours = partial(seconds_of, moiety, "generate", folder, *words, f"--max-tokens={count}")
        # `batched_mm` copies an expert for each row, which a long prompt has no room for.
        return ours, [partial(peer, name) for name in EXPERTS[: 3 if batch * length <= 16 else 2]]

    def export(self) -> Sides:
        folder, output = self.exported(), self.folder / "out"
        return lambda: seconds_of(moiety, "export", self.run, cleared(output)), [
            lambda: as_peer(peer_commands.export, folder, cleared(output))
        ]

    def save(self) -> Sides:
        folder, output = self.exported(), self.folder / "out"

        def ours() -> float:
            log = self.train_one_step(cleared(output))
            return float(re.findall(r"written in ([\d.]+) s", log)[0])

        return ours, [lambda: as_peer(peer_commands.save, folder, cleared(output))]


def tokenize(folder: Path, megabytes: float) -> Sides:
    """Made-up words, which occur by Zipf's law."""
    random = np.random.default_rng(1)
    letters = np.array(list("eeeeettttaaaooiinnsshhrrdlcumwfgypb"))
    words = np.array(
        ["".join(random.choice(letters, random.integers(2, 10))) for _ in range(30000)]
    )
    texts = [
        " ".join(words[random.zipf(1.2, 400) % len(words)]) for _ in range(int(megabytes * 400))
    ]
    corpus, vocabulary, output = folder / "corpus.jsonl", folder / "tokenizer.json", folder / "out"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:400], 8000, show_progress=False, special_tokens=["</s>"])
    tokenizer.save(str(vocabulary))
    tool = [HERE.parent / "moiety-tokenize", corpus, "--tokenizer", vocabulary, "--force"]
    ours = partial(
        subprocess.run, [*tool, "--output", folder / "ids"], check=True, stdout=subprocess.DEVNULL
    )
    ours()  # the first run installs it
    return partial(seconds_of, ours), [
        lambda: as_peer(peer_commands.tokenize, corpus, vocabulary, cleared(output))
    ]


def start_up(folder: Path) -> Sides:
    work = make_workload("cpu-fine", 1, 16, 3, folder)
    peer = [sys.executable, str(HERE / "peer.py"), "--experts=grouped_mm"]
    return partial(seconds_of, time_moiety, work), [partial(seconds_of, time_script, work, peer)]


def compare_command(name: str, prepare: Callable[[], Sides], rounds: int) -> Row:
    ours, settings = prepare()
    best = min(settings, key=lambda timer: timer()) if len(settings) > 1 else settings[0]
    times, peer_times = in_turn([ours, best], rounds)
    return [
        name,
        summary(times, ".2f"),
        summary(peer_times, ".2f"),
        f"**{ratio(peer_times, times):.1f}**",
    ]


def cases(folder: Path, rounds: int) -> Iterator[tuple[str, Callable[[], Row]]]:
    small = Model(folder / "small", f'hf_config: "{HERE}/workloads/cpu-fine.json"')
    large = Model(folder / "large", LARGE)
    wordy = Model(folder / "wordy", WORDY)
    table: dict[str, Callable[[], Sides]] = {
        "`eval`, small model, 16 × 512": lambda: small.evaluate(16, 512),
        "`eval`, large model, 4 × 256": lambda: large.evaluate(4, 256),
        "`generate`, small model, 200 tokens": lambda: small.generate(1, 16, 200),
        "`generate`, small model, 8 prompts of 300, 50 tokens": lambda: small.generate(8, 300, 50),
        "`generate`, large model, 50 tokens": lambda: large.generate(1, 16, 50),
        "`generate`, vocabulary of 150,000, 50 tokens": lambda: wordy.generate(1, 16, 50),
        "Load the small model, and give one token": lambda: small.generate(1, 16, 1),
        "Load the large model, and give one token": lambda: large.generate(1, 16, 1),
        "The same from bf16 files": lambda: large.generate(1, 16, 1, "bf16"),
        "`export`, small model": small.export,
        "`export`, large model": large.export,
        "Save the small model and its moments": small.save,
        "Save the large model and its moments": large.save,
        "Tokenize 1 MB of JSONL": lambda: tokenize(folder, 1),
        "Tokenize 20 MB of JSONL": lambda: tokenize(folder, 20),
        "Start up and train 3 tiny steps": lambda: start_up(folder),
    }
    for name, prepare in table.items():
        yield name, partial(compare_command, name, prepare, rounds)
