"""Overlap of predicted and reference boxes, as continuous x1, y1, x2, y2."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

Boxes = Sequence[Sequence[float]]


def box_iou(first: Boxes, second: Boxes) -> np.ndarray:
    """The IoU of every pair, (len(first), len(second)). An explanation has too few boxes for arrays to be faster."""
    return np.array([_iou(a, b) for a in first for b in second], float).reshape(len(first), len(second))


def _iou(a: Sequence[float], b: Sequence[float]) -> float:
    (x1, y1, x2, y2), (left, top, right, bottom) = a, b
    if x2 <= left or right <= x1 or y2 <= top or bottom <= y1:
        return 0.0
    shared = (min(x2, right) - max(x1, left)) * (min(y2, bottom) - max(y1, top))
    return shared and shared / ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - shared)


def matched_iou(predicted: Boxes, references: Boxes) -> float:
    """Mean IoU under the best one-to-one matching. A box without a partner, on either side, counts as zero."""
    iou = box_iou(predicted, references)
    return float(sum(iou[linear_sum_assignment(iou, maximize=True)].tolist()) / max(*iou.shape, 1))


def union_iou(predicted: Boxes, references: Boxes) -> float:
    """The IoU of all that the predicted boxes cover with all that the reference boxes cover."""
    return float(union_ious([(predicted, references)])[0])


def union_ious(pairs: Sequence[tuple[Boxes, Boxes]]) -> np.ndarray:
    """Exact, with no raster: the boxes' edges cut the plane into cells, and each is covered or not."""
    alike, scores = defaultdict(list), np.zeros(len(pairs))
    for index, (predicted, references) in enumerate(pairs):
        if len(predicted) and len(references):
            alike[len(predicted), len(references)].append(index)
    for (count, others), indices in alike.items():
        for rows in map(list, itertools.batched(indices, 1 + 10**6 // (count + others) ** 2, strict=False)):
            boxes = np.array([[*pairs[row][0], *pairs[row][1]] for row in rows], float).mT  # (rows, 4, boxes)
            low, high = boxes[:, :2], boxes[:, 2:]
            cuts = np.sort(np.concatenate([low, high], -1))  # (rows, x and y, edges)
            spans = (low[..., None] <= cuts[:, :, None, :-1]) & (cuts[:, :, None, 1:] <= high[..., None])
            first, second = (part[:, 0].mT @ part[:, 1] for part in np.split(spans, [count], axis=2))
            sides = np.diff(cuts)
            areas = sides[:, 0, :, None] * sides[:, 1, None]
            shared, union = ((areas * cells).sum((1, 2)) for cells in (first & second, first | second))
            scores[rows] = np.divide(shared, union, out=np.zeros(len(rows)), where=union > 0)
    return scores
