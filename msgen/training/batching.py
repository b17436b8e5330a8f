"""From records to batches."""

import functools
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from transformers import BatchFeature

from processing_msgen import MSGeNProcessor, load_photo, photo_size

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
        return BatchFeature({**self.encode_text(records), **self._photos(records)})

    def prompts(self, records: Sequence[Mapping[str, Any]]) -> BatchFeature:
        """For `generate`: these ask for an explanation, whether or not the records have one."""
        return BatchFeature({**self.encode_text(records, with_labels=False), **self._photos(records)})

    def encode_text(self, records: Sequence[Mapping[str, Any]], with_labels: bool = True) -> dict[str, torch.Tensor]:
        questions, targets = [record["question"] for record in records], _targets(records) if with_labels else {}
        encoded = self.processor.encode_text(self.sizes(records), questions, **targets)
        return {name: torch.tensor(ids) for name, ids in encoded.items()}

    def sizes(self, records: Sequence[Mapping[str, Any]]) -> list[tuple[int, int]]:
        return _for_each_photo(photo_size, records)

    def _photos(self, records: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        if self.vision_cache is not None:
            return {"vision_features": torch.stack(_for_each_photo(self.vision_cache.__getitem__, records))}
        return {"pixel_values": torch.cat(_for_each_photo(self._pixels, records))}

    def _pixels(self, source: Any) -> torch.Tensor:
        return self.processor.image_processor([load_photo(source)], return_tensors="pt")["pixel_values"]


def _for_each_photo(function: Callable[[Any], Any], records: Sequence[Mapping[str, Any]]) -> list[Any]:
    """It is called once for a file that several records name."""
    cached = functools.cache(function)
    sources = (photo_source(record["image"]) for record in records)
    return [(cached if isinstance(source, str | bytes) else function)(source) for source in sources]


def _targets(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        "answer": [first_reference(record, "answer") or "" for record in records],
        "explanation": [first_reference(record, "explanation") for record in records],
    }
