"""Telling which data set a file is of, and reading it."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from ..prepare import find_photos
from ..records import Record
from ..streaming import json_events
from .coco import read_captions, read_refcoco, read_vqa
from .gqa import read_gqa, read_sme
from .hub import read_hub
from .rex import read_rex
from .source import Source

READERS: dict[str, Callable[[Path, Source], Iterator[Record]]] = {
    "gqa": read_gqa,
    "gqa-rex": read_rex,
    "sme": read_sme,
    "coco-captions": read_captions,
    "refcoco": read_refcoco,
    "vqa": read_vqa,
    "hub": read_hub,
}
SAMPLE = 1000  # of records, to find the photos' folder by


def detect_format(path: Path) -> str | None:
    """A key of `READERS`, by the fields of the first entry. `None` may be box annotations."""
    if path.suffix.lower() in (".p", ".pkl", ".pickle"):
        return "refcoco"
    is_hub_id = len(path.parts) == 2 and not path.is_absolute() and not path.suffix
    if path.suffix.lower() in (".jsonl", ".parquet") or path.is_dir() or (is_hub_id and not path.exists()):
        return "hub"
    fields: set[str] = set()
    for prefix, event, value in json_events(path):
        if prefix.isdigit() and event == "string":
            return "gqa-rex"
        if prefix in ("annotations.item", "questions.item") or (prefix[-1:].isdigit() and "." not in prefix):
            if event == "map_key":
                fields.add(value)
            elif event == "end_map":
                break
    signs = {"sme": "explanation", "gqa": "imageId", "coco-captions": "caption", "vqa": "question_id"}
    return next((name for name, field in signs.items() if field in fields), None)


def read_published(source: Source, find: bool = True) -> Iterator[Record]:
    """Records from each of the source's files, with whole paths to their photos. `find` fails if it sees none."""
    for path in source.paths:
        if (name := detect_format(path)) is None:
            raise ValueError(f"{path} is none of the data sets that can be read: {', '.join(READERS)}")
        records = READERS[name](path, source)
        sample = list(itertools.islice(records, SAMPLE))
        try:
            folder = find_photos(source.questions or path, source.images, [record["image"] for record in sample])
        except FileNotFoundError:
            if find and sample:
                raise
            folder = (source.images or path.parent / "images").resolve()
        for record in itertools.chain(sample, records):
            yield record | {"image": str(folder / record["image"])}
