"""Photos: opened upright, then squashed to the model's square."""

import importlib
import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from transformers.image_processing_backends import PilBackend
from transformers.image_transforms import to_pil_image
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .boxes_msgen import Size

type PhotoInput = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_SIDE = 65_535  # as in JPEG; Pillow limits the area

with suppress(ImportError):
    importlib.import_module("pillow_heif").register_heif_opener()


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
    """Whether turning it upright swaps its width and height. Pillow has already swapped those of a TIFF."""
    return photo.format != "TIFF" and photo.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def turn_upright(photo: Image.Image) -> None:
    """In place."""
    try:
        ImageOps.exif_transpose(photo, in_place=True)
    except (TypeError, struct.error):  # it is turned, but Pillow cannot write a malformed tag back  # fmt: skip
        for name in ("exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"):
            photo.info.pop(name, None)


@contextmanager
def _opened(source: PhotoInput) -> Iterator[Image.Image]:
    if not isinstance(source, str | os.PathLike | bytes):
        if not isinstance(source, Image.Image) and not hasattr(source, "__array__"):
            raise ValueError(f"a photo is a path, bytes, a Pillow image or an array, not a {type(source).__name__}")
        yield source if isinstance(source, Image.Image) else _from_array(np.atleast_3d(source))
        return
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as photo:
            if photo.format == "EPS":  # Pillow would have Ghostscript run it
                raise OSError("PostScript is a program, not a photo")
            if max(photo.size) > MAX_SIDE:
                raise OSError(f"a side has {max(photo.size):,} pixels, but the limit is {MAX_SIDE:,}")
            yield photo
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        name = "from bytes" if isinstance(source, bytes) else os.fspath(source)
        needs_plugin = name.lower().endswith((".heic", ".heif")) and ".heic" not in Image.registered_extensions()
        advice = "; HEIC needs `pip install pillow-heif`" * needs_plugin
        raise OSError(f"cannot read the photo {name}: {getattr(error, 'strerror', None) or error}{advice}") from error


def _from_array(values: np.ndarray) -> Image.Image:
    """Channels last if they can be, or a photo three pixels high would be taken for its channels."""
    is_last = values.shape[-1] in (1, 3, 4) or values.shape[0] > 4
    if values.ndim > 3 or not values.size or values.shape[-1 if is_last else 0] > 4:
        raise ValueError(f"an array of shape {values.shape} is not one photo with up to four channels")
    layout = "channels_last" if is_last else "channels_first"
    return to_pil_image(_eight_bits(values), input_data_format=layout)


def _eight_bits(values: np.ndarray) -> np.ndarray:
    return (values >> 8).astype(np.uint8) if values.dtype.name == "uint16" else values


def _as_seen(photo: Image.Image) -> Image.Image:
    turn_upright(photo := photo.copy())
    if photo.mode.startswith("I;16"):  # convert() would clip at 255 instead of scaling
        photo = Image.fromarray(_eight_bits(np.asarray(photo)))
    elif photo.mode in ("I", "F") and not 1 < np.asarray(photo).max() <= 255:
        raise ValueError("its 32-bit values do not say which is white; save it with 8 or 16 bits")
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
