"""`MSGeNConfig`. Importing this registers it with `AutoConfig`."""

from transformers import AutoConfig

from .configuration_msgen import FORMAT_VERSION, TRAINING_SETTINGS, MSGeNConfig, check_format

AutoConfig.register(MSGeNConfig.model_type, MSGeNConfig, exist_ok=True)

__all__ = ["FORMAT_VERSION", "TRAINING_SETTINGS", "MSGeNConfig", "check_format"]
