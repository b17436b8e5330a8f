"""From a published data set to checked files of records, which later calls reuse."""

import contextlib
import dataclasses
import functools
import itertools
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

from ...tasks import CAPTION, task_of
from ..prepare import Split, refuse_existing
from ..records import Record, record_writer, references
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
        whole: Or the name of one file for them all, or of the one such split to keep. Then no photo may be missing.
        check_photos: `False` does not need the photos, which is enough for scoring predictions.
    """
    request = json.loads(json.dumps([_versions(source), dataclasses.asdict(split), whole, check_photos]))
    if (output / MANIFEST).exists():
        saved = json.loads((output / MANIFEST).read_bytes())
        is_whole = all((output / name).exists() for name in saved["files"])
        if saved["request"] == request and is_whole and not any(map(_size, saved["missing"])):
            return dict(saved["counts"])
        raise FileExistsError(f"{output} was prepared from other files, photos or flags; remove it or choose another")
    refuse_existing(output)
    if source.images is None and detect_format(source.paths[0]) == "hub" and holds_photos(source):
        source = dataclasses.replace(source, images=output / "images")
    output.mkdir(parents=True, exist_ok=True)
    counts, missing = Counter[str](), set[str]()
    # A failed or killed run leaves no file that looks whole.
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        with contextlib.ExitStack() as stack:
            writer = functools.cache(lambda name: stack.enter_context(record_writer(Path(scratch, name), output)))
            for record in _checked(source, whole, check_photos, missing):
                name = _split_of(record, split, whole)
                for row in _training_rows(record) if name == "train" else [record]:
                    writer(f"{name}.jsonl")(row)
                    counts[name] += 1
        if missing and whole is not None:  # scores on the rest would not be the split's
            raise FileNotFoundError(f"{len(missing)} photos are missing or unreadable, such as {min(missing)}")
        if not counts:
            raise ValueError(f"no record of {', '.join(map(str, source.paths))} can be used: {dict(source.notes)}")
        files = sorted(os.listdir(scratch))
        refuse_existing(output, *(output / name for name in files))
        for name in files:
            Path(scratch, name).replace(output / name)
    report = {**dict(sorted(counts.items())), **source.notes}
    saved = {"request": request, "files": files, "counts": report, "missing": sorted(missing)}
    (output / MANIFEST).write_text(json.dumps(saved, indent=2))
    return report


def _versions(source: Source) -> list[Any]:
    """Also of a Hub folder's tables, and of the second files that RefCOCO's and VQA's readers find."""
    files = [*source.paths, *filter(None, (source.questions, source.scene_graphs, source.boxes))]
    for path in source.paths:
        found = path.rglob("*.parquet"), path.parent.glob("instances.json"), path.parent.glob("*_OpenEnded_*.json")
        files += sorted(itertools.chain(*found))
    stamps = [
        [str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns] if path.exists() else str(path)
        for path in files
    ]
    return [stamps, source.images and str(source.images.resolve()), source.config, source.unbalanced]


def _checked(source: Source, whole: str | None, check_photos: bool, missing: set[str]) -> Iterator[Record]:
    """Photos that cannot be read are added to `missing`."""
    size_of, seen = functools.cache(_size), set()
    for record in tqdm(read_published(source, check_photos), desc="Reading", unit=" records", disable=None):
        own, stated = record.get("split"), record.pop("size", None)
        if whole is not None and own not in (None, whole):
            source.leave_out("records", f"of the split {own}")
            continue
        if (own, record["id"]) in seen:
            raise ValueError(f"the id {record['id']} comes twice; prepare files that overlap one at a time")
        seen.add((own, record["id"]))
        size = size_of(record["image"]) if check_photos else stated
        if check_photos and size is None:
            missing.add(record["image"])
            source.leave_out("records", "photo missing or unreadable")
        elif not record["question"].strip():
            source.leave_out("records", "empty question")
        elif (fault := _explanation_fault(record, size, stated)) is None:
            yield record
        elif task_of(record["question"], references(record, "answer")) == "locate":
            source.leave_out("records", fault)
        else:
            source.leave_out("explanations", fault)
            yield {name: value for name, value in record.items() if name != "explanation"}


def _size(path: str) -> Size | None:
    try:
        return photo_size(path)
    except OSError:
        return None


def _explanation_fault(record: Record, size: Size | None, stated: Size | None) -> str | None:
    if stated is not None and stated != size:
        return "upright size differs from the annotations"
    try:
        for region in find_regions(record.get("explanation", "")):
            if size is not None:
                box_to_bins(region.box, size, 1)
    except ValueError:
        return "a box is reversed or does not fit the photo"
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
