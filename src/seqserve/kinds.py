"""Every kind of model and every route, and what a bundle's manifest says of its kind."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from .anomalies.route import ANOMALIES
from .core.errors import BundleError, describe_invalid
from .encoder.classify import CLASSIFY
from .encoder.embed import EMBED
from .encoder.entities import ENTITIES
from .encoder.image import ImageInput
from .encoder.regress import REGRESS
from .encoder.series import SeriesInput
from .encoder.text import TextInput
from .forecaster.chronos import ChronosTask
from .forecaster.task import FORECAST
from .forecaster.trained import TrainedTask
from .forecaster.zero_shot import ZeroShotTask
from .runtime.bundle import Bundle, unreadable_error
from .task import Contract, Facts, Route, Signature, Task


@dataclass(frozen=True)
class Kind:
    """One kind of model. An encoder's task is its input, and its main route is its head."""

    name: str  # stored in manifests, so it never changes
    task: type[Task]
    route: Route  # the one that `predict` and `evaluate` take
    other_routes: tuple[Route, ...] = ()

    @property
    def routes(self) -> dict[str, Route]:
        return {route.name: route for route in (self.route, *self.other_routes)}


KINDS = {
    kind.name: kind
    for kind in (
        Kind("series_classifier", SeriesInput, CLASSIFY, (EMBED,)),
        Kind("text_classifier", TextInput, CLASSIFY, (EMBED,)),
        Kind("image_classifier", ImageInput, CLASSIFY),
        Kind("series_regressor", SeriesInput, REGRESS, (EMBED,)),
        Kind("text_regressor", TextInput, REGRESS, (EMBED,)),
        Kind("text_embedder", TextInput, EMBED, (CLASSIFY,)),
        Kind("text_tagger", TextInput, ENTITIES),
        Kind("forecaster", TrainedTask, FORECAST, (ANOMALIES,)),
        Kind("chronos", ChronosTask, FORECAST, (ANOMALIES,)),
        Kind("zero_shot", ZeroShotTask, FORECAST, (ANOMALIES,)),
    )
}
ROUTES = {route.name: route for route in (CLASSIFY, FORECAST, ANOMALIES, REGRESS, EMBED, ENTITIES)}


def kind_of(bundle: Bundle) -> Kind:
    name = bundle.manifest.kind
    if name not in KINDS:
        raise BundleError(f"{bundle.folder} holds a {name!r} model. Upgrade seqserve to open it.")
    return KINDS[name]


def open_contract(bundle: Bundle) -> Contract:
    try:
        return kind_of(bundle).task.Contract.model_validate(bundle.manifest.contract)
    except ValidationError as error:
        raise unreadable_error(bundle.folder, describe_invalid(error)) from error


def open_task(bundle: Bundle) -> Task:
    kind = kind_of(bundle)
    bundle.verify(bundle.task_files())
    return kind.task.open(open_contract(bundle), kind.route, bundle.folder)


def signature_of(bundle: Bundle) -> Signature:
    kind, signature = kind_of(bundle), open_contract(bundle).input_signature()
    return replace(signature, route=kind.route.name, field=kind.task.field)


def describe_signature(bundle: Bundle) -> Facts:
    """Says what a model takes and gives, for a person."""
    kind, contract = kind_of(bundle), open_contract(bundle)
    outputs = kind.route.describe(contract) if kind.route.describe else {}
    return {"takes": f"{kind.task.field} on /{kind.route.name}"} | contract.describe() | outputs


def make_example(bundle: Bundle) -> Any:
    """Gives an item that the model accepts, with nothing in it from the training data."""
    return open_contract(bundle).make_example() or bundle.manifest.example
