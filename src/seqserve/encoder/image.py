"""The input for images. Pillow is slow to import, so `pixels` loads when the first is read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, PositiveInt

from ..core.arrays import Array
from ..core.errors import InputError, TooLargeError
from ..core.items import Examples, Inputs, Items, Roster, parse_items
from ..io.options import Reading, Source
from ..task import Facts
from .input import Encoded, EncoderContract, Input
from .windows import WindowOptions

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MAX_IMAGES = 128  # in a request: decoded, each is far larger than its file
MAX_IMAGE_BYTES = 16 * 2**20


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

    def take(self, indices: Array) -> Self:
        return replace(self, places=self.places[indices], pixels=self.pixels[indices])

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
        from .pixels import read_pixels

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
        from .pixels import make_probes

        return make_probes()

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Images]]:
        if not isinstance(source, Path):
            raise InputError("This model takes images, not a table. Give them in a list.")
        if source.is_dir():
            return self.parse_in_pieces(find_images(source))
        return self.parse_in_pieces([{"image": source, "id": source.name}])


def find_images(folder: Path) -> ImageFiles:
    """Lists a folder's images. One in a subfolder has that folder's name as its label."""
    from ..io.formats.streams import list_files

    if not (files := list_files(folder, SUFFIXES)):
        raise InputError(f"{folder} has no images ({', '.join(SUFFIXES)}).")
    labels = [file.parts[0] if len(file.parts) > 1 else None for file in files]
    ids = [file.as_posix() for file in files]
    return ImageFiles(folder, np.array(ids, object), np.array(labels, object))
