"""The API of TimeGPT's `nixtla` client, as a translation of `/forecast` and `/anomalies`."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any, ClassVar, cast

import msgspec
import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from seqserve.anomalies.answers import Findings
from seqserve.anomalies.options import AnomalyOptions
from seqserve.anomalies.route import ANOMALIES
from seqserve.core.arrays import Array
from seqserve.core.calendar import LAST, habits, shift
from seqserve.core.errors import InputError, TooLargeError, brief
from seqserve.core.frequency import IRREGULAR, Frequency, parse_frequency
from seqserve.core.items import Inputs, Roster
from seqserve.core.panel import Columns, Panel, offsets_of, ranges
from seqserve.core.segments import reduce_ranges
from seqserve.core.times import MOMENT, Times
from seqserve.core.windows import Windows
from seqserve.forecaster.answers import Forecasts
from seqserve.forecaster.options import MAX_QUANTILES, ForecastOptions, Horizon
from seqserve.forecaster.route import FORECAST
from seqserve.forecaster.spec import ForecasterSpec
from seqserve.forecaster.task import ForecastTask
from seqserve.routes.route import Options, Route

from ..engine.limits import Outcome
from ..engine.loaded import LoadedModel
from ..engine.registry import Registry
from ..telemetry.calls import Call
from .decoding import Message, decode_object, validate

Percent = Annotated[float, Field(ge=0, lt=100)]
Size = Annotated[int, Field(ge=1, le=2**31)]

NO_TUNING = "A served model does not learn. Make one with `seqserve train forecaster`."
NO_CONTRIBUTIONS = "Forecasts are not split by feature."
APART = "Each series is read alone. Send series that move together as channels to /{}."


class Series(Message):
    """All series end to end. Each list of `X` is one covariate."""

    y: list[float | None]
    sizes: Annotated[list[Size], Field(min_length=1)]
    X: list[list[Any]] | None = None
    X_future: list[list[Any]] | None = None  # the coming values of the first covariates
    categorical_exog: list[NonNegativeInt] | None = None
    start_datetime: list[str] | None = None


class Request(Message):
    # By name: the reason why it may not differ from its default.
    lacking: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("finetune_steps", "finetune_depth", "finetune_loss"), NO_TUNING),
        **dict.fromkeys(("feature_contributions", "feature_contributions_type"), NO_CONTRIBUTIONS),
        "finetuned_model_id": "Pass a served model's name as `model`.",
        "clean_ex_first": "Each model has one way to read covariates.",
        "model_parameters": "Models take no parameters in a request.",
        "multivariate": APART.format("forecast"),
        "threshold_method": APART.format("anomalies"),
    }

    series: dict[str, Any]  # a `Series`, which is too large to check on the event loop
    model: str | None = None
    freq: str | None = None
    clean_ex_first: bool = True
    multivariate: bool = False
    finetune_steps: int = 0
    finetune_depth: int = 1
    finetune_loss: str = "default"
    finetuned_model_id: str | None = None
    model_parameters: dict[str, Any] | None = None

    def check_supported(self) -> None:
        for name, field in type(self).model_fields.items():
            if name in self.lacking and (given := getattr(self, name)) not in (field.default, {}):
                raise InputError(f"{name}: {brief(given)} is not supported. {self.lacking[name]}")


class Forecasting(Request):
    h: Horizon
    level: Annotated[list[Percent], Field(max_length=MAX_QUANTILES // 2)] | None = None
    feature_contributions: bool = False
    feature_contributions_type: str = "shapley"


class CrossValidation(Forecasting):
    n_windows: Size = 1
    step_size: Size | None = None
    hist_exog: list[NonNegativeInt] | None = None  # the covariates that are not known in advance
    refit: bool = True  # of a fine-tuning, so with none it means nothing
    full_history: bool = False  # in-sample values: as many windows as each series holds


class Detection(Request):
    level: Annotated[float, Field(ge=50, lt=100)] = 99


class OnlineDetection(Detection):
    lacking: ClassVar[dict[str, str]] = Request.lacking | {
        "step_size": "Each step is scored from all the steps before it. Leave it out."
    }

    detection_size: PositiveInt
    h: PositiveInt  # the client must send one
    step_size: int | None = None
    threshold_method: str = "univariate"
    hist_exog: list[NonNegativeInt] | None = None
    refit: bool = False


MONTH_ENDS = re.compile(r"\d*[MQYA]E?(-\w+)?")  # as pandas spells them
LONGEST_DAYS = 3_000_000  # of a series


def read_panel(
    given: Series, freq: str | None, spec: ForecasterSpec, known: Collection[int] | None
) -> Panel:
    """`known` are the covariates known in advance, or None if the client does not say."""
    count, offsets = len(given.sizes), offsets_of(given.sizes)
    if offsets[-1] != len(given.y):
        raise InputError(f"series: `sizes` add up to {offsets[-1]}, and `y` has {len(given.y)}.")
    if spec.columns and len(spec.columns.targets) > 1:
        raise InputError(
            f"model: it forecasts {brief(list(spec.columns.targets))} together, and this API sends "
            "one target. Use /forecast or /anomalies."
        )
    panel = Panel(
        roster=Roster(count),
        places=np.arange(count),
        values=np.array(given.y, np.float64)[:, None],
        offsets=offsets,
    )
    add_covariates(panel, given, spec, known)
    add_times(panel, given.start_datetime, freq)
    return panel


def add_covariates(
    panel: Panel, given: Series, spec: ForecasterSpec, known: Collection[int] | None
) -> None:
    columns, categorical = given.X or [], set(given.categorical_exog or ())
    if columns and not spec.reads_covariates:
        raise InputError(
            "X: this model reads no covariates or date features. Leave them out, or serve "
            "Chronos-2 or a forecaster that was trained with them."
        )
    if spec.columns and spec.reads_covariates:
        names = trained_names(spec.columns, len(columns), categorical, known)
        future = set(spec.columns.future)
    else:
        names = [f"X{index}" for index in range(len(columns))]
        future = {name for index, name in enumerate(names) if known is None or index in known}
    for index, (name, cells) in enumerate(zip(names, columns, strict=True)):
        column = as_column(cells, index in categorical, f"X[{index}]", len(panel.values))
        (panel.future if name in future else panel.past)[name] = column
    panel.ahead = {
        name: np.empty((len(panel), 0), each.dtype) for name, each in panel.future.items()
    }
    if len(given.X_future or ()) > len(names):
        raise InputError("series: `X_future` has more covariates than `X`.")
    for index, cells in enumerate(given.X_future or ()):
        steps = max(len(cells) // len(panel), 1)
        coming = as_column(cells, index in categorical, f"X_future[{index}]", steps * len(panel))
        panel.ahead[names[index]] = coming.reshape(len(panel), steps)


def trained_names(
    columns: Columns, count: int, categorical: set[int], known: Collection[int] | None
) -> list[str]:
    """The model's name for each covariate: the next one of the same kind and role."""
    numeric = [name for name in columns.channels if name not in columns.targets]
    left, names = [*numeric, *columns.categorical], []
    for index in range(count):
        fitting = (
            name
            for name in left
            if (name in columns.categorical) == (index in categorical)
            and (known is None or (name in columns.future) == (index in known))
        )
        if name := next(fitting, None):
            left.remove(name)
            names.append(name)
    if left or len(names) < count:
        raise InputError(
            f"X: the {count} covariate(s) sent are not the model's. In this order, it takes "
            f"{brief(list(columns.future))} known in advance, and {brief(list(columns.past))} in "
            f"`hist_exog_list`. It takes {brief(list(columns.categorical))} in "
            "`categorical_exog_list`."
        )
    return names


def as_column(cells: list[Any], categorical: bool, name: str, size: int) -> Array:
    if len(cells) != size:
        raise InputError(f"series.{name}: it has {len(cells)} values, where {size} fit.")
    kinds = set(map(type, cells)) - {type(None)}
    if not kinds <= ({str, int, float, bool} if categorical else {int, float, bool}):
        raise InputError(f"series.{name}: it takes numbers, or strings in `categorical_exog_list`.")
    if not categorical:
        try:
            return np.array(cells, np.float64)
        except OverflowError:
            raise InputError(f"series.{name}: a number is too large.") from None
    column = np.array(cells, object)
    if kinds - {str}:
        column = np.array([cell if cell is None else str(cell) for cell in cells], object)
    return column


def frequency_of(freq: str) -> Frequency | None:
    """None for a calendar that is not known here, whose steps are then only counted."""
    try:
        found = parse_frequency(re.sub(r"(?<=\d)m$", "min", freq))  # polars' minutes
    except InputError:
        return None
    return None if found == IRREGULAR or found.unit == "number" else found


def add_times(panel: Panel, starts: list[str] | None, freq: str | None) -> None:
    """The client sends no starts for numbered steps, which it calls monthly, or for a zone whose
    clocks change."""
    if not freq or (starts is None and freq == "MS") or not (frequency := frequency_of(freq)):
        return
    panel.frequency = frequency
    if starts is None:
        return
    try:
        clocks = [datetime.fromisoformat(start).replace(tzinfo=None) for start in starts]
    except ValueError:
        clocks = []
    if len(clocks) != len(panel):
        raise InputError("series.start_datetime: it takes one ISO 8601 time for each series.")
    if frequency.days * panel.lengths.max() > LONGEST_DAYS:
        raise InputError(f"freq: at steps of {brief(freq)}, a series runs past the year 9999.")
    first, lengths = Times.plain(np.array(clocks, MOMENT)), panel.lengths
    series = np.arange(len(panel)).repeat(lengths)
    habit = habits(frequency, first, np.arange(len(panel) + 1))
    if habit is not None:  # the day of the month
        habit = np.full(len(panel), LAST if MONTH_ENDS.fullmatch(freq) else habit)[series]
    panel.times = shift(frequency, first[series], ranges(np.zeros_like(lengths), lengths), habit)


MAX_CELLS = 30_000_000  # in the histories of all windows, each of which is a copy
FIRST_HISTORY = 12  # steps before the first in-sample value, where a series has them


def cut(panel: Panel, request: CrossValidation, context: int) -> tuple[Panel, Array, Array]:
    """Each window's history; the rows that the windows forecast; and those rows' count by series.

    The last window ends with its series.
    """
    horizon, lengths = request.h, panel.lengths
    stride = horizon if request.full_history else request.step_size or horizon
    counts = np.full(len(panel), request.n_windows)
    if request.full_history:
        counts = ((lengths - FIRST_HISTORY) // horizon).clip(1)
    needed = (counts - 1) * stride + horizon + 1
    panel.refuse(
        lengths < needed,
        lambda each: (
            f"it has {lengths[each]} steps, and these windows need {needed[each]}. Lower `h`, "
            "`n_windows` or `step_size`."
        ),
    )
    panel.roster.raise_first()
    columns = 1 + len(panel.past) + len(panel.future)
    cells = int((counts * (np.minimum(lengths, context) + horizon)).sum()) * columns
    if cells > MAX_CELLS:
        raise TooLargeError(
            f"The {counts.sum():,} windows hold {cells:,} values, and the limit is {MAX_CELLS:,}. "
            "Ask for fewer, or set `num_partitions`."
        )
    series = np.arange(len(panel)).repeat(counts)
    origins = panel.stops[series] - horizon + stride * ranges(1 - counts, np.ones_like(counts))
    windows = Windows.before(panel, series, origins, context)
    histories = replace(
        panel.between(windows.starts, origins),
        roster=Roster(len(series), ids=(series + 1).tolist()),
        places=np.arange(len(series)),
        ahead={name: windows.coming(column, horizon) for name, column in panel.future.items()},
    )
    return histories, ranges(origins, origins + horizon), counts * horizon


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
