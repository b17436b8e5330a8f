"""The tuned inference path. It works on a twin of the model, so training and saving always get the original."""

from .tree import StateTree
from .twin import is_tunable, make_twin, weights_signature

__all__ = ["StateTree", "is_tunable", "make_twin", "weights_signature"]
