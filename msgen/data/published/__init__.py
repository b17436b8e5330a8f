"""Readers of the paper's data sets, from their makers' files and from the Hub."""

from .formats import detect_format, read_published
from .source import Source
from .writing import prepare_published

__all__ = ["Source", "detect_format", "prepare_published", "read_published"]
