"""The four calls that run a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import msgspec
import numpy as np

from seqserve.anomalies.answers import Findings
from seqserve.anomalies.options import AnomalyOptions
from seqserve.anomalies.route import ANOMALIES
from seqserve.core.arrays import Array
from seqserve.core.errors import InputError, brief
from seqserve.core.items import Inputs
from seqserve.core.panel import Panel, ranges
from seqserve.core.segments import reduce_ranges
from seqserve.forecaster.answers import Forecasts
from seqserve.forecaster.options import ForecastOptions
from seqserve.forecaster.route import FORECAST
from seqserve.forecaster.spec import ForecasterSpec
from seqserve.forecaster.task import ForecastTask
from seqserve.routes.route import Options, Route

from ...engine.loaded import LoadedModel
from ...engine.outcome import Outcome
from ...engine.registry import Registry
from ...telemetry.calls import Call
from ..decoding import decode_object, validate
from .messages import CrossValidation, Detection, Forecasting, OnlineDetection, Request, Series
from .series import read_panel
from .windows import cut

ZERO_SHOT = "zero-shot"

Fields = dict[str, Any]  # of a reply


@dataclass(frozen=True)
class Job:
    """A call in this service's own terms."""

    route: Route
    panel: Panel
    options: Options
    fields: Callable[[Any], Fields]  # from the route's one group of answers


async def load(registry: Registry, name: str | None, key: bytes | None = None) -> LoadedModel:
    """A served model by name. TimeGPT's own names stand for the default forecaster."""
    if name and name.startswith("timegpt") and name not in registry.current:
        name = None
    try:
        listing = registry.choose(FORECAST.name, "sequences", name)
    except InputError:
        if name or ZERO_SHOT not in registry.current:
            raise
        listing = registry.choose(FORECAST.name, "sequences", ZERO_SHOT)
    return await registry.load(listing, key=key)


def spec_of(loaded: LoadedModel) -> ForecasterSpec:
    return cast(ForecastTask, loaded.model.task).spec


async def answer(registry: Registry, path: str, call: Call, body: bytes) -> bytes:
    schema, translate = CALLS[path]
    request = validate(schema, decode_object(body))
    request.check_supported()
    call.goes_to(loaded := await load(registry, request.model, call.routing_key()))
    loaded.check_room()
    job = await loaded.off_loop(
        lambda: translate(request, validate(Series, request.series), spec_of(loaded))
    )
    inputs = Inputs(job.panel.roster, [job.panel])
    outcome = await loaded.answer_inputs(job.route, [inputs], job.options)
    call.answered(outcome)
    return await loaded.written(outcome, write_reply, job)


def write_reply(outcome: Outcome, job: Job) -> bytes:
    (group,) = outcome.answers[0].groups  # any refused series has failed the request
    fields = job.fields(group) | {"weights_x": None, "feature_contributions": None}
    return msgspec.json.encode(fields, enc_hook=np.ndarray.tolist)


def forecast(request: Forecasting, series: Series, spec: ForecasterSpec) -> Job:
    panel = read_panel(series, request.freq, spec, range(len(series.X_future or ())))
    return Job(FORECAST, panel, forecast_options(request, spec), partial(forecast_fields, request))


def cross_validation(request: CrossValidation, series: Series, spec: ForecasterSpec) -> Job:
    # Of categorical covariates the client says that they are historic only for in-sample values.
    past = {*(request.hist_exog or ())}
    if not request.full_history:
        past |= {*(series.categorical_exog or ())}
    panel = read_panel(series, request.freq, spec, known_ahead(series, past, request, spec))
    histories, rows, sizes = cut(panel, request, spec.context)

    def fields(found: Forecasts) -> Fields:
        return forecast_fields(request, found) | {"idxs": rows, "sizes": sizes}

    return Job(FORECAST, histories, forecast_options(request, spec), fields)


def known_ahead(
    series: Series, past: set[int], request: CrossValidation | OnlineDetection, spec: ForecasterSpec
) -> set[int] | None:
    """A trained model knows its covariates' roles, so the client need not state them."""
    if spec.columns and not request.hist_exog:
        return None
    return set(range(len(series.X or ()))) - past


def forecast_options(request: Forecasting, spec: ForecasterSpec) -> ForecastOptions:
    """Two quantiles for each level."""
    widest = round(100 - 200 * max(spec.levels[0], 1 - spec.levels[-1]), 9)
    for level in request.level or ():
        if level > widest:
            raise InputError(
                f"level: got {brief(level)}. This model's intervals reach {widest:g}. Chronos-2 "
                "and trained forecasters give wider ones than Chronos-Bolt."
            )
    edges = [
        round(0.5 + side * level / 200, 12) for level in request.level or () for side in (-1, 1)
    ]
    return ForecastOptions(horizon=request.h, quantiles=edges)


def interval_names(levels: list[float]) -> list[str]:
    return [f"{side}-{level:.12g}" for level in levels for side in ("lo", "hi")]


def forecast_fields(request: Forecasting, found: Forecasts) -> Fields:
    median, *edges = found.values.swapaxes(0, 1).reshape(found.values.shape[1], -1)
    intervals = dict(zip(interval_names(request.level or []), edges, strict=True))
    return {"mean": median, "intervals": intervals or None}


def detection(request: Detection, series: Series, spec: ForecasterSpec) -> Job:
    last, known = None, None
    if isinstance(request, OnlineDetection):
        last = request.detection_size
        known = known_ahead(series, {*(request.hist_exog or ())}, request, spec)
    options = AnomalyOptions(level=round(request.level / 100, 15), last=last)
    panel = read_panel(series, request.freq, spec, known)
    return Job(ANOMALIES, panel, options, partial(detection_fields, request.level))


def detection_fields(level: float, found: Findings) -> Fields:
    """The steps that follow each series' last one with too little history."""
    lines = {name: line[:, 0] for name, line in found.lines(slice(None)).items()}
    starts, stops = found.offsets[:-1], found.offsets[1:]
    unscored = np.where(np.isnan(lines["expected"]), np.arange(1, stops[-1] + 1), 0)
    starts = np.maximum(starts, reduce_ranges(np.maximum, unscored, starts, stops, 0))
    found.panel.refuse(starts == stops, "it is too short. Scores begin after 10 values.")
    found.panel.roster.raise_first()
    kept: Array = ranges(starts, stops)
    edges = lines["low"][kept], lines["high"][kept]
    return {
        "mean": lines["expected"][kept],
        "intervals": dict(zip(interval_names([level]), edges, strict=True)),
        "anomaly": found.flags[kept],
        "anomaly_score": found.steps.scores[kept],
        "idxs": found.steps.rows[kept],
        "sizes": stops - starts,
    }


CALLS: dict[str, tuple[type[Request], Callable[[Any, Series, ForecasterSpec], Job]]] = {
    "/v2/forecast": (Forecasting, forecast),
    "/v2/cross_validation": (CrossValidation, cross_validation),
    "/v2/anomaly_detection": (Detection, detection),
    "/v2/online_anomaly_detection": (OnlineDetection, detection),
}
