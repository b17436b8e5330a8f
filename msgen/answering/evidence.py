"""What a fitted score is computed from."""

import math

import torch

from processing_msgen import MSGeNProcessor
from processing_msgen.template_msgen import Output

from ..calibration import Evidence
from .questions import log_probabilities

TINY = 1e-4  # beyond this, certainty says nothing more


def answer_evidence(
    processor: MSGeNProcessor, target: list[int], output: Output, logits: torch.Tensor, direct: float | None
) -> Evidence:
    """`direct` is the answer's log-probability under the direct task, for an answer that was explained."""
    scores, span = log_probabilities(logits, target), output.answer_positions
    evidence = {"written": _log_odds(scores[span.start : span.stop].sum().item())}
    if output.explanation is not None:
        words = [at for at, token in enumerate(target) if token < processor.template.coordinate_id and at not in span]
        evidence["words"] = _log_odds(scores[words].sum().item())
    return evidence if direct is None else evidence | {"direct": _log_odds(direct)}


def box_evidence(processor: MSGeNProcessor, target: list[int], position: int, logits: torch.Tensor) -> Evidence:
    """The first edge chooses among objects, and the others only finish the box."""
    first, *rest = processor.edge_probabilities(target, logits, position).clamp(min=TINY).log().tolist()
    x1, y1, x2, y2 = target[position : position + 4]
    area = (x2 - x1 + 1) * (y2 - y1 + 1) / processor.num_bins**2
    return {"first_edge": first, "other_edges": sum(rest), "area": math.log(area)}


def _log_odds(log_probability: float) -> float:
    probability = min(max(math.exp(log_probability), TINY), 1 - TINY)
    return math.log(probability / (1 - probability))
