"""From records to batches."""

import functools
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from transformers import BatchFeature

from processing_msgen import MSGeNProcessor, photo_size

from ..data.records import first_reference
from .data import photo_source
from .vision_cache import VisionCache


class PhotoGroups(torch.utils.data.Dataset[list[Mapping[str, Any]]]):
    """Each item is a list of at most `size` records on one photo. A batch then encodes that photo once."""

    def __init__(self, records: Dataset, size: int, seed: int) -> None:
        if size < 1:
            raise ValueError(f"a group needs at least one question, not {size}")
        by_photo = defaultdict(list)
        for index, image in enumerate(records["image"]):
            by_photo[hash(photo_source(image))].append(index)
        rng = random.Random(seed)
        self.records = records
        self.groups: list[list[int]] = []
        for indices in by_photo.values():
            rng.shuffle(indices)
            count = -(-len(indices) // size)
            self.groups += [indices[start::count] for start in range(count)]

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> list[Mapping[str, Any]]:
        # Rows also share the words that they begin with.
        return sorted((self.records[row] for row in self.groups[index]), key=lambda record: record["question"])


@dataclass
class MSGeNCollator:
    """Batches records, or `PhotoGroups`. Of several reference answers or explanations, the first is trained."""

    processor: MSGeNProcessor
    vision_cache: VisionCache | None = None

    def __call__(self, items: Sequence[Any]) -> BatchFeature:
        records = [record for item in items for record in (item if isinstance(item, list) else [item])]
        photos = [photo_source(record["image"]) for record in records]
        if self.vision_cache is None:
            return self.processor(images=photos, **_texts(records), return_tensors="pt")
        features = torch.stack(list(map(functools.cache(self.vision_cache.__getitem__), photos)))
        return BatchFeature({**self.encode_text(records), "vision_features": features})

    def encode_text(self, records: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        sizes = list(map(functools.cache(photo_size), (photo_source(record["image"]) for record in records)))
        return {name: torch.tensor(ids) for name, ids in self.processor.encode_text(sizes, **_texts(records)).items()}


def _texts(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "text": [record["question"] for record in records],
        "answer": [first_reference(record, "answer") or "" for record in records],
        "explanation": [first_reference(record, "explanation") for record in records],
    }
