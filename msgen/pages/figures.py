"""A result on its photo, in HTML."""

import base64
import io
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jinja2
import numpy as np
from PIL import Image

from processing_msgen import PhotoInput, clip_box, load_photo, parse_notation, photo_size

from ..data.records import first_reference, references
from ..drawing import PALETTE

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
)
TEMPLATES.globals["palette"] = PALETTE


class Picture(NamedTuple):
    """A small copy of a photo, for a page to carry."""

    image: Image.Image
    address: str
    size: tuple[int, int]  # the original's height and width

    @classmethod
    def of(cls, source: PhotoInput, side: int) -> Self:
        image = load_photo(source, min_side=side)
        image.thumbnail((side, side))
        return cls(image, data_address(jpeg(image), "image/jpeg"), photo_size(source))

    def lit(self, attention: list[list[float]]) -> str:
        """The address of a copy that is dark wherever the attention is not."""
        weights = np.sqrt(np.divide(attention, np.max(attention)))
        light = Image.fromarray(np.uint8(40 + 215 * weights)).resize(self.image.size, Image.Resampling.BILINEAR)
        return data_address(jpeg(Image.composite(self.image, Image.new("RGB", light.size), light)), "image/jpeg")


def figure(picture: Picture | None, result: Mapping[str, Any]) -> dict[str, Any]:
    """What the `figure` macro shows of a result or a record. Boxes are numbered, since colour alone would not do."""
    pieces = parse_notation(first_reference(result, "explanation") or "")
    numbers: dict[Any, int] = {}
    words = [
        (piece, 0)
        if isinstance(piece, str)
        else (piece.label or "box", numbers.setdefault(piece.box, len(numbers) + 1))
        for piece in pieces
    ]
    boxes = []
    if picture is not None:
        height, width = picture.size
        for box, number in numbers.items():
            x1, y1, x2, y2 = np.divide(clip_box(box, picture.size), (width, height) * 2) * 100
            boxes.append({"number": number, "left": x1, "top": y1, "width": x2 - x1, "height": y2 - y1})
    boxes.sort(key=lambda box: -box["width"] * box["height"])  # small ones on top, where the pointer can reach them
    answer = " / ".join(dict.fromkeys(references(result, "answer") or references(result, "withheld")))
    return {"picture": picture, "words": words, "boxes": boxes, "answer": answer}


def jpeg(image: Image.Image, quality: int = 80) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality, comment=b"")
    return buffer.getvalue()


def data_address(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
