"""Checkpoints are flat, so model files import the config as a sibling. Saving replaces this file with the real one."""

from configuration_msgen import FORMAT_VERSION, TRAINING_SETTINGS, MSGeNConfig, check_format

__all__ = ["FORMAT_VERSION", "TRAINING_SETTINGS", "MSGeNConfig", "check_format"]
