"""Checkpoints are flat, so model files import the config as a sibling. Saving replaces this file with the real one."""

from configuration_msgen import TRAINING_SETTINGS, MSGeNConfig

__all__ = ["TRAINING_SETTINGS", "MSGeNConfig"]
