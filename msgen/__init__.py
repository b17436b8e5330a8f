"""MSGeN answers a question about a photo and explains the answer in words and boxes.

Importing this registers the Auto classes and the `explained-vqa` pipeline.
"""

from .adapters import add_adapter, lora_config, push_adapter
from .building import from_scratch, train_tokenizer, warm_start
from .checkpoints import load_checkpoint
from .drawing import draw
from .fitting import calibrate
from .florence import from_florence
from .pipeline import ExplainedVQAPipeline, load
from .smolvlm import from_smolvlm

__all__ = [
    "ExplainedVQAPipeline",
    "add_adapter",
    "calibrate",
    "draw",
    "from_florence",
    "from_scratch",
    "from_smolvlm",
    "load",
    "load_checkpoint",
    "lora_config",
    "push_adapter",
    "train_tokenizer",
    "warm_start",
]
