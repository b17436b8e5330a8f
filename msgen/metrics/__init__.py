"""Scores for answers, explanations and boxes. `msgen.metrics.modules` has them as `evaluate.Metric` classes."""

from .answers import answer_score, is_correct
from .grounding import box_iou, matched_iou, union_iou
from .placeholders import Placeholders
from .scoring import score_predictions

__all__ = ["Placeholders", "answer_score", "box_iou", "is_correct", "matched_iou", "score_predictions", "union_iou"]
