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
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import peer_commands
from command_inputs import (
    DEEPSEEK,
    GPT_OSS,
    STUDENT,
    Json,
    conversations,
    made_up_texts,
    save_chat_tokenizer,
    save_in_fp8,
    save_in_mxfp4,
    save_model,
    write_rows,
)
from compare import HERE, MOIETY, make_workload, time_moiety, time_script
from side_by_side import Row, as_peer, in_turn, moiety, ratio, seconds_of, summary
from tokenizers import ByteLevelBPETokenizer

HEADER = ["Command", "moiety, s", "Peer, s", "Ratio"]
LARGE = """vocabulary: 32000 width: 768 layers: 6 attention { heads: 12 kv_heads: 4 }
  experts { count: 8 width: 1792 } router { bias_rate: 0 }"""
WORDY = """vocabulary: 150000 width: 128 layers: 2 experts { count: 16 } router { bias_rate: 0 }"""
EXPERTS = ("grouped_mm", "eager", "batched_mm")
STEPS = 4
Timer = Callable[[], float]
Sides = tuple[Timer, Sequence[Timer]]  # moiety, and each setting of the peer


def cleared(path: Path) -> Path:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()
    return path


def read_through(folder: Path) -> None:
    """What moiety writes does not stay in the page cache."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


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
            read_through(self.folder / dtype)
        return self.folder / dtype

    def evaluate(self, samples: int, length: int) -> Sides:
        folder, tokens = self.exported(), self.folder / "validation.npy"
        np.save(tokens, np.random.default_rng(1).integers(0, 4096, samples * length + 1))
        data = [f"data.validation.path={tokens}", f"data.sequence_length={length}"]
        peer = partial(as_peer, peer_commands.evaluate, folder, tokens, length)
        ours = partial(seconds_of, moiety, "eval", folder, *data)
        return ours, [partial(peer, experts) for experts in EXPERTS[:2]]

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


def generate(folder: Path, batch: int, length: int, count: int) -> Sides:
    prompts = np.random.default_rng(1).integers(0, 4096, (batch, length)).tolist()
    words = [f"--prompt-ids={','.join(map(str, prompt))}" for prompt in prompts]
    peer = partial(as_peer, peer_commands.generate, folder, prompts, count)
    ours = partial(seconds_of, moiety, "generate", folder, *words, f"--max-tokens={count}")
    # `batched_mm` copies an expert for each row, which a long prompt has no room for.
    return ours, [partial(peer, name) for name in EXPERTS[: 3 if batch * length <= 16 else 2]]


def chat(folder: Path, turns: int, count: int) -> Sides:
    questions = made_up_texts([30] * turns)
    words = [str(MOIETY), "chat", str(folder), f"--max-tokens={count}", "device=CPU"]
    lines = "\n".join(questions).encode()
    ours = partial(subprocess.run, words, input=lines, check=True, capture_output=True)
    peer = partial(as_peer, peer_commands.chat, folder, questions, count)
    return partial(seconds_of, ours), [partial(peer, name) for name in EXPERTS[:2]]


def export_lora(base: Path, merges: bool) -> Sides:
    run, adapter, output = (base.parent / name for name in ("lora", "adapter", "out"))
    if not run.exists():
        data = write_rows(base.parent / "ids.jsonl", [{"input_ids": list(range(32))}])
        tuning = [f"model.pretrained={base}", f"data.train.path={data}", "lora.rank=16"]
        moiety("train", *tuning, "train.steps=1", f"output={run}")
        moiety("export", run, adapter, "--adapter")
    form = "--transformers-only" if merges else "--adapter"
    return lambda: seconds_of(moiety, "export", run, cleared(output), form), [
        lambda: as_peer(peer_commands.export, base, cleared(output), adapter, merges)
    ]


def step_seconds(start: Path, rows: list[Json], length: int, *settings: str) -> float:
    """The median, without the first step."""
    data, output = write_rows(start.parent / "rows.jsonl", rows), cleared(start.parent / "out")
    shape = [f"train.global_batch={len(rows) // STEPS}", f"data.sequence_length={length}"]
    files = [f"model.pretrained={start}", f"data.train.path={data}", f"output={output}"]
    moiety("train", *files, *shape, f"train.steps={STEPS}", "loss.balance=0", *settings)
    lines = (output / "metrics.jsonl").read_text().splitlines()[1:]
    return float(np.median([json.loads(line)["step_s"] for line in lines]))


def dpo_step(start: Path, pairs: int, prompt: int, answer: int) -> Sides:
    sides = np.random.default_rng(1).integers(0, 4096, (STEPS, pairs, 2, prompt + answer))
    sides[:, :, 1, :prompt] = sides[:, :, 0, :prompt]
    rows = [
        {"prompt": chosen[:prompt], "chosen": chosen[prompt:], "rejected": rejected[prompt:]}
        for chosen, rejected in np.concatenate(sides).tolist()
    ]
    peer = partial(as_peer, peer_commands.dpo_step, start, sides, prompt)
    ours = partial(step_seconds, start, rows, prompt + answer, "loss.dpo.beta=0.1")
    return ours, [partial(peer, name) for name in EXPERTS[:2]]


def distillation_step(start: Path, teacher: Path, batch: int, length: int) -> Sides:
    ids = np.random.default_rng(1).integers(0, 4096, (STEPS, batch, length + 1))
    rows = [{"input_ids": row} for row in np.concatenate(ids).tolist()]
    peer = partial(as_peer, peer_commands.distillation_step, start, teacher, ids)
    ours = partial(step_seconds, start, rows, length, f"loss.distill.teacher={teacher}")
    return ours, [partial(peer, name) for name in EXPERTS[:2]]


def time_tokenize(corpus: Path, tokenizer: Path, peer: Callable[..., float]) -> Sides:
    tool = [HERE.parent / "moiety-tokenize", corpus, "--tokenizer", tokenizer, "--force"]
    output = corpus.parent / "out"
    ours = partial(
        subprocess.run, [*tool, "--output", output / "ids"], check=True, stdout=subprocess.DEVNULL
    )
    ours()  # the first run installs it
    return partial(seconds_of, ours), [lambda: as_peer(peer, corpus, tokenizer, cleared(output))]


def tokenize(folder: Path, megabytes: float) -> Sides:
    texts = made_up_texts([400] * int(megabytes * 400))
    corpus = write_rows(folder / "corpus.jsonl", [{"text": text} for text in texts])
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:400], 8000, show_progress=False, special_tokens=["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return time_tokenize(corpus, folder / "tokenizer.json", peer_commands.tokenize)


def tokenize_conversations(folder: Path, count: int, most_answers: int) -> Sides:
    corpus = write_rows(folder / "chats.jsonl", conversations(count, most_answers))
    save_chat_tokenizer(folder / "tokenizer")
    return time_tokenize(corpus, folder / "tokenizer", peer_commands.tokenize_conversations)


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
    deepseek = cache(lambda: save_model(folder / "deepseek", DEEPSEEK))
    student = cache(lambda: save_model(folder / "student", STUDENT))
    table: dict[str, Callable[[], Sides]] = {
        "`eval`, small model, 16 × 512": lambda: small.evaluate(16, 512),
        "`eval`, large model, 4 × 256": lambda: large.evaluate(4, 256),
        "`generate`, small model, 200 tokens": lambda: generate(small.exported(), 1, 16, 200),
        "`generate`, small model, 8 prompts of 300, 50 tokens": lambda: generate(
            small.exported(), 8, 300, 50
        ),
        "`generate`, large model, 50 tokens": lambda: generate(large.exported(), 1, 16, 50),
        "`generate`, vocabulary of 150,000, 50 tokens": lambda: generate(
            wordy.exported(), 1, 16, 50
        ),
        "Load the small model, and give one token": lambda: generate(small.exported(), 1, 16, 1),
        "Load the large model, and give one token": lambda: generate(large.exported(), 1, 16, 1),
        "The same from bf16 files": lambda: generate(large.exported("bf16"), 1, 16, 1),
        "Load DeepSeek from FP8, and give one token": lambda: generate(
            save_in_fp8(folder / "fp8", DEEPSEEK), 1, 16, 1
        ),
        "Load gpt-oss from MXFP4, and give one token": lambda: generate(
            save_in_mxfp4(folder / "mxfp4", GPT_OSS), 1, 16, 1
        ),
        "`generate`, DeepSeek, a prompt of 1,000, 50 tokens": lambda: generate(
            deepseek(), 1, 1000, 50
        ),
        "`chat`, DeepSeek, 3 answers of 20 tokens": lambda: chat(deepseek(), 3, 20),
        "`export`, small model": small.export,
        "`export`, large model": large.export,
        "`export`, DeepSeek's adapter of rank 16": lambda: export_lora(deepseek(), False),
        "`export`, the same merged": lambda: export_lora(deepseek(), True),
        "Save the small model and its moments": small.save,
        "Save the large model and its moments": large.save,
        "Tokenize 1 MB of JSONL": lambda: tokenize(folder, 1),
        "Tokenize 20 MB of JSONL": lambda: tokenize(folder, 20),
        "Tokenize 2,000 conversations of 1 to 4 answers": lambda: tokenize_conversations(
            folder, 2000, 4
        ),
        "Tokenize 200 conversations of 1 to 40 answers": lambda: tokenize_conversations(
            folder, 200, 40
        ),
        "A DPO step, 3 pairs of 90 + 110 tokens": lambda: dpo_step(student(), 3, 90, 110),
        "A step of distillation from DeepSeek, 3 × 300": lambda: distillation_step(
            student(), deepseek(), 3, 300
        ),
        "Start up and train 3 tiny steps": lambda: start_up(folder),
    }
    for name, prepare in table.items():
        yield name, partial(compare_command, name, prepare, rounds)
