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
