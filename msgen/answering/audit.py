"""The evidence test: does the answer depend on what the explanation cites?"""

import dataclasses
import math
import random
from typing import Any

import torch

from processing_msgen.template_msgen import Template

from ..photos import Photo
from ..running import Reader
from .questions import Question, Result, require_direct_task, weigh_directly

# Shares of the answer's probability.
CLEAR_DROP, NO_DROP = 0.25, 0.1
MIN_PROBABILITY = 0.01
VERDICTS = {
    "supported": "The answer depends on what the cited boxes show.",
    "guess": "The model gives this answer about as readily without the photo.",
    "unsupported": "The answer depends on the photo, but the test does not tie it to the cited boxes.",
    "uncited": "The answer depends on the photo, but no box is cited to test.",
    "unlikely": "Asked without explaining, the model hardly ever gives this answer, so there is nothing to test.",
}

type Cells = tuple[int, int, int, int]  # x1, y1, x2, y2 in pixels of the model's input


def audit(read: Reader, template: Template, question: Question, result: Result) -> dict[str, Any]:
    """The answer's probability under the direct task, on the photo and on four altered copies."""
    require_direct_task(read, "the evidence test uses")
    photo = question.photo
    visible = {"blind": torch.zeros_like(photo.pixels[0], dtype=torch.bool)}
    if boxes := list(dict.fromkeys(_cells(region["box"], photo) for region in result["regions"])):
        rng = random.Random(photo.key + question.text.encode())  # so that a test can be repeated
        cited, moved = _covered(boxes, photo), _covered([_moved(box, photo, rng) for box in boxes], photo)
        visible |= {"hidden": ~cited, "kept": cited, "random": ~moved}
    # Zero is the mean colour, once pixels are normalised.
    copies = {name: Photo(photo.pixels.where(mask, 0), photo.size) for name, mask in visible.items()}
    photos = {"original": photo, **copies}
    asked = [dataclasses.replace(question, photo=copy) for copy in photos.values()]
    scores = weigh_directly(read.apart(), template, asked, [result["answer"]] * len(asked))
    found = dict(zip(photos, map(math.exp, scores), strict=True))
    verdict = judge(**found)
    return {name: found.get(name) for name in ("original", "hidden", "kept", "random", "blind")} | {
        "verdict": verdict,
        "reason": VERDICTS[verdict],
    }


def judge(original: float, blind: float, **others: float) -> str:
    """Random boxes often cover part of a large cited one. Then it counts that the cited ones are enough."""
    if original < MIN_PROBABILITY:
        return "unlikely"
    if others and (drop := original - others["hidden"]) > CLEAR_DROP * original:
        are_enough = others["kept"] >= (1 - NO_DROP) * original > blind
        if are_enough or drop > 2 * (original - others["random"]):
            return "supported"
    if blind >= (1 - NO_DROP) * original:
        return "guess"
    return "unsupported" if others else "uncited"


def _cells(box: list[float], photo: Photo) -> Cells:
    side, (height, width) = photo.pixels.shape[-1], photo.size
    x1, y1, x2, y2 = (
        min(max(value / extent, 0), 1) * side for value, extent in zip(box, (width, height) * 2, strict=True)
    )
    return math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)


def _moved(box: Cells, photo: Photo, rng: random.Random) -> Cells:
    """Anywhere in the photo, even over a cited box."""
    side, width, height = photo.pixels.shape[-1], box[2] - box[0], box[3] - box[1]
    x, y = rng.randint(0, side - width), rng.randint(0, side - height)
    return x, y, x + width, y + height


def _covered(boxes: list[Cells], photo: Photo) -> torch.Tensor:
    mask = torch.zeros_like(photo.pixels[0], dtype=torch.bool)
    for x1, y1, x2, y2 in boxes:
        mask[y1:y2, x1:x2] = True
    return mask
