"""From an image as a request gives it to RGB pixels of one size."""

import binascii
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ....core.arrays import Array
from ....core.errors import InputError, brief

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MAX_PIXELS = 64_000_000  # above a phone's 50-megapixel mode
MAX_SIDE = 65_535
DRAFT_MARGIN = 4  # a JPEG is decoded at a lower scale, down to this multiple of the wanted size


def read_pixels(source: object, size: tuple[int, int], resample: Image.Resampling) -> Array:
    """uint8 [height, width, 3], upright, for `size` as (width, height)."""
    try:
        if isinstance(source, np.ndarray):
            source = from_array(source)
        if isinstance(source, Image.Image):
            return fit(source, size, resample)
        with Image.open(io.BytesIO(file_bytes(source)), formats=FORMATS) as image:
            check_size(image)  # from the header, before any pixel is decoded
            image.draft(None, (DRAFT_MARGIN * max(size), DRAFT_MARGIN * max(size)))
            return fit(image, size, resample)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"the file is not an image. It takes {', '.join(FORMATS)}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"the image has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise InputError(f"the image cannot be read ({error}). Save it again.") from None


def file_bytes(source: object) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, Path):  # from Python or a command: a request's text is never a path
        return source.read_bytes()
    if not isinstance(source, str):
        raise InputError(
            f"the item is {brief(source)}. It takes a file in base64, "
            'or {"image": ..., "id": ...}.'
        )
    text = source.partition(",")[2] if source.startswith("data:") else source
    text = "".join(text.split()).replace("-", "+").replace("_", "/").rstrip("=")
    try:
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise InputError(
            f"{brief(source)} is not base64. Send the file's content: no URL or path is opened."
        ) from None


def from_array(array: Array) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"the array is {array.dtype} {list(array.shape)}. It takes uint8 [height, width], "
            "or [height, width, 3 or 4]."
        )
    return Image.fromarray(array)


def check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise InputError(
            f"the image has {image.width:,} by {image.height:,} pixels. The limit is "
            f"{MAX_PIXELS:,} in all, and {MAX_SIDE:,} a side. Scale it down."
        )


def fit(image: Image.Image, size: tuple[int, int], resample: Image.Resampling) -> Array:
    """As a viewer shows it: turned by its EXIF tag, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode in ("F", "I"):
        raise InputError("the image has 32-bit samples, of no fixed range. Save it with 8 or 16.")
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB").resize(size, resample))
    small = image.convert("RGBA").resize(size, resample)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", size, "white"), small).convert("RGB"))
