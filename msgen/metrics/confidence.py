"""How well scores foretell what is right."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata

BINS = 10


def confidence_scores(scores: Sequence[float], outcomes: Sequence[float]) -> dict[str, float | None]:
    """Expected calibration error over ten equal steps of score; Brier scores, also of the best constant; AUROC."""
    given, hits = np.array(scores, float), np.array(outcomes, float)
    bins = np.minimum(given * BINS, BINS - 1).astype(int)
    is_right, auroc = hits >= 0.5, None
    if 0 < (right := int(is_right.sum())) < len(hits):
        auroc = float((rankdata(given)[is_right].sum() - right * (right + 1) / 2) / (right * (len(hits) - right)))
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
