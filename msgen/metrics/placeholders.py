"""Grounded explanations as plain text, for the text scores (the paper's section 4.3)."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.optimize import linear_sum_assignment

from processing_msgen import Box, Piece, Region

from .grounding import box_iou


@dataclass(frozen=True)
class Placeholders:
    """The references' boxes are numbered in order, and a predicted box takes the number of its partner.

    Partners are assigned one to one, for the largest total IoU. A box without one gets a number that no reference has.

    Attributes:
        min_iou: Boxes that overlap less are never partners. The paper names no threshold; 0 is its most lenient sense.
        placeholder: `{}` stands for the number. The default becomes two tokens, as GQA-REX's indices do.
        keep_labels: Also score the labels. A model without them ("w/o cls") then cannot be compared.
    """

    min_iou: float = 0.5
    placeholder: str = "#{}"
    keep_labels: bool = False

    def __call__(self, prediction: list[Piece], references: Sequence[list[Piece]]) -> tuple[str, list[str]]:
        known: list[tuple[Box, int]] = []  # every mention, so that a box cited twice can be matched twice
        texts = []
        for pieces in [*references, prediction]:
            boxes = [piece.box for piece in pieces if isinstance(piece, Region)]
            numbers = self._numbers(boxes, known)
            known += zip(boxes, numbers, strict=True)
            queue = iter(numbers)
            texts.append("".join(p if isinstance(p, str) else self._spell(p.label, next(queue)) for p in pieces))
        return texts[-1], texts[:-1]

    def _numbers(self, boxes: list[Box], known: list[tuple[Box, int]]) -> list[int]:
        given: dict[Box, int] = {}
        if boxes and known:
            iou = box_iou(boxes, [box for box, _ in known])
            rows, columns = linear_sum_assignment(iou * (iou >= self.min_iou), maximize=True)
            for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
                if iou.item(row, column) >= self.min_iou:
                    given.setdefault(boxes[row], known[column][1])
        last = max((number for _, number in known), default=0)
        for box in boxes:
            if box not in given:
                last = given[box] = last + 1
        return [given[box] for box in boxes]

    def _spell(self, label: str, number: int) -> str:
        return f" {label if self.keep_labels else ''} {self.placeholder.replace('{}', str(number))} "
