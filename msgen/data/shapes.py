"""Seeded scenes of coloured shapes, with questions that are answered by finding one or two of them."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from processing_msgen import Region, format_notation

from ..tasks import CAPTION, locating
from .records import Record

SIZE = 96
SIDES = (18, 34)
COLOURS = {
    "red": (220, 40, 40),
    "green": (30, 160, 60),
    "blue": (40, 80, 220),
    "yellow": (235, 200, 30),
    "purple": (150, 60, 190),
    "black": (25, 25, 25),
}
KINDS = ("circle", "square", "triangle", "cross")
# Shapes are compared along an axis only when their centres are this many pixels apart on it.
MARGIN = 10


class Shape(NamedTuple):
    kind: str
    colour: str
    box: tuple[int, int, int, int]

    def region(self, label: str) -> Region:
        return Region(label, self.box)

    def centre(self, axis: int) -> float:
        return (self.box[axis] + self.box[axis + 2]) / 2


def shape_records(index: int, seed: int, folder: Path) -> Iterator[Record]:
    """Draw scene number `index` into `folder` and yield its questions."""
    rng = random.Random(f"{seed}/{index}")
    shapes = sample_scene(rng)
    image = folder / f"{index}.png"
    draw_scene(shapes).save(image)
    for kind, question, answer, explanation in _questions(shapes, rng):
        yield {
            "id": f"{index}-{kind}",
            "image": str(image),
            "question": question,
            "answer": answer,
            "explanation": format_notation(explanation),
            "type": kind,
        }


def phase_one_records(index: int, seed: int, folder: Path) -> Iterator[Record]:
    """A caption of that scene, from left to right, and one of its shapes to locate."""
    rng = random.Random(f"{seed}/{index}")
    shapes, image = sorted(sample_scene(rng), key=lambda shape: shape.centre(0)), str(folder / f"{index}.png")
    caption = " and ".join(f"a {shape.colour} {shape.kind}" for shape in shapes)
    yield {"id": f"{index}-caption", "image": image, "question": CAPTION, "answer": caption}
    shape = rng.choice(shapes)
    phrase = rng.choice([shape.kind, f"{shape.colour} shape", f"{shape.colour} {shape.kind}"])
    yield {"id": f"{index}-locate", "image": image, **locating(phrase, shape.box)}


def sample_scene(rng: random.Random) -> list[Shape]:
    """Two to four shapes that do not touch, no two of one kind or colour."""
    count = rng.randint(2, 4)
    boxes: list[tuple[int, int, int, int]] = []
    while len(boxes) < count:
        side = rng.randint(*SIDES)
        x, y = rng.randint(0, SIZE - side), rng.randint(0, SIZE - side)
        if all(x > x2 + 1 or y > y2 + 1 or x + side + 1 < x1 or y + side + 1 < y1 for x1, y1, x2, y2 in boxes):
            boxes.append((x, y, x + side, y + side))
        elif rng.random() < 0.02:  # the earlier shapes may have left no room
            boxes.clear()
    return [
        Shape(*parts) for parts in zip(rng.sample(KINDS, count), rng.sample(list(COLOURS), count), boxes, strict=True)
    ]


def draw_scene(shapes: list[Shape]) -> Image.Image:
    image = Image.new("RGB", (SIZE, SIZE), "white")
    draw = ImageDraw.Draw(image)
    for kind, colour, (x1, y1, x2, y2) in shapes:
        fill, third = COLOURS[colour], (x2 - x1) // 3
        x2, y2 = x2 - 1, y2 - 1  # Pillow includes the far edge
        if kind == "circle":
            draw.ellipse((x1, y1, x2, y2), fill)
        elif kind == "square":
            draw.rectangle((x1, y1, x2, y2), fill)
        elif kind == "triangle":
            draw.polygon([(x1, y2), ((x1 + x2) / 2, y1), (x2, y2)], fill)
        else:
            draw.rectangle((x1 + third, y1, x2 - third, y2), fill)
            draw.rectangle((x1, y1 + third, x2, y2 - third), fill)
    return image


def _questions(shapes: list[Shape], rng: random.Random) -> Iterator[tuple[str, str, str, list[str | Region]]]:
    shape = rng.choice(shapes)
    explanation: list[str | Region] = ["the ", shape.region(shape.kind), f" is {shape.colour}"]
    yield "colour", f"What colour is the {shape.kind}?", shape.colour, explanation

    shape = rng.choice(shapes)
    explanation = ["the ", shape.region(f"{shape.colour} shape"), f" is a {shape.kind}"]
    yield "shape", f"What is the {shape.colour} shape?", shape.kind, explanation

    first, second = rng.sample(shapes, 2)
    axis = rng.randrange(2)
    offset = first.centre(axis) - second.centre(axis)
    if abs(offset) >= MARGIN:
        sides = (("left of", "right of"), ("above", "below"))[axis]
        side = sides[offset > 0]
        question = f"Is the {first.kind} {sides[0]} or {sides[1]} the {second.colour} shape?"
        explanation = ["the ", first.region(first.kind), f" is {side} the ", second.region(f"{second.colour} shape")]
        yield "relation", question, side.removesuffix(" of"), explanation
