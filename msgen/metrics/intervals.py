"""Scores with confidence intervals. Questions on one photo are not independent, so the bootstrap draws photos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

RESAMPLES = 1000


@dataclass
class Estimate:
    """Times 100. The interval holds 95%, and is `None` for a single photo."""

    score: float
    interval: list[float] | None
    count: int


def estimate(
    terms: Any, photos: Sequence[Any], resamples: int, finish: Callable[[np.ndarray], np.ndarray] | None = None
) -> Estimate:
    """The mean of `terms`, (rows,); or `finish` of their sum, (rows, k). `photos` names each row's photo."""
    if finish is None:
        terms, finish = np.column_stack([terms, np.ones(len(terms))]), lambda sums: sums[..., 0] / sums[..., 1]
    groups = np.unique(photos, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(groups, column) for column in terms.T])
    interval = None
    if resamples and (count := len(sums)) > 1:
        rng = np.random.default_rng(0)
        drawn = [np.bincount(rng.integers(count, size=count), minlength=count) @ sums for _ in range(resamples)]
        interval = np.percentile(100 * finish(np.array(drawn)), [2.5, 97.5]).tolist()
    return Estimate(100 * float(finish(sums.sum(0))), interval, len(terms))
