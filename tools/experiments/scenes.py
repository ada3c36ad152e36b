"""Made-up pictures of a red and a green square, with rows that say where they are."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lab import Lab

SIDE = 28
SQUARE = 5
COLORS = ("red", "green")
TRAINING_SCENES = 4000
HELD_OUT_SCENES = 256

# The top left corner of each colour's square.
Scene = dict[str, tuple[int, int]]
Row = dict[str, Any]


def picture(scene: Scene, dice: random.Random) -> bytes:
    pixels = bytearray(level // 4 for level in dice.randbytes(3 * SIDE * SIDE))
    for channel, (left, top) in enumerate(scene.values()):
        for y in range(top, top + SQUARE):
            for x in range(left, left + SQUARE):
                pixels[3 * (y * SIDE + x) + channel] = 255
    return f"P6 {SIDE} {SIDE} 255\n".encode() + pixels


def pointing_row(scene: Scene, dice: random.Random) -> Row:
    """The action is the centre of the square that the prompt names, from -1 to 1."""
    color = dice.choice(COLORS)
    action = [(2 * corner + SQUARE) / SIDE - 1 for corner in scene[color]]
    return {"prompt": f"{color}<image>", "action": action}


def caption_row(scene: Scene, _: random.Random) -> Row:
    """One of 81 captions, such as "red a3 green c1", on a grid of three by three."""
    cell = (SIDE - SQUARE + 1) // 3
    places = (f"{color} {'abc'[x // cell]}{y // cell + 1}" for color, (x, y) in scene.items())
    return {"prompt": "<image>", "text": " ".join(places)}


def write_scenes(lab: Lab, row_of: Callable[[Scene, random.Random], Row]) -> tuple[Path, Path]:
    """Files of rows to train on and to hold out."""
    scenes, questions = random.Random(1), random.Random(2)
    lines = []
    for _ in range(TRAINING_SCENES + HELD_OUT_SCENES):
        scene = {
            color: (scenes.randint(0, SIDE - SQUARE), scenes.randint(0, SIDE - SQUARE))
            for color in COLORS
        }
        image = lab.file(".ppm", picture(scene, scenes))
        lines.append(json.dumps({**row_of(scene, questions), "images": [image.name]}) + "\n")
    return (
        lab.file(".jsonl", "".join(lines[:TRAINING_SCENES]).encode()),
        lab.file(".jsonl", "".join(lines[TRAINING_SCENES:]).encode()),
    )
