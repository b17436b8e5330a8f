"""Records as `datasets`, and the checks on them before a run."""

import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
from datasets import Dataset, Features, List, Value
from tqdm.auto import tqdm

from processing_msgen import MSGeNProcessor, find_regions, photo_size

from ..data.records import Record, check_record, first_reference, read_records, references
from .arguments import DataArguments

TEXT_FEATURES = {
    "id": Value("string"),
    "question": Value("string"),
    "answer": List(Value("string")),
    "explanation": List(Value("string")),
}


def check_encodable(dataset: Dataset, split: str, processor: MSGeNProcessor, max_length: int) -> None:
    """Find the records that would stop a run halfway, before it starts. Reads only the photos' headers."""
    size_of = functools.lru_cache(maxsize=64)(photo_size)
    template = processor.template
    for record in tqdm(dataset, desc=f"Checking the {split} data", disable=None):
        try:
            size = size_of(photo_source(record["image"]))
            explanation = None if processor.direct_task else first_reference(record, "explanation")
            prompt = template.encode_prompt(record["question"], size, direct=True)
            target = template.encode_target(record["answer"][0], explanation, size)
            if (length := max(len(prompt), len(target))) > max_length:
                raise ValueError(f"its text has {length} tokens, but the model reads at most {max_length}")
        except (OSError, ValueError) as error:
            raise ValueError(f"record {record['id']} of the {split} data: {error}") from error


def count_small_boxes(dataset: Dataset, grid_size: int) -> tuple[int, int]:
    """How many of the explanations' boxes are narrower or lower than a patch, and how many there are."""
    size_of = functools.lru_cache(maxsize=64)(photo_size)
    small = total = 0
    for record in dataset:
        for _, (x1, y1, x2, y2) in find_regions(first_reference(record, "explanation") or ""):
            height, width = size_of(photo_source(record["image"]))
            small += min((x2 - x1) / width, (y2 - y1) / height) < 1 / grid_size
            total += 1
    return small, total


def photo_source(image: Any) -> Any:
    """An undecoded `datasets.Image` holds bytes or a path."""
    return (image["bytes"] or image["path"]) if isinstance(image, dict) else image


def load_splits(args: DataArguments, seed: int) -> dict[str, Dataset]:
    """The `train`, `validation` and `pointer` splits that the arguments name, checked and memory-mapped."""
    files = {"train": args.train_file, "validation": args.validation_file, "pointer": args.pointer_file}
    splits = {name: load_record_files(paths) for name, paths in files.items() if paths}
    if args.dataset_name is not None:
        loaded = datasets.load_dataset(args.dataset_name, args.dataset_config_name)
        splits = {name: _checked(loaded[name], name) for name in files if name in loaded} | splits
    for name, limit in (("train", args.max_train_samples), ("validation", args.max_eval_samples)):
        if name in splits and limit is not None:
            splits[name] = _sample(splits[name], limit, seed)
    return splits


def load_record_files(paths: Sequence[str]) -> Dataset:
    # The cache is keyed by these arguments, so an edited file is read again.
    versions = tuple((os.path.abspath(path), os.stat(path).st_mtime_ns, os.stat(path).st_size) for path in paths)
    features = Features({"image": Value("string"), **TEXT_FEATURES})
    try:
        return Dataset.from_generator(_file_rows, features, gen_kwargs={"versions": versions})
    except datasets.exceptions.DatasetGenerationError as error:
        raise (error.__cause__ or error) from None


def add_direct_task(dataset: Dataset, ratio: float, seed: int) -> Dataset:
    """Repeat a share of the explained records without their explanations."""
    if not 0 <= ratio <= 1:
        raise ValueError(f"direct_task_ratio must be between 0 and 1, not {ratio}")
    explained = dataset.filter(bool, input_columns="explanation") if ratio else dataset
    if not (count := int(ratio * len(explained))):
        return dataset
    direct = _sample(explained, count, seed).map(lambda _: {"explanation": []}, features=dataset.features)
    return datasets.concatenate_datasets([dataset, direct])


def shared_photos(train: Dataset, validation: Dataset) -> list[str]:
    """The validation photos that are also trained on, under any name: their paths, or else their records' ids."""
    held_out = {_content(source): name for source, name in distinct_photos(validation)}
    sizes = {size for size, _ in held_out}
    trained = {_content(source) for source, _ in distinct_photos(train) if _size(source) in sizes}
    return sorted(name for content, name in held_out.items() if content in trained)


def distinct_photos(dataset: Dataset) -> Iterator[tuple[Any, str]]:
    """Each photo's source and a name for it. Only paths are recognised when they repeat."""
    seen = set()
    for batch in dataset.select_columns(["id", "image"]).iter(256):
        for record_id, source in zip(batch["id"], map(photo_source, batch["image"]), strict=True):
            if isinstance(source, bytes):
                yield source, record_id
            elif source not in seen:
                seen.add(source)
                yield source, str(source)


def _size(source: str | bytes) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _content(source: str | bytes) -> tuple[int, bytes]:
    return _size(source), hashlib.sha256(source if isinstance(source, bytes) else Path(source).read_bytes()).digest()


def _sample(dataset: Dataset, count: int, seed: int) -> Dataset:
    return dataset.shuffle(seed).select(range(min(count, len(dataset))))


def _text_fields(record: Mapping[str, Any]) -> Record:
    texts = {name: references(record, name) for name in ("answer", "explanation")}
    return {"id": str(record["id"]), "question": record["question"], **texts}


def _file_rows(versions: Sequence[tuple[str, int, int]]) -> Iterator[Record]:
    for path, _, _ in versions:
        record = None
        for record in read_records(path, require_answer=True):
            yield {"image": record["image"], **_text_fields(record)}
        if record is None:
            raise ValueError(f"{path} has no records")


def _checked(dataset: Dataset, split: str) -> Dataset:
    if "image" not in dataset.features:
        raise ValueError(f"the {split} split has no 'image' column; its columns are {dataset.column_names}")
    if isinstance(dataset.features["image"], datasets.Image):
        dataset = dataset.cast_column("image", datasets.Image(decode=False))
    elif isinstance(path := dataset[0]["image"], str) and not os.path.exists(path):
        raise FileNotFoundError(f"there is no photo {path}; for paths relative to a file of records, use --train_file")

    def check(row: Mapping[str, Any], index: int) -> Record:
        try:
            check_record(row, require_answer=True)
        except ValueError as error:
            raise ValueError(f"row {index} of the {split} split: {error}") from error
        return {"image": row["image"], **_text_fields({"id": index, **row})}

    features = Features({"image": dataset.features["image"], **TEXT_FEATURES})
    return dataset.map(check, with_indices=True, features=features, remove_columns=dataset.column_names)
