"""Photos made ready for the model, and a bounded store of what its vision module saw in them."""

import hashlib
import io
import itertools
import os
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from modeling_msgen.encoder_msgen import Sight
from processing_msgen import MSGeNImageProcessor, PhotoInput, Size, load_photo, photo_size

MAX_SIGHT_BYTES = 256 * 2**20  # about 250 photos for the default model
# A JPEG is decoded at a half, a quarter or an eighth of its size while that leaves this many times the model's side.
DRAFT_MARGIN = 2
CPU_PIXELS = 2**17  # in one pass of the vision module; more would only outgrow the caches


@dataclass
class Photo:
    pixels: torch.Tensor  # the model's input, (3, side, side)
    size: Size  # of the upright original

    def __post_init__(self) -> None:
        self.key = hashlib.sha256(np.ascontiguousarray(self.pixels)).digest()


class PhotoReader:
    """Consecutive questions on one file decode it once."""

    def __init__(self, image_processor: MSGeNImageProcessor, may_draft: bool) -> None:
        self.image_processor, self.may_draft = image_processor, may_draft
        self._last: tuple[bytes, Photo] | None = None

    def __call__(self, source: PhotoInput) -> Photo:
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if not is_file and not isinstance(source, bytes):
            photo = load_photo(source)
            return self._prepared(photo, (photo.height, photo.width))
        with io.BytesIO(source) if isinstance(source, bytes) else open(str(source), "rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if (last := self._last) is None or last[0] != digest:
            side = DRAFT_MARGIN * self.image_processor.size["height"] if self.may_draft else None
            last = self._last = digest, self._prepared(load_photo(source, min_side=side), photo_size(source))
        return last[1]

    def _prepared(self, photo: Any, size: Size) -> Photo:
        return Photo(self.image_processor([photo], return_tensors="pt")["pixel_values"][0], size)


class SightCache:
    """By the photos' content. The least recently used go first."""

    def __init__(self, encoder: Any, max_bytes: int = MAX_SIGHT_BYTES) -> None:
        self.encoder, self.max_bytes = encoder, max_bytes
        self._sights: OrderedDict[bytes, list[Any]] = OrderedDict()

    def __call__(self, photos: list[Photo]) -> Sight:
        new = {photo.key: photo.pixels for photo in photos if photo.key not in self._sights}
        at_once = 1 + CPU_PIXELS // photos[0].pixels[0].numel() if self.encoder.device.type == "cpu" else len(photos)
        for keys in itertools.batched(new, at_once, strict=False):
            seen = self.encoder.see(torch.stack([new[key] for key in keys]).to(self.encoder.device))
            for row, key in enumerate(keys):  # copies, or one row would keep its whole batch alive
                self._sights[key] = [None if part is None else part[row].clone() for part in seen]
        for photo in photos:
            self._sights.move_to_end(photo.key)
        rows = [self._sights[photo.key] for photo in photos]
        each = sum(part.nbytes for part in rows[0] if part is not None)
        while len(self._sights) * each > self.max_bytes:
            self._sights.popitem(last=False)
        return Sight(*(None if parts[0] is None else torch.stack(parts) for parts in zip(*rows, strict=True)))  # type: ignore[arg-type]
