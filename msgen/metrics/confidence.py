"""How well scores foretell what is right."""

from collections.abc import Sequence
from typing import Any

import numpy as np

BINS = 10


def confidence_scores(scores: Sequence[float], outcomes: Sequence[float]) -> dict[str, Any]:
    """Expected calibration error over ten equal steps of score; Brier scores, also of the best constant; AUROC."""
    given, hits = np.array(scores, float), np.array(outcomes, float)
    bins = np.minimum(given * BINS, BINS - 1).astype(int)
    is_right, auroc = hits >= 0.5, None
    if 0 < (right := int(is_right.sum())) < len(hits):
        wrong = np.sort(given[~is_right])  # a tie counts half
        below = sum(wrong.searchsorted(given[is_right], side).sum() for side in ("left", "right")) / 2
        auroc = float(below / (right * len(wrong)))
    return {
        "count": len(hits),
        "ece": float(np.abs(np.bincount(bins, given - hits)).sum() / len(hits)),
        "brier": float(np.mean((given - hits) ** 2)),
        "constant_brier": float(hits.var()),
        "auroc": auroc,
    }


def risk_coverage(scores: Sequence[float], outcomes: Sequence[float]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each distinct score as `min_score`, from the highest: it, the share answered, and the error among those."""
    levels, groups = np.unique(-np.array(scores, float), return_inverse=True)
    answered, wrong = (np.bincount(groups, weights).cumsum() for weights in (None, 1 - np.array(outcomes, float)))
    return -levels, answered / len(groups), wrong / answered


def format_confidence(found: dict[str, Any]) -> str:
    text = "calibration error {ece:.3f}, Brier score {brier:.3f} (a constant gets {constant_brier:.3f})".format(**found)
    return text if found["auroc"] is None else f"{text}, AUROC {found['auroc']:.3f}"
