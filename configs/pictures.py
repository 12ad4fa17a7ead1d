"""Drawn pictures of circles to count, for the rows of the `blank` task."""

import io
import random
from typing import Any

from PIL import Image, ImageDraw

QUESTION = "How many circles are not red? Answer with a number."
_MOST, _CELL = 4, 128


def task(row: dict[str, Any]) -> dict[str, Any]:
    """Give a different picture for each number. Each answer from 1 to 4 is as common."""
    blue = 1 + row["number"] % _MOST
    return {"prompt": QUESTION, "image": _drawn(blue, row["number"]), "answer": str(blue)}


def _drawn(blue: int, seed: int) -> bytes:
    chance, picture = random.Random(seed), Image.new("RGB", (4 * _CELL, 4 * _CELL), "white")
    colours = ["blue"] * blue + ["red"] * chance.randint(1, _MOST)
    for cell, colour in zip(chance.sample(range(16), len(colours)), colours, strict=True):
        centre = [_CELL * (place + chance.uniform(0.4, 0.6)) for place in divmod(cell, 4)]
        ImageDraw.Draw(picture).circle(centre, chance.randint(32, 46), colour)
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
