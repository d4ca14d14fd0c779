"""Generated pictures of one coloured shape, with captions and questions that are made by rule."""

import json
import random
from pathlib import Path

from rawloop.data.cache import built_once
from rawloop.errors import say

COLOURS = ("red", "green", "blue", "yellow")
SIDE = 32


def build_sample() -> list[tuple[str, str, float]]:
    """Return each source's name, path and weight. The files are made once."""
    say("No datasets: using generated pictures of shapes, with captions and with questions.")
    folder = built_once("pictures-1", write_pictures)
    return [("captions", str(folder / "captions.json"), 1), ("questions", str(folder / "questions.json"), 3)]


def write_pictures(folder: Path, count: int = 2000) -> None:
    """Each picture belongs to one row, so a held-out question is about a picture that was never trained on."""
    from PIL import Image, ImageDraw

    draw = random.Random(0)
    captions, questions = [], []
    for index in range(count):
        colour, shape, side = draw.choice(COLOURS), draw.choice(["bar", "pole"]), draw.choice(["left", "right"])
        x, y = draw.randint(6, 10) + 16 * (side == "right"), draw.randint(8, 24)
        half_width, half_height = (7, 2) if shape == "bar" else (2, 7)
        picture = Image.new("RGB", (SIDE, SIDE), "gray")
        ImageDraw.Draw(picture).rectangle([x - half_width, y - half_height, x + half_width, y + half_height], colour)
        picture.save(folder / f"{index}.png")
        asked = {"What colour is it?": colour, "Is it a bar or a pole?": shape, "Which side is it on?": side}
        question = draw.choice(list(asked))
        if index % 4:
            questions.append({"image": f"{index}.png", "question": question, "answer": asked[question]})
        else:
            captions.append({"image": f"{index}.png", "caption": f"A {colour} {shape} on the {side}."})
    for name, rows in (("captions", captions), ("questions", questions)):
        (folder / f"{name}.json").write_text(json.dumps(rows), encoding="utf-8")
