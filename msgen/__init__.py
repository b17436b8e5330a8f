"""MSGeN answers a question about a photo and explains the answer in words and boxes.

Importing this registers the Auto classes and the `explained-vqa` pipeline.
"""

from .building import from_scratch, train_tokenizer, warm_start
from .drawing import draw
from .pipeline import ExplainedVQAPipeline, load
from .smolvlm import from_smolvlm

__all__ = ["ExplainedVQAPipeline", "draw", "from_scratch", "from_smolvlm", "load", "train_tokenizer", "warm_start"]
