"""MSGeN answers a question about a photo and explains the answer in words and boxes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .building import from_scratch, train_tokenizer, warm_start
    from .drawing import draw
    from .pipeline import ExplainedVQAPipeline, load

__all__ = ["ExplainedVQAPipeline", "draw", "from_scratch", "load", "train_tokenizer", "warm_start"]

# Imported on first use, so that `msgen --help` does not wait for torch.
_MODULES = {
    "ExplainedVQAPipeline": "pipeline",
    "draw": "drawing",
    "from_scratch": "building",
    "load": "pipeline",
    "train_tokenizer": "building",
    "warm_start": "building",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)
