"""From an image file to RGB pixels of one size, and made-up pictures for checks without data."""

import base64
import binascii
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

from ..core.arrays import Array
from ..core.errors import InputError, quote_value

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 64_000_000  # above a phone's 50-megapixel mode
MAX_SIDE = 65_535
DRAFT_MARGIN = 4  # a JPEG is decoded at a lower scale, down to this multiple of the wanted size
PROBE_SIZES = ((48, 32), (224, 224), (320, 240), (200, 300), (256, 256), (400, 180))


def read_pixels(source: object, size: tuple[int, int], resample: int) -> Array:
    """Decodes an image to uint8 [height, width, 3], upright. `size` is (width, height)."""
    try:
        if isinstance(source, np.ndarray):
            source = image_from_array(source)
        if isinstance(source, Image.Image):
            return fit_image(source, size, resample)
        with Image.open(io.BytesIO(read_bytes_of(source)), formats=FORMATS) as image:
            check_size(image)  # from the header, before any pixel is decoded
            image.draft(None, (DRAFT_MARGIN * max(size), DRAFT_MARGIN * max(size)))
            return fit_image(image, size, resample)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"the file is not an image. It takes {', '.join(FORMATS)}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"the image has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise InputError(f"the image cannot be read ({error}). Save it again.") from None


def read_bytes_of(source: object) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, Path):  # from Python or a command: a request's text is never a path
        return source.read_bytes()
    if not isinstance(source, str):
        raise InputError(
            f"the item is {quote_value(source)}. It takes a file in base64, "
            'or {"image": ..., "id": ...}.'
        )
    text = source.partition(",")[2] if source.startswith("data:") else source
    text = "".join(text.split()).replace("-", "+").replace("_", "/").rstrip("=")
    try:
        return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
    except ValueError:
        raise InputError(
            f"{quote_value(source)} is not base64. Send the file's content: "
            "no URL or path is opened."
        ) from None


def image_from_array(array: Array) -> Image.Image:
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


def fit_image(image: Image.Image, size: tuple[int, int], resample: int) -> Array:
    """Resizes an image as a viewer shows it: turned by its EXIF tag, and on white."""
    image = ImageOps.exif_transpose(image)
    if image.mode in ("F", "I"):
        raise InputError("the image has 32-bit samples, of no fixed range. Save it with 8 or 16.")
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB").resize(size, resample))
    small = image.convert("RGBA").resize(size, resample)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", size, "white"), small).convert("RGB"))


def draw_picture(size: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    """Makes up a picture. Like a photograph, it has edges, textures and smooth light."""

    def cloud(cells: int) -> Image.Image:
        colours = rng.normal(rng.uniform(40, 215, 3), 30, (cells, cells, 3))
        colours += rng.normal(0, 30, (cells, cells, 1))
        small = Image.fromarray(colours.clip(0, 255).astype(np.uint8))
        return small.resize(size, Image.Resampling.BICUBIC)

    picture = cloud(3)
    for _ in range(rng.integers(2, 12)):
        outline = Image.new("L", size)
        centre, radius = rng.uniform(0.1, 0.9, 2) * size, rng.uniform(0.05, 0.3) * min(size)
        ImageDraw.Draw(outline).regular_polygon(
            (*centre, radius), int(rng.choice([3, 4, 30])), rng.uniform(0, 90), fill=255
        )
        picture.paste(cloud(int(rng.choice([2, 8, 32, 96]))), mask=outline)
    return picture


def make_probes() -> list[object]:
    """Makes JPEG files in base64. The first is small, as it serves as a bundle's example."""
    rng = np.random.default_rng(0)
    probes: list[object] = []
    for size in PROBE_SIZES:
        draw_picture(size, rng).save(file := io.BytesIO(), "JPEG")
        probes.append(base64.b64encode(file.getvalue()).decode())
    return probes
