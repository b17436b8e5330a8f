"""`MSGeNConfig`. Importing this registers it with `AutoConfig`."""

from transformers import AutoConfig

from .configuration_msgen import MSGeNConfig

AutoConfig.register(MSGeNConfig.model_type, MSGeNConfig, exist_ok=True)

__all__ = ["MSGeNConfig"]
