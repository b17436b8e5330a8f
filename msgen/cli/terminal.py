"""Text for the terminal, which must not obey what a file or a model has written."""

import sys

from ..data.records import Record


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def complain(message: str) -> None:
    print("msgen:", printable(message), file=sys.stderr)


def report_failures(predictions: list[Record]) -> int:
    """The exit status."""
    if failed := [row for row in predictions if row.get("error")]:
        first = f"record {failed[0]['id']}: {failed[0]['error']}"
        complain(f"{len(failed)} of {len(predictions)} rows failed, the first being {first}")
    return int(bool(failed))
