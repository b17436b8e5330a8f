"""Checkpoints are flat, so model files import the config as a sibling. Saving replaces this file with the real one."""

from configuration_msgen import MSGeNConfig

__all__ = ["MSGeNConfig"]
