"""The Hub's copies of the data sets, by id or from their downloaded files. A layout is known by its columns."""

import functools
import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
from PIL import Image

from processing_msgen import Region, format_notation

from ..records import Record
from ..tables import read_json_lines
from .coco import corners, phrase_records, vqa_answers
from .gqa import gqa_records, sme_records
from .source import Source, converted

type Layout = Callable[[Source, str, Any], Iterable[Record]]


def read_hub(path: Path, source: Source) -> Iterator[Record]:
    if path.suffix.lower() == ".jsonl":
        lines = ((f"{path.stem}-{number}", row) for _, number, row in read_json_lines(path))
        yield from converted(path, lines, lambda key, row: _layout(row)(source, key, row))
        return
    splits = _load(path, source.config)
    if (source.config or "").endswith("_instructions"):  # lmms-lab/GQA keeps the photos in a second configuration
        for photos in _load(path, str(source.config).replace("_instructions", "_images")).values():
            for row in photos:
                _save_photo(source, row["image"], f"{row['id']}.jpg")
    names = {"validation": "val"} | ({"test": "testA"} if "testB" in splits and "testA" not in splits else {})  # jxu124
    for name, rows in splits.items():
        entries = ((f"{path.stem if path.is_file() else name}-{index}", row) for index, row in enumerate(rows))
        for record in converted(path, entries, functools.partial(_layout(rows.column_names), source)):
            yield record if path.is_file() else record | {"split": names.get(name, name)}


def _load(path: Path, config: str | None) -> dict[str, datasets.Dataset]:
    try:
        if path.is_file():
            splits = datasets.load_dataset("parquet", data_files=str(path))
        else:
            splits = datasets.load_dataset(path.as_posix(), config)
    except (RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise ValueError(f"cannot read {path} as a Hub data set: {error.__cause__ or error}") from error
    undecoded = datasets.Image(decode=False)
    return {
        str(name): rows.cast_column("image", undecoded)
        if isinstance(rows.features.get("image"), datasets.Image)
        else rows
        for name, rows in splits.items()
    }


def _save_photo(source: Source, image: dict[str, Any], name: str | None = None) -> str:
    """Named by its content, a photo that several rows repeat is one file, and lies on one side of a split."""
    content = image["bytes"] or Path(image["path"]).read_bytes()
    if name is None:
        name = f"{hashlib.sha256(content).hexdigest()[:20]}.{str(Image.open(io.BytesIO(content)).format).lower()}"
    path = source.needs("images", "writing a data set's photos") / Path(name).name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (unfinished := path.with_suffix(".part")).write_bytes(content)
        unfinished.replace(path)
    return path.name


def _gqa(source: Source, key: str, row: Any) -> Iterable[Record]:
    return (sme_records if "boxes" in row else gqa_records)(source, str(row.get("id", key)), row)


def _vqa(source: Source, key: str, row: Any) -> Iterable[Record]:
    record = {"id": str(row["question_id"]), "image": _save_photo(source, row["image"]), "question": row["question"]}
    return [record | (vqa_answers(row) if row["answers"] else {})]


def _lmms_refcoco(source: Source, key: str, row: Any) -> Iterable[Record]:
    phrases = [(f"{key}-{index}", phrase) for index, phrase in enumerate(row["answer"])]
    return phrase_records(source, phrases, corners(row["bbox"]), _save_photo(source, row["image"]), None, None)


def _jxu_refcoco(source: Source, key: str, row: Any) -> Iterable[Record]:
    phrases = zip(row["sent_ids"], row["captions"], strict=True)
    info = json.loads(row["raw_image_info"]) if row.get("raw_image_info") else None
    size = info and (info["height"], info["width"])
    return phrase_records(source, phrases, row["bbox"], Path(row["image_path"]).name, size, row.get("split"))


def _expression(source: Source, key: str, row: Any) -> Iterable[Record]:
    phrases, split = [(row.get("sent_id", key), row["expression"])], row.get("split")
    size = row["height"], row["width"]
    return phrase_records(
        source, phrases, row["bbox"], row["img_path"], size, "val" if split == "validation" else split
    )


def _visual_cot(source: Source, key: str, row: Any) -> Iterable[Record]:
    """Its boxes have no labels."""
    regions = " and the ".join(format_notation([Region("region", tuple(box))]) for box in row["bboxs"])
    record = {"id": key, "size": (row["height"], row["width"])} | {n: row[n] for n in ("image", "question", "answer")}
    return [record | ({"explanation": f"it is seen in the {regions}"} if regions else {})]


LAYOUTS: dict[Layout, set[str]] = {
    _gqa: {"imageId", "question"},
    _vqa: {"question_id", "question", "image", "answers"},
    _lmms_refcoco: {"image", "answer", "bbox"},
    _jxu_refcoco: {"captions", "bbox", "image_path", "sent_ids"},
    _expression: {"expression", "bbox", "img_path"},
    _visual_cot: {"question", "answer", "image", "bboxs"},
}


def _layout(columns: Iterable[str]) -> Layout:
    for layout, needed in LAYOUTS.items():
        if needed.issubset(columns):
            return layout
    raise ValueError(f"no known layout has the columns {', '.join(columns)}")


def holds_photos(source: Source) -> bool:
    path = source.paths[0]
    if path.suffix.lower() == ".jsonl":
        return False
    features = (rows.features.get("image") for rows in _load(path, source.config).values())
    return (source.config or "").endswith("_instructions") or any(isinstance(f, datasets.Image) for f in features)
