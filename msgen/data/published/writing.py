"""From a published data set to checked files of records, which later calls reuse."""

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from processing_msgen import Size, find_regions, photo_size
from processing_msgen.boxes_msgen import box_to_bins

from ...tasks import CAPTION
from ..prepare import Split, refuse_existing
from ..records import Record, check_record, record_writer
from .formats import detect_format, read_published
from .hub import holds_photos
from .source import Source

MANIFEST = "prepared.json"


def prepare_published(
    source: Source, output: Path, split: Split, whole: str | None = None, check_photos: bool = True
) -> dict[str, int]:
    """Write a file for each split. Returns their sizes and what was left out, at once if nothing has changed.

    Args:
        split: Divides the records. Of a data set with splits of its own, it only takes validation photos from `train`.
        whole: Or the name of one file for them all.
        check_photos: `False` does not need the photos, which is enough for scoring predictions.
    """
    request = json.loads(json.dumps([_versions(source), dataclasses.asdict(split), whole, check_photos]))
    if (output / MANIFEST).exists():
        saved = json.loads((output / MANIFEST).read_bytes())
        if saved["request"] == request and all((output / name).exists() for name in saved["files"]):
            return dict(saved["counts"])
    refuse_existing(output, output / MANIFEST)
    if source.images is None and detect_format(source.paths[0]) == "hub" and holds_photos(source):
        source = dataclasses.replace(source, images=output / "images")
    output.mkdir(parents=True, exist_ok=True)
    counts: Counter[str] = Counter()
    # A failed or killed run leaves no file that looks whole.
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        with contextlib.ExitStack() as stack:
            writer = functools.cache(lambda name: stack.enter_context(record_writer(Path(scratch, name), output)))
            for record in _checked(source, check_photos):
                name = _split_of(record, split, whole)
                for row in _training_rows(record) if name == "train" else [record]:
                    writer(f"{name}.jsonl")(row)
                    counts[name] += 1
        if not counts:
            raise ValueError(f"no record of {', '.join(map(str, source.paths))} can be used: {dict(source.notes)}")
        files = sorted(os.listdir(scratch))
        refuse_existing(output, *(output / name for name in files))
        for name in files:
            Path(scratch, name).replace(output / name)
    report = {**dict(sorted(counts.items())), **source.notes}
    (output / MANIFEST).write_text(json.dumps({"request": request, "files": files, "counts": report}, indent=2))
    return report


def _versions(source: Source) -> list[Any]:
    """Also of the second files that RefCOCO's and VQA's readers find beside the first."""
    named = [*source.paths, *filter(None, (source.questions, source.scene_graphs, source.boxes))]
    patterns = ("instances.json", "*_OpenEnded_*.json")
    beside = sorted(other for path in source.paths for pattern in patterns for other in path.parent.glob(pattern))
    stamps = [
        [str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else str(path)
        for path in named + beside
    ]
    return [stamps, source.images and str(source.images.resolve()), source.config, source.unbalanced]


def _checked(source: Source, check_photos: bool) -> Iterator[Record]:
    size_of, seen = functools.cache(_size), set()
    for record in tqdm(read_published(source, check_photos), desc="Reading", unit=" records", disable=None):
        stated = record.pop("size", None)
        size = size_of(record["image"]) if check_photos else stated
        if check_photos and size is None:
            source.leave_out("records", "photo missing or unreadable")
        elif stated is not None and tuple(stated) != tuple(size or ()):
            source.leave_out("records", "upright size differs from the annotations")
        elif (key := (record.get("split"), record["id"])) in seen:
            source.leave_out("records", "repeated id")
        elif fault := _fault(record, size):
            source.leave_out("records", fault)
        else:
            seen.add(key)
            yield record


def _size(path: str) -> Size | None:
    try:
        return photo_size(path)
    except OSError:
        return None


def _fault(record: Record, size: Size | None) -> str | None:
    try:
        check_record(record, require_answer=False)
    except ValueError:
        return "empty question or malformed text"
    try:
        for region in find_regions(record.get("explanation", "")) if size else ():
            box_to_bins(region.box, size or (1, 1), 1)
    except ValueError:
        return "a box does not fit the photo"
    return None


def _split_of(record: Record, split: Split, whole: str | None) -> str:
    own, photo = record.pop("split", None), Path(record["image"])
    if (name := whole or own) is not None and not name.replace("-", "_").isidentifier():
        raise ValueError(f"{name!r} cannot name a split")
    if whole is not None or own not in (None, "train"):
        return str(name)
    side = split.of(photo.stem, photo.name)
    return "train" if own == "train" and side == "test" else side


def _training_rows(record: Record) -> list[Record]:
    """Training reads a record's first answer, and every caption is worth reading."""
    if record["question"] != CAPTION:
        return [record]
    return [record | {"id": f"{record['id']}-{index}", "answer": text} for index, text in enumerate(record["answer"])]
