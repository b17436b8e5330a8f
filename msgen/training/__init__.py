"""Training with `Seq2SeqTrainer`: what `msgen train` and `examples/run_msgen.py` run."""

from .batching import MSGeNCollator
from .run import main
from .trainer import MSGeNTrainer

__all__ = ["MSGeNCollator", "MSGeNTrainer", "main"]
