"""Rows from JSON Lines, a JSON list, CSV, TSV or Parquet, with every value as it was typed."""

import csv
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

FIELDS = ("id", "image", "question", "answer", "explanation", "candidates")  # in any letter case


class Row(NamedTuple):
    unit: str  # what `number` counts: a line or a row
    number: int
    values: dict[str, Any]


class _Number(float):
    """An answer of 2.50 stays "2.50"."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


# Python writes an empty cell of a data frame as NaN.
_DECODER = json.JSONDecoder(parse_float=_Number.parse, parse_constant=lambda _: None)


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """The name's ending gives the format. Any other than .csv, .tsv and .parquet is JSON."""
    readers: dict[str, Any] = {".csv": _delimited, ".tsv": _delimited, ".parquet": _parquet, ".jsonl": read_json_lines}
    for row in readers.get(Path(path).suffix.lower(), _json)(path):
        if any(name not in FIELDS and name.strip().lower() in FIELDS for name in row.values):
            names = _field_names(list(row.values), f"{path}, {row.unit} {row.number}")
            row = row._replace(values=dict(zip(names, row.values.values(), strict=True)))
        yield row


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[Row]:
    return _json(path, may_be_list=False)


@contextmanager
def _text(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _decode(text: str, message: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{message} ({error.msg}{f', line {error.lineno}' * (text.count('\n') > 1)})") from error
    except RecursionError as error:
        raise ValueError(f"{message} (it is nested too deeply)") from error


def _json(path: str | os.PathLike[str], may_be_list: bool = True) -> Iterator[Row]:
    """In one pass, since the file may be a pipe."""
    with _text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            if may_be_list and line.lstrip().startswith("["):
                items = _decode("\n" * (number - 1) + line + file.read(), f"{path} is not a valid JSON list")
                for index, item in enumerate(items, 1):
                    yield Row("row", index, _object(item, f"{path}, row {index}: expected a JSON object"))
                return
            may_be_list, message = False, f"{path}, line {number}: expected one JSON object on each line"
            yield Row("line", number, _object(_decode(line, message), message))


def _object(value: Any, message: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(message)
    if isinstance(value.get("id"), _Number):  # it would be written back as another
        value["id"] = str(value["id"])
    return value


def _delimited(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Rows are numbered as in a spreadsheet, where the header is one of them."""
    names, number = None, 0
    with _text(path) as file:
        try:
            delimiter = _delimiter(next((line for line in file if line.strip(" ,;\t\r\n")), ""), path)
            file.seek(0)
            rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
            for number, cells in enumerate(rows, 1):
                place = f"{path}, row {number}"
                if not any(cell.strip() for cell in cells):
                    continue
                if names is None:
                    names = _field_names(cells, place)
                    width = max(index for index, name in enumerate(names, 1) if name)
                    continue
                if len(cells) < width or any(cells[width:]):
                    advice = f"text with {delimiter!r} in it needs quotes"
                    raise ValueError(f"{place}: it has {len(cells)} cells, but the header has {width}; {advice}")
                values: dict[str, Any] = {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
                if (values.get("candidates") or "").startswith('["'):
                    values["candidates"] = _decode(values["candidates"], f"{place}: 'candidates' is no JSON list")
                yield Row("row", number, values)
        except csv.Error as error:
            advice = """a cell that begins with " must end with one, and double any inside"""
            raise ValueError(f"{path}, row {number + 1}: its quotes cannot be read ({error}); {advice}") from error


def _delimiter(header: str, path: str | os.PathLike[str]) -> str:
    """The one that sets the record's fields apart. Other columns' names may hold any."""
    cells = {delimiter: next(csv.reader([header], delimiter=delimiter), []) for delimiter in ",;\t"}
    known = {delimiter: sum(cell.strip(' "').lower() in FIELDS for cell in row) for delimiter, row in cells.items()}
    if not any(known.values()):
        raise ValueError(f"{path}: its first line must name the columns, with commas, semicolons or tabs between them")
    return max(known, key=known.__getitem__)


def _parquet(path: str | os.PathLike[str]) -> Iterator[Row]:
    import pyarrow.parquet  # it is slow to import

    with open(path, "rb") as source:  # given a name, Arrow would also open addresses
        try:
            file = pyarrow.parquet.ParquetFile(source)
            for field in file.schema_arrow:
                if field.name.strip().lower() in ("id", "answer") and pyarrow.types.is_floating(field.type):
                    raise ValueError(
                        f"{path}: {field.name!r} holds fractions, which cannot tell 2 from 2.0; store text"
                    )
            rows = (values for batch in file.iter_batches(1024) for values in batch.to_pylist())
            yield from (Row("row", number, values) for number, values in enumerate(rows, 1))
        except pyarrow.ArrowException as error:
            raise ValueError(f"{path} is not a readable Parquet file: {error}") from error


def _field_names(names: list[str], place: str) -> list[str]:
    names = [known if (known := name.strip().lower()) in FIELDS else name.strip() for name in names]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{place}: two fields are named {twice[0]!r}")
    return names
