"""Answer accuracy."""

from collections.abc import Iterable


def is_correct(answer: str, references: Iterable[str]) -> bool:
    """Exact match with any reference, ignoring letter case, spacing and a final full stop."""
    return _normalise(answer) in map(_normalise, references)


def _normalise(answer: str) -> str:
    return " ".join(answer.casefold().split()).removesuffix(".")
