"""Photos, boxes, the notation and `MSGeNProcessor`. Importing this registers the processor with `AutoProcessor`."""

from transformers import AutoProcessor

# The top-level name demands torchvision on Transformers 5.17.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from configuration_msgen import MSGeNConfig

from .boxes_msgen import Box, Size, clip_box
from .image_processing_msgen import MSGeNImageProcessor, PhotoInput, load_photo, photo_size
from .notation_msgen import Piece, Region, check_text, find_regions, format_notation, parse_notation
from .processing_msgen import MSGeNProcessor

AutoImageProcessor.register(MSGeNConfig, image_processor_classes={"pil": MSGeNImageProcessor}, exist_ok=True)
AutoProcessor.register(MSGeNConfig, MSGeNProcessor, exist_ok=True)

__all__ = [
    "Box",
    "MSGeNImageProcessor",
    "MSGeNProcessor",
    "PhotoInput",
    "Piece",
    "Region",
    "Size",
    "check_text",
    "clip_box",
    "find_regions",
    "format_notation",
    "load_photo",
    "parse_notation",
    "photo_size",
]
