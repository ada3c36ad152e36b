"""Small training files of every kind that the sweep's recipes read."""

import json
import random
import wave
from pathlib import Path
from typing import Any

WORDS = [
    "red",
    "green",
    "blue",
    "one",
    "two",
    "three",
    "cat",
    "dog",
    "bird",
    "runs",
    "sleeps",
    "sings",
    "near",
    "far",
]
CLASSES = 3
ACTIONS = 2


def phrase(chance: random.Random, most_words: int) -> str:
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most_words)))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def media_row(chance: random.Random, images: int, clips: int) -> dict[str, Any]:
    return {
        "prompt": "<image>" * images + phrase(chance, 1) + "<audio>" * clips,
        "text": phrase(chance, 2),
        "images": [f"{chance.randrange(8)}.ppm" for _ in range(images)],
        "audio": [f"{chance.randrange(8)}.wav" for _ in range(clips)],
        "label": chance.randrange(CLASSES),
        "action": [chance.random() for _ in range(ACTIONS)],
    }


def write_inputs(folder: Path) -> None:
    chance = random.Random(0)
    (folder / "book.txt").write_text(phrase(chance, 1) + " ".join(chance.choices(WORDS, k=600)))
    write_rows(folder / "documents.jsonl", [{"text": phrase(chance, 9)} for _ in range(60)])
    answers = [{"prompt": phrase(chance, 1), "text": phrase(chance, 1)} for _ in range(60)]
    write_rows(folder / "answers.jsonl", answers)
    for number in range(8):
        (folder / f"{number}.ppm").write_bytes(b"P6 10 10 255\n" + chance.randbytes(300))
        with wave.open(str(folder / f"{number}.wav"), "wb") as clip:
            clip.setparams((1, 2, 16000, 0, "NONE", ""))
            clip.writeframes(chance.randbytes(2 * chance.randint(500, 1800)))
    # Some rows have no media, so that a rank may have none in a step.
    for name, images, clips in (("image", 2, 0), ("audio", 0, 2), ("image+audio", 2, 1)):
        counts = [(chance.randint(0, images), chance.randint(0, clips)) for _ in range(30)]
        write_rows(folder / f"{name}.jsonl", [media_row(chance, *each) for each in counts])
