"""The JSON Lines record that training, prediction and metrics share."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from processing_msgen import parse_notation

from .streaming import reading

type Record = dict[str, Any]


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[tuple[int, Record]]:
    """Each line's number and object."""
    with open(path, encoding="utf-8-sig") as lines:
        try:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield number, _parse_line(line, f"{path}, line {number}")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_records(path: str | os.PathLike[str], require_answer: bool = False) -> Iterator[Record]:
    """Yield checked records, with `image` made absolute and `id` defaulting to the line number."""
    folder = os.path.realpath(Path(path).parent)
    for number, record in read_json_lines(path):
        with reading(f"{path}, line {number}"):
            check_record(record, require_answer)
            if not isinstance(record["image"], str):
                raise ValueError(f"'image' must be a path, not {record['image']!r}")
        record["image"] = os.path.normpath(os.path.join(folder, record["image"]))
        if record.get("id") is None:
            record["id"] = str(number)
        yield record


@contextmanager
def record_writer(path: Path, folder: Path) -> Iterator[Callable[[Record], Any]]:
    """A function that writes a record at once, with `image` relative to `folder`."""
    start = folder.resolve()
    relative = functools.lru_cache(200_000)(lambda image: Path(os.path.relpath(image, start)).as_posix())
    with path.open("w", encoding="utf-8", buffering=1) as file:
        yield lambda row: file.write(json.dumps({**row, "image": relative(row["image"])}, ensure_ascii=False) + "\n")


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
            raise ValueError(f"{field!r} is missing; the fields are {list(record)}")
    question = record["question"]
    if not isinstance(question, str) or not question.strip():
        raise ValueError(f"'question' must be text that is not empty, not {question!r}")
    if not references(record, "answer") and require_answer:
        raise ValueError("'answer' is missing or empty")
    for text in [question, *references(record, "explanation")]:
        parse_notation(text)


def _parse_line(line: str, place: str) -> Record:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: expected one JSON object on each line ({error.msg})") from error
    if not isinstance(record, dict):
        raise ValueError(f"{place}: expected one JSON object on each line")
    return record
