"""Scores for answers and boxes."""

from .answers import is_correct
from .grounding import box_iou, matched_iou

__all__ = ["box_iou", "is_correct", "matched_iou"]
