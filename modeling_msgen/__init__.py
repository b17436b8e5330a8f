"""The network. Importing this registers MSGeN's config, model and processor with the Auto classes."""

from transformers import AutoModel, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

import processing_msgen  # noqa: F401
from configuration_msgen import MSGeNConfig

from .generation_msgen import MSGeNLogitsProcessor
from .modeling_msgen import MSGeNForExplainedVQA, MSGeNOutput

for _auto_class in (AutoModel, AutoModelForSeq2SeqLM, AutoModelForImageTextToText):
    _auto_class.register(MSGeNConfig, MSGeNForExplainedVQA, exist_ok=True)

__all__ = ["MSGeNConfig", "MSGeNForExplainedVQA", "MSGeNLogitsProcessor", "MSGeNOutput"]
