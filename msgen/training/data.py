"""Records as memory-mapped `datasets`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import datasets
from datasets import Dataset, Features, List, Value

from ..data.records import Record, check_record, read_records, references
from .arguments import DataArguments

TEXT_FEATURES = {
    "id": Value("string"),
    "question": Value("string"),
    "answer": List(Value("string")),
    "explanation": List(Value("string")),
}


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
