"""What the pipeline does with one batch of questions."""

from .batch import Wishes, answer
from .questions import Question

__all__ = ["Question", "Wishes", "answer"]
