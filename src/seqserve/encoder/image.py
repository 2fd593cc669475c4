"""The input for images. Pillow is slow to import, so it loads when the first is read."""

import base64
import binascii
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field, PositiveInt

from ..core.arrays import Array
from ..core.errors import InputError, TooLargeError, quote_value
from ..core.items import Examples, Inputs, Items, Roster, parse_items
from ..io.options import Reading, Source
from ..task import Facts
from .input import Encoded, EncoderContract, Input
from .windows import WindowOptions

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MAX_IMAGES = 128  # in a request: decoded, each is far larger than its file
MAX_IMAGE_BYTES = 16 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 64_000_000  # above a phone's 50-megapixel mode
MAX_SIDE = 65_535
DRAFT_MARGIN = 4  # a JPEG is decoded at a lower scale, down to this multiple of the wanted size
PROBE_SIZES = ((48, 32), (224, 224), (320, 240), (200, 300), (256, 256), (400, 180))


class ImageContract(EncoderContract):
    height: PositiveInt  # every image is resized to this
    width: PositiveInt
    resample: int = Field(2, ge=0, le=5)  # Pillow's number for a filter; 2 is bilinear
    tokens: PositiveInt  # what one image costs in a batch

    def describe(self) -> Facts:
        return {"size": f"any; resized to {self.width} x {self.height} pixels"}


@dataclass(slots=True, kw_only=True)
class Images(Items):
    pixels: Array  # uint8 [items, height, width, 3]

    def count_bytes(self) -> int:
        return self.pixels.nbytes


@dataclass(frozen=True, eq=False)
class ImageFiles(Examples):
    """Images on disk, which are decoded piece by piece."""

    folder: Path
    ids: Array  # their paths within the folder
    labels: Array
    id_type = None

    def to_item(self, index: int) -> dict[str, Any]:
        return {"image": self.folder / self.ids[index], "id": self.ids[index]}


class ImageInput(Input):
    name = "image"
    field = "images"
    piece_items = 256
    reads_tables = False
    quick_bytes = 0
    Contract = ImageContract
    contract: ImageContract

    def check_request(self, items: Sequence[object]) -> None:
        if len(items) > MAX_IMAGES:
            raise TooLargeError(
                f"images: got over {MAX_IMAGES} items. A request takes 1 to {MAX_IMAGES}."
            )
        for place, item in enumerate(items):
            file = item.get("image") if isinstance(item, dict) else item
            if isinstance(file, str | bytes):
                size = len(file) * 3 // 4 if isinstance(file, str) else len(file)
                if size > MAX_IMAGE_BYTES:
                    limit = f"The limit is {MAX_IMAGE_BYTES:,}. Scale it down."
                    raise TooLargeError(f"images[{place}]: the file has {size:,} bytes. {limit}")

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Images]:
        roster = Roster(len(items), list_name="images", first=first)
        if not (decoded := dict(parse_items(items, roster, self.decode))):
            return Inputs(roster, [])
        places, pixels = np.array(list(decoded)), np.stack(list(decoded.values()))
        return Inputs(roster, [Images(roster=roster, places=places, pixels=pixels)])

    def decode(self, item: object) -> Array:
        contract = self.contract
        if isinstance(item, Mapping) and {"image"} <= item.keys() <= {"image", "id"}:
            item = item["image"]
        try:
            return read_pixels(item, (contract.width, contract.height), contract.resample)
        except InputError as error:
            raise InputError(f"{item}: {error}") if isinstance(item, Path) else error from None

    def check_options(self, options: WindowOptions) -> None:
        super().check_options(options)
        if options.in_windows:
            raise InputError("`window`, `stride` and `normal` are for sequences and texts.")
        if options.needs_places:
            raise InputError("`explain` works on sequences and texts. Leave it out for images.")

    def encode(self, images: Images, options: WindowOptions) -> Encoded:
        widths = np.full(len(images), self.contract.tokens)
        return Encoded(images, widths, lambda indices: {"pixels": images.pixels[indices]})

    def probes(self) -> list[object]:
        """Makes JPEG files in base64. The first is small, as it serves as a bundle's example."""
        rng = np.random.default_rng(0)
        probes: list[object] = []
        for size in PROBE_SIZES:
            draw_picture(size, rng).save(file := io.BytesIO(), "JPEG")
            probes.append(base64.b64encode(file.getvalue()).decode())
        return probes

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Images]]:
        if not isinstance(source, Path):
            raise InputError("This model takes images, not a table. Give them in a list.")
        if source.is_dir():
            return self.parse_in_pieces(find_images(source))
        return self.parse_in_pieces([{"image": source, "id": source.name}])

    def read_labelled(self, source: Source, reading: Reading) -> ImageFiles:
        if not isinstance(source, Path):
            raise InputError("This model takes images, not a table. Give a folder of them.")
        found = find_images(source) if source.is_dir() else None
        if not found or not (found := found.take(found.labels.astype(bool))):
            raise InputError(
                f"{source} has no images in class folders. Put each class's files in a folder "
                "named after the class."
            )
        labels = [find_full_label(name, self.contract.labels) for name in found.labels]
        return replace(found, labels=np.array(labels, object))


def find_full_label(name: str, labels: Sequence[str]) -> str:
    """Finds the label that a folder means. ImageNet's have synonyms: "tabby, tabby cat"."""
    wanted = name.replace("_", " ").casefold()
    found = [label for label in labels if wanted in label.casefold().split(", ")]
    return found[0] if len(found) == 1 and name not in labels else name


def find_images(folder: Path) -> ImageFiles:
    """Lists a folder's images. One in a subfolder has that folder's name as its label."""
    from ..io.formats.streams import list_files

    if not (files := list_files(folder, SUFFIXES)):
        raise InputError(f"{folder} has no images ({', '.join(SUFFIXES)}).")
    labels = [file.parts[0] if len(file.parts) > 1 else None for file in files]
    ids = [file.as_posix() for file in files]
    return ImageFiles(folder, np.array(ids, object), np.array(labels, object))


def read_pixels(source: object, size: tuple[int, int], resample: int) -> Array:
    """Decodes an image to uint8 [height, width, 3], upright. `size` is (width, height)."""
    from PIL import Image, UnidentifiedImageError

    try:
        if isinstance(source, np.ndarray):
            source = image_from_array(source)
        if isinstance(source, Image.Image):
            return fit_image(source, size, resample)
        with Image.open(io.BytesIO(read_file_bytes(source)), formats=FORMATS) as image:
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


def read_file_bytes(source: object) -> bytes:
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


def image_from_array(array: Array) -> "Picture":
    from PIL import Image

    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            f"the array is {array.dtype} {list(array.shape)}. It takes uint8 [height, width], "
            "or [height, width, 3 or 4]."
        )
    return Image.fromarray(array)


def check_size(image: "Picture") -> None:
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise InputError(
            f"the image has {image.width:,} by {image.height:,} pixels. The limit is "
            f"{MAX_PIXELS:,} in all, and {MAX_SIDE:,} a side. Scale it down."
        )


def fit_image(image: "Picture", size: tuple[int, int], resample: int) -> Array:
    """Resizes an image as a viewer shows it: turned by its EXIF tag, and on white."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode in ("F", "I"):
        raise InputError("the image has 32-bit samples, of no fixed range. Save it with 8 or 16.")
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGB").resize(size, resample))
    small = image.convert("RGBA").resize(size, resample)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", size, "white"), small).convert("RGB"))


def draw_picture(size: tuple[int, int], rng: np.random.Generator) -> "Picture":
    """Makes up a picture. Like a photograph, it has edges, textures and smooth light."""
    from PIL import Image, ImageDraw

    def cloud(cells: int) -> "Picture":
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
