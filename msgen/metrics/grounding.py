"""Overlap of predicted and reference boxes."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

Boxes = Sequence[Sequence[float]]


def box_iou(first: Boxes, second: Boxes) -> np.ndarray:
    """The IoU of every pair, (len(first), len(second)), for continuous x1, y1, x2, y2."""
    a, b = np.reshape(first, (-1, 1, 4)).astype(float), np.reshape(second, (1, -1, 4)).astype(float)
    overlap = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - overlap
    return np.divide(overlap, union, out=np.zeros_like(overlap), where=union > 0)


def matched_iou(predicted: Boxes, references: Boxes) -> float:
    """Mean IoU under the best one-to-one matching. A box without a partner, on either side, counts as zero."""
    iou = box_iou(predicted, references)
    return float(iou[linear_sum_assignment(iou, maximize=True)].sum() / max(*iou.shape, 1))


def union_iou(predicted: Boxes, references: Boxes) -> float:
    """The IoU of all that the predicted boxes cover with all that the reference boxes cover. Exact, with no raster."""
    boxes = np.array([*predicted, *references], float).reshape(-1, 2, 2)
    cuts = np.sort(boxes.reshape(-1, 2), axis=0).T  # the edges cut the plane into cells, (x and y, edges)
    spans = (boxes[:, 0, :, None] <= cuts[:, :-1]) & (cuts[:, 1:] <= boxes[:, 1, :, None])
    first, second = (part[:, 0].T @ part[:, 1] for part in (spans[: len(predicted)], spans[len(predicted) :]))
    widths, heights = cuts[:, 1:] - cuts[:, :-1]
    union = widths @ (first | second) @ heights
    return float(widths @ (first & second) @ heights / union) if union else 0.0
