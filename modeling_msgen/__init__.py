"""The network. Importing this registers MSGeN's config, model and processor with the Auto classes."""

import transformers

import processing_msgen  # noqa: F401
from configuration_msgen import MSGeNConfig

from .generation_msgen import MSGeNLogitsProcessor
from .modeling_msgen import AUTO_CLASSES, MSGeNForExplainedVQA, MSGeNOutput
from .parts_msgen import register_part

for _name in AUTO_CLASSES:
    getattr(transformers, _name).register(MSGeNConfig, MSGeNForExplainedVQA, exist_ok=True)

__all__ = ["MSGeNConfig", "MSGeNForExplainedVQA", "MSGeNLogitsProcessor", "MSGeNOutput", "register_part"]
