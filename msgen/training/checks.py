"""The checks on the data before a run."""

import functools
import hashlib
import os
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from tqdm.auto import tqdm

from modeling_msgen import MSGeNConfig
from processing_msgen import MSGeNProcessor, Size, find_regions, load_photo, photo_size

from .data import distinct_photos, photo_source


def check_records(dataset: Dataset, split: str, processor: MSGeNProcessor, config: MSGeNConfig) -> tuple[int, int]:
    """Find the records that would stop a run halfway. Processes share the work.

    Returns:
        How many of the explanations' boxes are narrower or lower than a patch, and how many there are.
    """
    state, template, size_by_path = PartialState(), processor.template, functools.cache(_checked_size)
    rows = range(1024 * state.process_index, len(dataset), 1024 * state.num_processes)
    columns = ("id", "image", "question", "answer", "explanation")
    small = total = 0
    for start in tqdm(rows, desc=f"Checking the {split} data", unit_scale=1024, disable=None):
        for name, image, question, answers, texts in zip(*map(dataset[start : start + 1024].get, columns), strict=True):
            explanation = texts[0] if texts and not processor.direct_task else None
            try:
                source = photo_source(image)
                height, width = size = _checked_size(source) if isinstance(source, bytes) else size_by_path(source)
                for ids, limit in (
                    (template.encode_prompt(question, size, direct=True), config.max_prompt_length),
                    (template.encode_target(answers[0], explanation, size), config.max_position_embeddings),
                ):
                    if len(ids) > limit:
                        raise ValueError(f"its text has {len(ids)} tokens, but the model reads at most {limit}")
            except (OSError, ValueError) as error:
                raise ValueError(f"record {name} of the {split} data: {error}") from error
            for _, (x1, y1, x2, y2) in find_regions(explanation or ""):
                small += min((x2 - x1) / width, (y2 - y1) / height) < 1 / config.grid_size
                total += 1
    smalls, totals = zip(*gather_object([(small, total)]), strict=True)
    return sum(smalls), sum(totals)


def shared_photos(train: Dataset, validation: Dataset) -> list[str]:
    """The validation photos that are also trained on, under any name: their paths, or else their records' ids."""
    held_out = {_content(source): name for source, name in distinct_photos(validation)}
    sizes = {size for size, _ in held_out}
    trained = {_content(source) for source, _ in distinct_photos(train) if _size(source) in sizes}
    return sorted(name for content, name in held_out.items() if content in trained)


def _checked_size(source: str | bytes) -> Size:
    load_photo(source, min_side=1)  # a truncated file has a sound header
    return photo_size(source)


def _size(source: str | bytes) -> int:
    return len(source) if isinstance(source, bytes) else os.path.getsize(source)


def _content(source: str | bytes) -> tuple[int, bytes]:
    return _size(source), hashlib.sha256(source if isinstance(source, bytes) else Path(source).read_bytes()).digest()
