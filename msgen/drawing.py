"""The paper's kind of figure: each box in a colour, and its words in that colour in the sentence below."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from processing_msgen import PhotoInput, Region, load_photo, parse_notation

from .data.records import first_reference, references

# Dark enough to read on white. The first few also differ for people with red-green colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#008a63", "#b0369b", "#8a6d00", "#5a3fc0", "#c1121f", "#00798c")
INK, FAINT = "#1a1a1a", "#666666"
SIDES = (480, 1024)  # the photo's longer side is brought into this range
type Run = tuple[str, str]  # text and its colour


def draw(image: PhotoInput, result: Mapping[str, Any], question: str | None = None) -> Image.Image:
    """Draw a pipeline result, or a record, on its photo."""
    photo = load_photo(image)
    scale = min(max(*photo.size, SIDES[0]), SIDES[1]) / max(photo.size)
    photo = photo.resize((max(round(photo.width * scale), 1), max(round(photo.height * scale), 1)))
    width = max(photo.width, SIDES[0])
    font = _font(round(width / 26))
    margin, line_height = round(width / 40), round(width / 19)

    pieces = parse_notation(first_reference(result, "explanation") or "")
    regions = [piece for piece in pieces if isinstance(piece, Region)]
    colours = dict(zip(dict.fromkeys(region.box for region in regions), itertools.cycle(PALETTE)))
    paragraphs = [[(question, FAINT)]] if question else []
    if pieces:
        runs = [(p, INK) if isinstance(p, str) else (p.label or "[box]", colours[p.box]) for p in pieces]
        paragraphs.append([("Because ", INK), *runs, (".", INK)])
    paragraphs.append([(f"Answer: {' / '.join(references(result, 'answer'))}", INK)])
    lines = [line for runs in paragraphs for line in _wrap(runs, font, width - 2 * margin)]

    figure = Image.new("RGB", (width, photo.height + 2 * margin + len(lines) * line_height), "white")
    pen = ImageDraw.Draw(photo)
    stroke = max(round(width / 160), 2)
    for box, colour in colours.items():
        x1, y1, x2, y2 = (value * scale for value in box)
        corners = (x1, y1, max(x2 - 1, x1), max(y2 - 1, y1))
        pen.rectangle(corners, outline="white", width=stroke + 1)  # a light rim shows on any background
        pen.rectangle(corners, outline=colour, width=stroke)
    figure.paste(photo, ((width - photo.width) // 2, 0))
    pen = ImageDraw.Draw(figure)
    for number, line in enumerate(lines):
        for x, (text, colour) in line:
            pen.text((margin + x, photo.height + margin + number * line_height), text, fill=colour, font=font)
    return figure


def _font(size: int) -> Any:
    """DejaVu Sans covers accents, Greek and Cyrillic; Pillow's own font has little beyond ASCII."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def _wrap(runs: list[Run], font: Any, width: int) -> Iterator[list[tuple[float, Run]]]:
    """Lines of words with their x positions."""
    line: list[tuple[float, Run]] = []
    x = 0.0
    for text, colour in runs:
        for word in re.findall(r"\S{1,20}|\s+", text):
            length = font.getlength(" " if word.isspace() else word)
            if word.isspace():
                x += length
                continue
            if line and x + length > width and word != ".":
                yield line
                line, x = [], 0.0
            line.append((x, (word, colour)))
            x += length
    yield line
