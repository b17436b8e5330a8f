"""Fitted scores: logistic regressions from a result's evidence to the chance that it is right."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit
from transformers.utils import cached_file

from .data.streaming import reading

CALIBRATION_FILE = "calibration.json"
RIDGE = 1.0

type Evidence = dict[str, float]


@dataclasses.dataclass
class Calibration:
    """
    Attributes:
        fits: For `explained` and `direct` answers and for a `box`: a `bias`, and a weight for each piece of evidence.
        sample: Values of the weights that it was fitted to. It is not applied to any others.
        sampling: The settings of the sampling that it was fitted to, or `None` for a search.
    """

    fits: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)
    sample: list[float] = dataclasses.field(default_factory=list)
    sampling: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        with reading(f"{path} is not a file of fitted scores"):
            content = json.loads(Path(path).read_bytes())
            fits = {kind: {name: float(value) for name, value in fit.items()} for kind, fit in content["fits"].items()}
            return cls(fits, list(map(float, content["sample"])), content.get("sampling"))

    @classmethod
    def of_checkpoint(cls, name: str, revision: str | None = None) -> Self:
        """An empty one, if the folder or repository has none."""
        try:
            path = name and cached_file(name, CALIBRATION_FILE, revision=revision)
        except (OSError, ValueError):  # fmt: skip
            path = None
        return cls.read(path) if path else cls()

    def write(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(dataclasses.asdict(self)) + "\n")

    def for_model(self, model: Any) -> Self:
        """Itself, or an empty one if the weights are others. Rounding to bf16 does not make them others."""
        if not self.fits or any(value.is_meta for value in model.parameters()):
            return type(self)()
        sample = weight_sample(model)
        is_same = len(sample) == len(self.sample) and np.allclose(sample, self.sample, rtol=2**-7, atol=1e-5)
        return self if is_same else type(self)()

    def has(self, kind: str | None) -> bool:
        return kind in self.fits

    def score(self, kind: str | None, evidence: Evidence) -> float | None:
        if kind not in self.fits or {*evidence, "bias"} != set(self.fits[kind]):
            return None
        return apply_fit(self.fits[kind], evidence)


def weight_sample(model: Any) -> list[float]:
    values = [value.detach().flatten() for _, value in sorted(model.named_parameters())]
    return torch.cat([value[len(value) // 3 :: len(value) // 2 + 1].float().cpu() for value in values]).tolist()


def apply_fit(fit: dict[str, float], evidence: Evidence) -> float:
    return float(expit(fit["bias"] + sum(fit[name] * value for name, value in evidence.items())))


def fit_logistic(rows: list[Evidence], outcomes: list[float]) -> dict[str, float]:
    """By Newton's method. Platt's targets keep the fit finite when every outcome is the same."""
    names, hits = list(rows[0]), np.array(outcomes, float)
    values = np.array([[row[name] for name in names] for row in rows])
    mean, spread = values.mean(0), np.maximum(values.std(0), 0.1)
    inputs = np.column_stack([(values - mean) / spread, np.ones(len(rows))])
    low, high = 1 / (len(hits) - hits.sum() + 2), 1 - 1 / (hits.sum() + 2)
    targets, ridge = low + (high - low) * hits, np.diag([RIDGE] * len(names) + [0.0])
    weights = np.zeros(len(names) + 1)
    for _ in range(50):
        p = expit(inputs @ weights)
        step = np.linalg.solve((inputs.T * (p * (1 - p))) @ inputs + ridge, inputs.T @ (p - targets) + ridge @ weights)
        weights -= step / max(1, np.abs(step).max())
    slopes = weights[:-1] / spread
    return {**dict(zip(names, slopes.tolist(), strict=True)), "bias": float(weights[-1] - slopes @ mean)}
