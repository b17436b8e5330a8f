"""METEOR and SPICE, from pycocoevalcap's Java programs."""

import contextlib
import importlib
import importlib.util
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from .text import Tokens

JAVA_SCORES = ("meteor", "spice")


class Unavailable(Exception):
    """Says why a score cannot be computed."""


def java_score(name: str, predictions: Sequence[Tokens], references: Sequence[Sequence[Tokens]]) -> float:
    if importlib.util.find_spec("pycocoevalcap") is None:
        raise Unavailable("it needs pycocoevalcap: install this package's java-metrics extra")
    if shutil.which("java") is None:
        raise Unavailable("it needs Java")
    module = importlib.import_module(f"pycocoevalcap.{name}.{name}")
    # The scorer would start that download unasked.
    if name == "spice" and not any(Path(str(module.__file__)).parent.glob("lib/stanford-corenlp-*-models.jar")):
        raise Unavailable("it needs Stanford CoreNLP: python -m pycocoevalcap.spice.get_stanford_models")
    scorer = getattr(module, name.capitalize())()
    try:
        with _output_to_standard_error():
            score, _ = scorer.compute_score(
                {index: [" ".join(tokens) for tokens in group] for index, group in enumerate(references)},
                {index: [" ".join(tokens)] for index, tokens in enumerate(predictions)},
            )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        if name == "meteor" and scorer.lock.locked():  # its destructor would wait for ever
            scorer.lock.release()
        raise Unavailable(f"its Java program failed: {error}") from error
    return float(score)


@contextlib.contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """SPICE's program prints its running time, which would spoil our JSON."""
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
