"""Writing train, validation and test records, with every photo on one side only."""

import dataclasses
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tqdm.auto import tqdm

from processing_msgen import format_notation, photo_size

from .annotations import Scene, read_scenes
from .questions import Question, build_questions
from .records import Record, write_records
from .shapes import shape_records

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Split:
    """Assigns photos to splits by a hash of their file name, so a photo stays where it is when others are added.

    If either pattern is given, the shares are not used: photos whose id matches one go there, the rest to training.
    """

    validation: float = 0.1
    test: float = 0.1
    validation_ids: str | None = None
    test_ids: str | None = None

    def __post_init__(self) -> None:
        if not (self.validation >= 0 and self.test >= 0 and self.validation + self.test <= 1):
            raise ValueError("the validation and test shares must not be negative, and must add up to at most 1")
        for pattern in filter(None, (self.validation_ids, self.test_ids)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error

    def of(self, photo_id: str, file_name: str) -> str:
        if self.validation_ids or self.test_ids:
            patterns = {"test": self.test_ids, "validation": self.validation_ids}
            return next((name for name, rule in patterns.items() if rule and re.search(rule, photo_id)), "train")
        point = int.from_bytes(hashlib.sha256(file_name.encode()).digest()[:8], "big") / 2**64
        return "test" if point < self.test else "validation" if point < self.test + self.validation else "train"


def prepare_shapes(count: int, output: Path, split: Split, seed: int = 0) -> dict[str, int]:
    """Draw `count` scenes into `output/images`. Returns the number of records in each split."""
    folder = output.resolve() / "images"
    refuse_existing(output, folder)
    folder.mkdir(parents=True)
    records: dict[str, list[Record]] = {name: [] for name in SPLITS}
    for index in tqdm(range(count), desc="Drawing scenes", disable=None):
        records[split.of(str(index), f"{index}.png")] += shape_records(index, seed, folder)
    return {name: write_records(output / f"{name}.jsonl", rows) for name, rows in records.items()}


def prepare_annotations(
    annotations: Path,
    output: Path,
    split: Split,
    images: Path | None = None,
    seed: int = 0,
    min_area: float = 0.0,
    exhaustive: bool = True,
) -> dict[str, int]:
    """Build questions from a COCO instances or GQA scene graphs file.

    Args:
        images: The photos' folder. By default, the usual places beside `annotations` are tried.
        min_area: No explanation cites a box smaller than this share of its photo.
        exhaustive: `False` for a COCO file that leaves objects out: no questions on absence or counts.

    Returns:
        The number of records in each split, and of photos left out for each reason.
    """
    refuse_existing(output)
    scenes = read_scenes(annotations)
    folder = find_photos(annotations, images, [scene.file_name for scene in scenes])
    kept: dict[str, list[Scene]] = {name: [] for name in SPLITS}
    sides: dict[str, str] = {}  # a file listed under two ids still goes to one side
    left_out: Counter[str] = Counter()
    for scene in tqdm(scenes, desc="Checking photos", disable=None):
        if fault := _photo_fault(folder / scene.file_name, scene):
            left_out[f"photos left out ({fault})"] += 1
        else:
            side = sides.setdefault(scene.file_name, split.of(scene.id, scene.file_name))
            kept[side].append(scene if exhaustive else dataclasses.replace(scene, exhaustive=frozenset()))
    if not sides:
        raise ValueError(f"no photo of {annotations} can be used: {dict(left_out)}")
    counts = {
        name: write_records(output / f"{name}.jsonl", _records(group, folder, seed, min_area))
        for name, group in kept.items()
    }
    return {**counts, **left_out}


def _records(scenes: list[Scene], folder: Path, seed: int, min_area: float) -> Iterator[Record]:
    asked: Counter[str] = Counter()
    for question in sorted(build_questions(scenes, seed, min_area), key=lambda question: question.scene.id):
        scene = question.scene
        asked[scene.id] += 1
        yield question_record(question, f"{scene.id}-{asked[scene.id]}", str(folder / scene.file_name))


def question_record(question: Question, record_id: str, image: str) -> Record:
    return {
        "id": record_id,
        "image": image,
        "question": question.text,
        "answer": question.answer,
        "explanation": format_notation(question.explanation) or None,
        "type": question.type,
    }


def refuse_existing(output: Path, *others: Path) -> None:
    for path in (*(output / f"{name}.jsonl" for name in SPLITS), *others):
        if path.exists():
            raise FileExistsError(f"{path} already exists; remove it or choose another output folder")


def find_photos(annotations: Path, images: Path | None, names: list[str]) -> Path:
    beside, above = annotations.parent, annotations.parent / os.pardir
    # annotations/instances_val2017.json -> val2017/, and COCO_val2014_000000000009.jpg -> val2014/
    coco = re.match(r"COCO_(\w+?)_", names[0]) if names else None
    coco_split = coco[1] if coco else annotations.stem.rpartition("_")[2]
    folders = (
        [images] if images else [above / coco_split, beside / coco_split, beside / "images", above / "images", beside]
    )
    for folder in folders:
        if any((folder / name).is_file() for name in names):
            return folder.resolve()
    raise FileNotFoundError(
        f"none of the {len(set(names))} photos of {annotations} is in {', '.join(map(str, folders))}; "
        "name their folder with --images"
    )


def _photo_fault(path: Path, scene: Scene) -> str | None:
    """Why the boxes cannot be trusted on this file, if so."""
    try:
        size = photo_size(path)
    except OSError:
        return "missing or unreadable"
    return None if size == (scene.height, scene.width) else "upright size differs from the annotations"
