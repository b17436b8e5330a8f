"""Reading JSON files that are too large to hold."""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ijson


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Say where a field is missing or of the wrong kind."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise ValueError(f"{place}: {error}" + " is missing" * isinstance(error, KeyError)) from error


def json_entries(path: str | os.PathLike[str]) -> Iterator[tuple[str, Any]]:
    """The keys and values of the file's outermost object."""
    return _stream(path, lambda file: ijson.kvitems(file, "", use_float=True))


def json_items(path: str | os.PathLike[str], key: str) -> Iterator[Any]:
    """The items of the list that the outermost object has under `key`."""
    return _stream(path, lambda file: ijson.items(file, f"{key}.item", use_float=True))


def json_events(path: str | os.PathLike[str]) -> Iterator[tuple[str, str, Any]]:
    return _stream(path, ijson.parse)


def _stream(path: str | os.PathLike[str], parse: Any) -> Iterator[Any]:
    with open(path, "rb") as file:
        try:
            yield from parse(codecs.EncodedFile(file, "utf-8", json.detect_encoding(file.peek(4))))
        except (ijson.JSONError, UnicodeError) as error:
            raise ValueError(f"{path} is not valid JSON: {str(error).splitlines()[0]}") from error
