"""Boxes in pixels and in the coordinate bins of the paper's section 3.5.2."""

import math
from collections.abc import Sequence

type Box = tuple[float, float, float, float]  # x1, y1, x2, y2
type Size = tuple[int, int]  # height, width
# A box may pass the photo's edge by this share of the side. More than that is another frame or scale.
OVERSHOOT = 0.1


def clip_box(box: Box, size: Size) -> Box:
    height, width = size
    x1, y1, x2, y2 = (min(max(value, 0), side) for value, side in zip(box, (width, height) * 2, strict=True))
    return x1, y1, x2, y2


def refuse_fractions(box: Box) -> None:
    """They too may pass the edge a little."""
    if max(box) <= 1 + OVERSHOOT and any(value % 1 for value in box):
        raise ValueError(f"the box {box} looks like fractions of the photo's size; boxes are in pixels")


def box_to_bins(box: Box, size: Size, num_bins: int) -> list[int]:
    """The paper's floor(1000 x / W), with the far edge in the last bin."""
    height, width = size
    if any(abs(value / side - 0.5) > 0.5 + OVERSHOOT for value, side in zip(box, (width, height) * 2, strict=True)):
        raise ValueError(f"the box {box} reaches far outside the photo, which is {width} wide and {height} high")
    refuse_fractions(box)
    return [
        min(math.floor(num_bins * value / side), num_bins - 1)
        for value, side in zip(clip_box(box, size), (width, height) * 2, strict=True)
    ]


def bins_to_box(bins: Sequence[int], size: Size, num_bins: int) -> Box:
    """The bins' centres in whole pixels: inside the photo, and at least one pixel wide and high."""
    height, width = size
    x1, y1, x2, y2 = (
        round((index + 0.5) * side / num_bins) for index, side in zip(bins, (width, height) * 2, strict=True)
    )
    x1, y1 = min(x1, width - 1), min(y1, height - 1)
    return x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)
