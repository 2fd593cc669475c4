"""The task of an image classifier."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from ....core.arrays import Array
from ....core.errors import InputError
from ....core.items import Inputs, Items, Roster
from ....core.record import Record
from ....io.formats.streams import list_files
from ....io.options import Reading, Source
from ....io.request_items import parse_items
from ..options import ClassifyOptions
from ..task import ClassifierTask, Encoded
from .files import SUFFIXES, read_pixels
from .probes import image_probes


class ImageContract(Record):
    labels: tuple[str, ...]
    thresholds: tuple[float, ...] = ()  # a multi-label model has one for each label
    height: PositiveInt  # every image is resized to this
    width: PositiveInt
    resample: Image.Resampling = Image.Resampling.BILINEAR
    tokens: PositiveInt  # what one image costs in a batch


@dataclass(slots=True, kw_only=True)
class Images(Items):
    pixels: Array  # uint8 [items, height, width, 3]

    def take(self, indices: Array) -> Self:
        return replace(self, places=self.places[indices], pixels=self.pixels[indices])


class ImageTask(ClassifierTask):
    kind = "image_classifier"
    field = "images"
    piece_items = 256
    Contract = ImageContract
    contract: ImageContract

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

    def encode(self, images: Images, options: ClassifyOptions) -> Encoded:
        if options.explain:
            raise InputError("`explain` works on sequences and texts. Leave it out for images.")
        widths = np.full(len(images), self.contract.tokens)
        return Encoded(images, widths, lambda indices: {"pixels": images.pixels[indices]})

    def probes(self) -> list[object]:
        return image_probes()

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Images]]:
        if not isinstance(source, Path):
            raise InputError("This model takes images, not a table. Give them in a list.")
        if source.is_dir():
            return self.parse_in_pieces(find_images(source).values())
        return self.parse_in_pieces([{"image": source, "id": source.name}])


def find_images(folder: Path) -> dict[Path, dict[str, object]]:
    """Items by their path within the folder."""
    if not (files := list_files(folder, SUFFIXES)):
        raise InputError(f"{folder} has no images ({', '.join(SUFFIXES)}).")
    return {file: {"image": folder / file, "id": file.as_posix()} for file in files}
