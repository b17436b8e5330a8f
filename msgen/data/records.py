"""The record that training, prediction and metrics share."""

import functools
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from processing_msgen import check_text

from .streaming import reading
from .tables import read_rows

type Record = dict[str, Any]


def read_records(path: str | os.PathLike[str], require_answer: bool = False) -> Iterator[Record]:
    """Yield checked records, with `image` made absolute and `id` defaulting to the number of the line or row."""
    folder = os.path.realpath(Path(path).parent)
    for unit, number, record in read_rows(path):
        with reading(f"{path}, {unit} {number}"):
            check_record(record, require_answer)
            if not isinstance(record["image"], str) or not record["image"].strip():
                raise ValueError(f"'image' must be a path, not {reprlib.repr(record['image'])}")
        record["image"] = os.path.normpath(os.path.join(folder, record["image"]))
        if record.get("id") is None:
            record["id"] = str(number)
        yield record


def record_encoder(folder: Path) -> Callable[[Record], bytes]:
    """A function that makes a record's line, with `image` relative to `folder`."""
    start = folder.resolve()
    relative = functools.lru_cache(200_000)(lambda image: Path(os.path.relpath(image, start)).as_posix())
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode  # Parquet has dates
    return lambda row: (encode({**row, "image": relative(row["image"])}) + "\n").encode(errors="backslashreplace")


@contextmanager
def record_writer(path: Path, folder: Path) -> Iterator[Callable[[Record], Any]]:
    """A function that writes a record at once."""
    encode = record_encoder(folder)
    with path.open("wb", buffering=0) as file:
        yield lambda row: file.write(encode(row))


def write_records(path: str | os.PathLike[str], records: Iterable[Record]) -> int:
    """Write each record as it arrives, with `image` relative to the file. Returns how many there were."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with record_writer(path, path.parent) as write:
        return sum(1 for _ in map(write, records))


def references(record: Mapping[str, Any], field: str) -> list[str]:
    """A record's answers or explanations as a list, which is empty if it has none."""
    value = record.get(field)
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, bool) or not isinstance(item, str | int | float | None):
            raise ValueError(f"{field!r} must be text or a list of texts, not {item!r}")
        if item is not None and str(item).strip():
            texts.append(str(item))
    return texts


def first_reference(record: Mapping[str, Any], field: str) -> str | None:
    return next(iter(references(record, field)), None)


def check_record(record: Mapping[str, Any], require_answer: bool) -> None:
    for field in ("image", "question"):
        if record.get(field) is None:
            raise ValueError(f"{field!r} is missing or empty; the fields are {list(record)}")
    question = record["question"]
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"'question' must be text that is not empty, not {question!r}")
    if not references(record, "answer") and require_answer:
        raise ValueError("'answer' is missing or empty")
    check_text(question, "question")
    for name in ("answer", "explanation"):
        for text in references(record, name):
            check_text(text, name)
