"""`MSGeNConfig`. Importing this registers it with `AutoConfig`."""

from transformers import AutoConfig

from .configuration_msgen import TRAINING_SETTINGS, MSGeNConfig

AutoConfig.register(MSGeNConfig.model_type, MSGeNConfig, exist_ok=True)

__all__ = ["TRAINING_SETTINGS", "MSGeNConfig"]
