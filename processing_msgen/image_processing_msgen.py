"""Photos: opened upright, then squashed to the model's square."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from transformers.image_processing_backends import PilBackend
from transformers.image_transforms import to_pil_image
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .boxes_msgen import Size

type PhotoInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


def load_photo(source: PhotoInput, min_side: int | None = None) -> Image.Image:
    """Return the photo as its owner sees it: RGB, EXIF rotation applied, transparency on white.

    A string is always a local path, never a URL. With `min_side`, a large JPEG file is decoded faster, at a fraction
    of its size that keeps both sides at least that long.
    """
    with _opened(source) as photo:
        if min_side is not None and photo is not source:
            photo.draft(None, (min_side, min_side))
        return _as_seen(photo)


def photo_size(source: PhotoInput) -> Size:
    """The (height, width) of `load_photo(source)`, from the file's header."""
    with _opened(source) as photo:
        return photo.size if is_sideways(photo) else (photo.height, photo.width)


def is_sideways(photo: Image.Image) -> bool:
    """Whether turning it upright swaps its width and height."""
    return photo.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


@contextmanager
def _opened(source: PhotoInput) -> Iterator[Image.Image]:
    if not isinstance(source, str | os.PathLike | bytes):
        yield source if isinstance(source, Image.Image) else to_pil_image(np.atleast_3d(source))
        return
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as photo:
            yield photo
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        name = "from bytes" if isinstance(source, bytes) else os.fspath(source)
        raise OSError(f"cannot read the photo {name}: {getattr(error, 'strerror', None) or error}") from error


def _as_seen(photo: Image.Image) -> Image.Image:
    photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I;16"):  # convert() would clip at 255 instead of scaling
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


class MSGeNImageProcessor(PilBackend):
    """Resizes to `size` without cropping or padding, so a fraction of the input is that fraction of the photo."""

    do_convert_rgb = True
    do_resize = True
    do_rescale = True
    do_normalize = True
    size: Any = {"height": 384, "width": 384}
    resample = Image.Resampling.BICUBIC
    image_mean = IMAGENET_DEFAULT_MEAN
    image_std = IMAGENET_DEFAULT_STD


MSGeNImageProcessor.register_for_auto_class("AutoImageProcessor")
