"""Picks the importer for a checkpoint."""

from collections.abc import Callable

from pydantic import ValidationError

from seqserve.data.errors import InputError
from seqserve.routes.task import Task

from ..models.network import Network
from . import bert, chronos, vit
from .checkpoint import Checkpoint

Importer = Callable[[Checkpoint], tuple[Network, Task]]

# By a config.json's architecture, or else by its `model_type`.
IMPORTERS: dict[str, Importer] = {
    **dict.fromkeys(bert.FAMILIES, bert.import_classifier),
    **dict.fromkeys((chronos.BOLT, chronos.SECOND), chronos.import_chronos),
    vit.ARCHITECTURE: vit.import_classifier,
}


def read_pretrained(checkpoint: Checkpoint) -> tuple[Network, Task]:
    model_type = str(checkpoint.config.get("model_type"))
    importer = IMPORTERS.get(checkpoint.architecture) or IMPORTERS.get(model_type)
    if importer is None:
        raise InputError(
            f"{checkpoint.name} is a {checkpoint.architecture} (model type {model_type}), which is "
            f"not supported. These are: {', '.join(IMPORTERS)}."
        )
    try:
        network, task = importer(checkpoint)
    except (KeyError, ValidationError) as error:
        raise InputError(f"{checkpoint.name} lacks a valid setting or tensor: {error}") from error
    return network.eval(), task
