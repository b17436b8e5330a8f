r"""The notation for grounded text: `the [cup](172, 18, 410, 306) is white`.

A backslash makes `[`, `]` or `\` literal. Brackets that do not form a region are literal anyway.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from .boxes_msgen import Box, refuse_fractions


class Region(NamedTuple):
    """A phrase and its box, in pixels of the upright photo."""

    label: str
    box: Box


type Piece = str | Region

MAX_CHARACTERS = {"question": 4_000, "answer": 4_000, "explanation": 40_000}
MAX_BOXES = 500

_ESCAPE = re.compile(r"\\([\[\]\\])")
# Escapes match first, so an escaped bracket never opens a region. Parentheses hold a box if they start with a number.
_TOKEN = re.compile(r"\\[\[\]\\]|\[(?P<label>(?:\\.|[^\[\]\\])*)\]\((?P<box>\s*[-+.]?\d[^()\[\]]*)\)", re.DOTALL)


def parse_notation(text: str) -> list[Piece]:
    """Split `text` into plain strings and regions. Raises `ValueError` on a malformed box."""
    pieces: list[Piece] = []
    start = 0
    for match in _TOKEN.finditer(text):
        if match["box"] is not None:
            pieces.append(_unescape(text[start : match.start()]))
            pieces.append(Region(_unescape(match["label"]).strip(), _parse_box(match)))
            start = match.end()
    pieces.append(_unescape(text[start:]))
    return [piece for piece in pieces if piece]


def format_notation(pieces: Iterable[Piece]) -> str:
    """The inverse of `parse_notation`."""
    return "".join(_escape(piece) if isinstance(piece, str) else _format_region(piece) for piece in pieces)


def find_regions(text: str) -> list[Region]:
    return [piece for piece in parse_notation(text) if isinstance(piece, Region)]


def check_text(text: object, name: str) -> str:
    """A question, answer or explanation without its outer spaces. Raises `ValueError` if no model could take it."""
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"the {name} must be text that is not empty, not {text!r}")
    if len(text) > MAX_CHARACTERS[name]:
        raise ValueError(f"the {name} has {len(text):,} characters, but the limit is {MAX_CHARACTERS[name]:,}")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise ValueError(f"the {name} holds bytes that are not valid Unicode: {text!a}")
    if len(regions := find_regions(text) if name != "answer" and "](" in text else []) > MAX_BOXES:
        raise ValueError(f"the {name} has {len(regions)} boxes, but the limit is {MAX_BOXES}")
    for region in regions:
        refuse_fractions(region.box)
    return text.strip()


def _parse_box(match: re.Match[str]) -> Box:
    try:
        x1, y1, x2, y2 = box = [float(number) for number in match["box"].split(",")]
    except ValueError:
        raise ValueError(f"{match[0]!r} needs four numbers: [label](x1, y1, x2, y2)") from None
    if not all(map(math.isfinite, box)):
        raise ValueError(f"{match[0]!r} needs finite numbers")
    if x2 < x1 or y2 < y1:
        raise ValueError(f"{match[0]!r} has reversed corners: boxes are (x1, y1, x2, y2), not (x, y, width, height)")
    return x1, y1, x2, y2


def _unescape(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def _escape(text: str) -> str:
    return re.sub(r"[\[\]\\]", r"\\\g<0>", text)


def _format_region(region: Region) -> str:
    numbers = ", ".join(f"{number:.10g}" for number in region.box)
    return f"[{_escape(region.label)}]({numbers})"
