"""The task of an image classifier."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from PIL import Image
from pydantic import PositiveInt

from ...data.errors import InputError
from ...data.record import Record
from ...runtime.plan import Plan, Rows
from ...tables.folders import list_files
from ...tables.options import Reading, Source
from ...tables.sequences import parse_id
from ..task import Holdout, Options, Task
from .holdout import LabelledHoldout
from .image_files import SUFFIXES, read_pixels
from .image_probes import image_probes
from .plan import Classes, ClassPlan


class ImageContract(Record):
    labels: tuple[str, ...]
    height: PositiveInt  # every image is resized to this
    width: PositiveInt
    resample: Image.Resampling = Image.Resampling.BILINEAR
    tokens: PositiveInt  # what one image costs in a batch


class ImageTask(Task):
    kind = "image_classifier"
    route = "classify"
    field = "images"
    Contract = ImageContract
    contract: ImageContract

    def prepare(self, item: object, options: Options) -> Plan:
        if options.explain:
            raise InputError("`explain` works on sequences and texts. Leave it out for images.")
        contract, id = self.contract, None
        if isinstance(item, Mapping) and {"image"} <= item.keys() <= {"image", "id"}:
            item, id = item["image"], parse_id(item.get("id"))
        try:
            pixels = read_pixels(item, (contract.width, contract.height), contract.resample)
        except InputError as error:
            raise InputError(f"{item}: {error}") if isinstance(item, Path) else error from None
        rows = Rows({"pixels": pixels[None]}, 1, contract.tokens)
        return ClassPlan(Classes(contract.labels), rows, options, id)

    def probes(self) -> list[object]:
        return image_probes()

    def read_items(self, source: Source, reading: Reading) -> Iterator[object]:
        if not isinstance(source, Path):
            raise InputError("This model takes images, not a table. Give them in a list.")
        if source.is_dir():
            return iter(find_images(source).values())
        return iter([{"image": source, "id": source.name}])

    def read_holdout(self, path: Path, reading: Reading) -> Holdout:
        found = find_images(path) if path.is_dir() else {}
        items = {file: item for file, item in found.items() if len(file.parts) > 1}
        if not items:
            raise InputError(
                f"{path} has no images in class folders. Put each class's files in a folder named "
                "after the class."
            )
        labels = [self.full_label(file.parts[0]) for file in items]
        return LabelledHoldout(list(items.values()), labels)

    def full_label(self, name: str) -> str:
        """ImageNet's labels list synonyms, as in "tabby, tabby cat". A folder may name one."""
        labels = self.contract.labels
        wanted = name.replace("_", " ").casefold()
        found = [label for label in labels if wanted in label.casefold().split(", ")]
        return found[0] if len(found) == 1 and name not in labels else name


def find_images(folder: Path) -> dict[Path, dict[str, object]]:
    """Items by their path within the folder."""
    if not (files := list_files(folder, SUFFIXES)):
        raise InputError(f"{folder} has no images ({', '.join(SUFFIXES)}).")
    return {file: {"image": folder / file, "id": file.as_posix()} for file in files}
