"""What each kind of model takes and gives, and a made-up example, from its manifest alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .core.frequency import parse_frequency
from .core.panel import Columns
from .forecaster.chronos import DEFAULT_HORIZON, ChronosContract
from .forecaster.trained import LEVELS, ForecasterContract
from .routes.task import open_contract, task_class
from .runtime.bundle import Bundle

if TYPE_CHECKING:  # at run time they would load each kind's libraries
    from .encoder.classify.image.task import ImageContract
    from .encoder.classify.series.contract import SeriesContract
    from .encoder.classify.text.task import TextContract

MOST_LISTED = 12  # names in a line for a person
EXAMPLE_VALUES = 2000  # in a forecaster's example
EXAMPLE_STEPS = 4096  # in a sequence's

Facts = dict[str, str]  # for a person, by a short heading


@dataclass(frozen=True)
class Signature:
    """What a request must hold to suit a model."""

    route: str = ""
    field: str = ""
    channels: tuple[str, ...] | None = None  # in the order of unnamed ones; None takes any
    past: frozenset[str] = frozenset()  # covariates
    future: frozenset[str] = frozenset()
    static: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()
    step: str | None = None  # a frequency or a sample rate, where training knew it

    def change_from(self, old: "Signature") -> str | None:
        """Why a request that suits `old` may not suit this model, or None if all of them do."""
        if (self.route, self.field) != (old.route, old.field):
            return f"it takes {self.field} on /{self.route}, not {old.field} on /{old.route}"
        counts = {len(self.channels or ()), len(old.channels or ())}
        is_lone = counts == {1}  # its name does not matter
        if self.channels is not None and self.channels != old.channels and not is_lone:
            before = "any channels" if old.channels is None else listed(old.channels)
            return f"it takes the channels {listed(self.channels)}, not {before}"
        roles = {
            "past covariates": (self.past, old.past),
            "covariates known in advance": (self.future, old.future),
            "static covariates": (self.static, old.static),
            "covariates that hold text": (self.categorical, old.categorical),
        }
        for role, (new, known) in roles.items():
            if new != known:
                return f"its {role} are {listed(sorted(new))}, not {listed(sorted(known))}"
        if self.step and old.step and self.step != old.step:
            return f"its steps are {self.step}, not {old.step}"
        return None


def listed(names: Sequence[object]) -> str:
    shown = ", ".join(map(str, names[:MOST_LISTED])) or "none"
    more = len(names) - MOST_LISTED
    return f"{shown} and {more:,} more" if more > 0 else shown


def series_inputs(contract: "SeriesContract") -> tuple[Signature, Facts]:
    rate = f"{contract.sample_rate:g} a second" if contract.sample_rate else None
    lengths = " to ".join(f"{n:,}" for n in sorted({contract.min_steps, contract.max_steps}))
    facts = {
        "channels": listed(contract.channels),
        "steps": f"trained on {lengths}; it reads up to {contract.step_limit:,}",
    }
    if contract.window:
        facts["steps"] = f"trained on windows of {contract.window:,}"
    if rate:
        facts["sample rate"] = rate
    return Signature(channels=contract.channels, step=rate), facts


def text_inputs(contract: "TextContract") -> tuple[Signature, Facts]:
    return Signature(), {"length": f"it reads up to {contract.max_tokens:,} tokens"}


def image_inputs(contract: "ImageContract") -> tuple[Signature, Facts]:
    return Signature(), {"size": f"any; resized to {contract.width} x {contract.height} pixels"}


def history_inputs(columns: Columns | None, step: object, context: int) -> tuple[Signature, Facts]:
    signature = Signature(step=str(step) if step else None)
    facts = {"targets": "any channels"}
    if columns:
        signature = replace(
            signature,
            channels=columns.channels,
            past=frozenset(columns.past),
            future=frozenset(columns.future),
            static=frozenset(columns.static),
            categorical=frozenset(columns.categorical),
        )
        roles = {
            "targets": columns.targets,
            "covariates": columns.past,
            "known ahead": columns.future,
            "static": columns.static,
            "as text": columns.categorical,
            "id columns": columns.id,
            "time columns": columns.time,
        }
        facts = {role: listed(names) for role, names in roles.items() if names}
    if step:
        facts["frequency"] = str(step)
    return signature, facts | {"history": f"it reads the newest {context:,} steps"}


def trained_inputs(contract: ForecasterContract) -> tuple[Signature, Facts]:
    frequency = contract.frequency and parse_frequency(contract.frequency)
    return history_inputs(contract.columns, frequency, contract.context)


def chronos_inputs(contract: ChronosContract) -> tuple[Signature, Facts]:
    tuning = contract.tuning
    columns, frequency = (tuning.columns, tuning.frequency) if tuning else (None, None)
    return history_inputs(columns, frequency, contract.context)


def labels(contract: Any) -> Facts:
    how_many = "any number" if getattr(contract, "thresholds", ()) else "one"
    facts = {
        "gives": f"{how_many} of {len(contract.labels):,} labels, and each one's probability",
        "labels": listed(contract.labels),
    }
    return facts | head_outputs(contract)


def number(contract: Any) -> Facts:
    interval = ", with an interval" if contract.target.errors else ""
    return {"gives": f"a value of {contract.labels[0]}{interval}"} | head_outputs(contract)


def head_outputs(contract: Any) -> Facts:
    outputs = ["a novelty score"] if getattr(contract, "novelty", ()) else []
    if width := getattr(contract, "embedding_width", 0):
        outputs.append(f"a vector of {width:,} numbers on /embed")
    return {"also": " and ".join(outputs)} if outputs else {}


def vector(contract: "TextContract") -> Facts:
    return {"gives": f"a vector of {contract.embedding_width:,} numbers"}


def forecast(horizon: int, levels: Sequence[float]) -> Facts:
    return {
        "gives": f"a point forecast, and quantiles from {levels[0]} to {levels[-1]}",
        "horizon": f"{horizon:,} steps, unless a request names another",
    }


def trained_forecast(contract: ForecasterContract) -> Facts:
    return forecast(contract.horizon, LEVELS)


def chronos_forecast(contract: ChronosContract) -> Facts:
    horizon = contract.tuning.horizon if contract.tuning else min(DEFAULT_HORIZON, contract.horizon)
    blend = "with classical forecasts" if contract.blend else "none: the network answers alone"
    return forecast(horizon, contract.quantiles) | {"blend": blend}


# By the keys of `TASKS`. Both take that kind's contract.
KINDS: dict[str, tuple[Callable[[Any], tuple[Signature, Facts]], Callable[[Any], Facts]]] = {
    "series_classifier": (series_inputs, labels),
    "text_classifier": (text_inputs, labels),
    "image_classifier": (image_inputs, labels),
    "series_regressor": (series_inputs, number),
    "text_regressor": (text_inputs, number),
    "text_embedder": (text_inputs, vector),
    "forecaster": (trained_inputs, trained_forecast),
    "chronos": (chronos_inputs, chronos_forecast),
}


def signature_of(bundle: Bundle) -> Signature:
    task = task_class(bundle)
    inputs, _ = KINDS[task.kind]
    signature, _ = inputs(open_contract(bundle))
    return replace(signature, route=task.route, field=task.field)


def describe_signature(bundle: Bundle) -> Facts:
    task, contract = task_class(bundle), open_contract(bundle)
    inputs, outputs = KINDS[task.kind]
    _, taken = inputs(contract)
    return {"takes": f"{task.field} on /{task.route}"} | taken | outputs(contract)


def make_example(bundle: Bundle) -> Any:
    """An item that the model accepts, with nothing in it from the training data.

    The manifest's example is a built-in probe, except for a model that was trained on series.
    """
    contract: Any = open_contract(bundle)
    if bundle.manifest.kind.startswith("series"):
        return make_sequence_example(contract)
    if isinstance(contract, ForecasterContract) and contract.columns:
        return make_history_example(contract)
    return bundle.manifest.example


def make_wave(steps: int, period: int, mean: float, spread: float) -> list[float]:
    """A noisy sine wave. It keeps two digits of its level, so as not to give a constant away."""
    noise = np.random.default_rng(0).normal(0, 0.2, steps)
    wave = np.sin(math.tau * np.arange(steps) / period) + noise
    values = float(f"{mean:.2g}") + spread * wave
    return list(values.round(3 - math.floor(math.log10(spread))).tolist())


def make_sequence_example(contract: "SeriesContract") -> list[Any]:
    steps = min(contract.window or contract.max_steps, EXAMPLE_STEPS)
    scales = zip(contract.mean, contract.amplitude, strict=True)
    channels = [make_wave(steps, 16, mean, amplitude) for mean, amplitude in scales]
    return channels[0] if len(channels) == 1 else list(map(list, zip(*channels, strict=True)))


def make_history_example(contract: ForecasterContract) -> Any:
    """Categories and static values are left missing, since real ones may name a customer."""
    columns, season = contract.columns, contract.season or 1
    assert columns
    scales = dict(zip(columns.targets, zip(contract.mean, contract.std, strict=True), strict=True))
    covariates = (*contract.past, *contract.future)
    scales |= {each.name: (each.mean, each.std) for each in covariates}
    steps = max(8, min(contract.context, 4 * max(season, 12), EXAMPLE_VALUES // len(scales)))
    total = steps + (contract.horizon if contract.future else 0)
    period = max(season, 4)
    cells: dict[str, Sequence[float | None]] = {
        name: make_wave(total, period, mean, std / 2) for name, (mean, std) in scales.items()
    }
    cells |= {each.name: [None] * total for each in covariates if each.categories is not None}
    if len(cells) == 1 and not contract.static:
        return cells[columns.targets[0]]
    item = {"values": {name: column[:steps] for name, column in cells.items()}}
    extras = {
        "future": {name: cells[name][steps:] for name in columns.future},
        "static": dict.fromkeys(each.name for each in contract.static),
    }
    return item | {key: given for key, given in extras.items() if given}
