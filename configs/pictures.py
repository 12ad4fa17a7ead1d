"""Drawn pictures of four coloured shapes, for the rows of the `blank` task."""

import io
import random
from typing import Any

from PIL import Image, ImageDraw

QUESTION = "What color is the shape below the top left one? Answer with one word."
COLORS = "Red", "Green", "Blue", "Yellow", "Purple", "Black"
_CENTRES = (128, 384), (128, 128), (384, 128), (384, 384)


def task(row: dict[str, Any]) -> dict[str, Any]:
    """Give a different picture for each number."""
    chance, picture = random.Random(row["number"]), Image.new("RGB", (512, 512), "white")
    colors = chance.sample(COLORS, len(_CENTRES))
    for (x, y), color in zip(_CENTRES, colors, strict=True):
        circle = x + chance.randint(-20, 20), y + chance.randint(-20, 20), chance.randint(70, 100)
        sides, turn = chance.choice([3, 4, 6, 60]), chance.randrange(360)
        ImageDraw.Draw(picture).regular_polygon(circle, sides, turn, color)
    picture.save(file := io.BytesIO(), "PNG")
    return {"prompt": QUESTION, "image": file.getvalue(), "answer": colors[0]}
