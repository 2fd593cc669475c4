"""Published checkpoints, mapped onto our modules."""

from collections.abc import Callable

from seqserve.core.errors import InputError
from seqserve.task import Task

from ..models.network import Network
from . import chronos, images, text
from .checkpoint import Checkpoint

Importer = Callable[[Checkpoint], tuple[Network, Task]]

# By a config.json's architecture, or else by its `model_type`.
IMPORTERS: dict[str, Importer] = {
    **dict.fromkeys(text.FAMILIES, text.import_text_model),
    **dict.fromkeys((chronos.BOLT, chronos.SECOND), chronos.import_chronos),
    images.VIT: images.import_vit,
    images.SWIN: images.import_swin,
}


def read_pretrained(checkpoint: Checkpoint) -> tuple[Network, Task]:
    model_type = str(checkpoint.config.get("model_type"))
    importer = IMPORTERS.get(checkpoint.architecture) or IMPORTERS.get(model_type)
    if importer is None:
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture} (model type {model_type}), which is "
            f"not supported. These are: {', '.join(IMPORTERS)}."
        )
    checkpoint.config.require("quantization_config", None)
    with checkpoint.report_faults():
        network, task = importer(checkpoint)
    return network.eval(), task
