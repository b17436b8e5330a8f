"""The output of a frozen vision tower, kept on disk so that each photo passes through it once."""

import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from processing_msgen import MSGeNProcessor, load_photo

from ..checkpoints import fingerprint


class VisionCache:
    """Files are named by the photo's content, in a folder for each tower, resolution and precision."""

    def __init__(self, folder: str | os.PathLike[str], model: Any, processor: MSGeNProcessor) -> None:
        if model.config.vlm_config is None:
            raise ValueError("only the vision-language trunk can cache its vision features")
        tower = model.encoder.vision.backbone
        precision = str(tower.dtype).removeprefix("torch.")
        self.folder = Path(folder) / f"{fingerprint(tower.state_dict())}-{model.config.image_size}-{precision}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.image_processor = processor.image_processor

    @torch.no_grad()
    def add(self, photo: str | bytes, model: Any) -> None:
        if (path := self._path(photo)).exists():
            return
        pixel_values = self.image_processor([load_photo(photo)], return_tensors="pt")["pixel_values"]
        features = model.encoder.vision.extract(pixel_values.to(model.device))[0]
        unfinished = path.with_suffix(f".{os.getpid()}")  # a killed run leaves no half of a file
        save_file({"features": features.cpu()}, unfinished)
        unfinished.replace(path)

    def __getitem__(self, photo: str | bytes) -> torch.Tensor:
        """(tiles, patches, width)"""
        return load_file(self._path(photo))["features"]

    def _path(self, photo: str | bytes) -> Path:
        content = photo if isinstance(photo, bytes) else Path(photo).read_bytes()
        return self.folder / f"{hashlib.sha256(content).hexdigest()}.safetensors"
