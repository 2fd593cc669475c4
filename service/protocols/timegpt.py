"""The API of TimeGPT's `nixtla` client, as a translation of `/forecast` and `/anomalies`."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any, cast

import fastapi
import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from seqserve.anomalies.answers import Findings
from seqserve.anomalies.route import ANOMALIES, AnomalyOptions
from seqserve.core.arrays import Array, reduce_ranges
from seqserve.core.calendar import LAST, find_habits, shift
from seqserve.core.errors import InputError, TooLargeError, quote_value
from seqserve.core.frequency import IRREGULAR, Frequency, parse_frequency
from seqserve.core.items import Inputs, Roster
from seqserve.core.panel import Columns, Panel, offsets_of, ranges
from seqserve.core.times import MOMENT, Times
from seqserve.core.windows import Windows
from seqserve.forecaster.answers import Forecasts
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.spec import MAX_QUANTILES, ForecasterSpec, ForecastOptions, Horizon
from seqserve.forecaster.task import FORECAST, ForecastTask
from seqserve.task import Options, Route

from ..engine.limits import Question, check_reply
from ..engine.loaded import LoadedModel
from ..engine.registry import Listing, Registry
from ..http.calls import JSON_HEADERS, Call, Reply
from ..http.gateway import HttpError
from ..http.messages import Message, decode_object, validate
from ..http.pages import Models

Percent = Annotated[float, Field(ge=0, lt=100)]
Size = Annotated[int, Field(ge=1, le=2**31)]

NO_TUNING = "A served model does not learn. Make one with `seqserve train forecaster`."
NO_CONTRIBUTIONS = "Forecasts are not split by feature."
APART = "Each series is read alone. Send series that move together as channels to /{}."
# Options that the client may send, each with its default and the reason why it may not differ.
UNSUPPORTED: dict[str, tuple[object, str]] = {
    "clean_ex_first": (True, "Each model has one way to read covariates."),
    "multivariate": (False, APART.format("forecast")),
    "finetune_steps": (0, NO_TUNING),
    "finetune_depth": (1, NO_TUNING),
    "finetune_loss": ("default", NO_TUNING),
    "finetuned_model_id": (None, "Pass a served model's name as `model`."),
    "model_parameters": (None, "Models take no parameters in a request."),
    "feature_contributions": (False, NO_CONTRIBUTIONS),
    "feature_contributions_type": ("shapley", NO_CONTRIBUTIONS),
    "threshold_method": ("univariate", APART.format("anomalies")),
    "step_size": (None, "Each step is scored from all the steps before it. Leave it out."),
}


class Series(Message):
    """All series end to end. Each list of `X` is one covariate."""

    y: list[float | None]
    sizes: Annotated[list[Size], Field(min_length=1)]
    X: list[list[Any]] | None = None
    X_future: list[list[Any]] | None = None  # the coming values of the first covariates
    categorical_exog: list[NonNegativeInt] | None = None
    start_datetime: list[str] | None = None


class Request(Message):
    series: dict[str, Any]  # a `Series`, which is too large to check on the event loop
    model: str | None = None
    freq: str | None = None


class Forecasting(Request):
    h: Horizon
    level: Annotated[list[Percent], Field(max_length=MAX_QUANTILES // 2)] | None = None


class CrossValidation(Forecasting):
    n_windows: Size = 1
    step_size: Size | None = None
    hist_exog: list[NonNegativeInt] | None = None  # the covariates that are not known in advance
    refit: bool = True  # of a fine-tuning, so with none it means nothing
    full_history: bool = False  # in-sample values; `h`, `n_windows` and `step_size` mean nothing


class Detection(Request):
    level: Annotated[float, Field(ge=50, lt=100)] = 99


class OnlineDetection(Detection):
    detection_size: PositiveInt
    h: PositiveInt  # the client must send one
    hist_exog: list[NonNegativeInt] | None = None
    refit: bool = False


MONTH_ENDS = re.compile(r"\d*[MQYA]E?(-\w+)?")  # as pandas spells them
LONGEST_DAYS = 3_000_000  # of a series


def read_panel(
    given: Series, freq: str | None, spec: ForecasterSpec, known: Collection[int] | None
) -> Panel:
    """Turns the flat lists into a panel. `known` are the covariates known in advance, if said."""
    count, offsets = len(given.sizes), offsets_of(given.sizes)
    if offsets[-1] != len(given.y):
        raise InputError(f"series: `sizes` add up to {offsets[-1]}, and `y` has {len(given.y)}.")
    if spec.columns and len(spec.columns.targets) > 1:
        raise InputError(
            f"model: it forecasts {quote_value(list(spec.columns.targets))} together, and this API "
            "sends one target. Use /forecast or /anomalies."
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
    lists, categorical = given.X or [], set(given.categorical_exog or ())
    if lists and not spec.reads_covariates:
        raise InputError(
            "X: this model reads no covariates or date features. Leave them out, or serve "
            "Chronos-2 or a forecaster that was trained with them."
        )
    columns = [
        read_column(cells, index in categorical, f"X[{index}]", len(panel.values))
        for index, cells in enumerate(lists)
    ]
    if spec.columns and spec.reads_covariates:
        names = match_covariates(columns, known, spec.columns, spec.covariates)
        future = set(spec.columns.future)
    else:
        names = [f"X{index}" for index in range(len(columns))]
        future = {name for index, name in enumerate(names) if known is None or index in known}
    for name, column in zip(names, columns, strict=True):
        (panel.future if name in future else panel.past)[name] = column
    panel.ahead = {
        name: np.empty((len(panel), 0), each.dtype) for name, each in panel.future.items()
    }
    if len(given.X_future or ()) > len(names):
        raise InputError("series: `X_future` has more covariates than `X`.")
    for index, cells in enumerate(given.X_future or ()):
        steps = max(len(cells) // len(panel), 1)
        coming = read_column(cells, index in categorical, f"X_future[{index}]", steps * len(panel))
        panel.ahead[names[index]] = coming.reshape(len(panel), steps)


def match_covariates(
    sent: list[Array], known: Collection[int] | None, columns: Columns, seen: dict[str, Covariate]
) -> list[str]:
    """Finds the model's name for each covariate, since the client sends no names.

    A name must have the covariate's kind and role. Where several have, the values that were `seen`
    in training must tell them apart. Chronos-2 treats all covariates of a role alike.
    """
    numeric = [name for name in columns.channels if name not in columns.targets]
    takes = (
        f"It takes {quote_value(list(columns.future))} known in advance, "
        f"{quote_value(list(columns.past))} in `hist_exog_list`, and "
        f"{quote_value(list(columns.categorical))} in `categorical_exog_list`."
    )
    foreign = InputError(f"X: the {len(sent)} covariate(s) sent are not the model's. {takes}")
    if len(sent) != len(numeric) + len(columns.categorical):
        raise foreign
    fitting = [
        [
            name
            for name in (columns.categorical if column.dtype == object else numeric)
            if known is None or (name in columns.future) == (index in known)
        ]
        for index, column in enumerate(sent)
    ]
    if not all(fitting):
        raise foreign
    left = {
        index: [n for n in own if len(own) == 1 or not seen or seen[n].resembles(sent[index])]
        for index, own in enumerate(fitting)
    }
    names: dict[int, str] = {}
    while left:
        index = min(left, key=lambda each: len(left[each]))
        if not (choices := left.pop(index)):
            raise InputError(
                f"X[{index}]: its values are unlike those of any covariate that is left for it, "
                f"and the client sends no names. {takes} Use /forecast, which takes names."
            )
        if len(choices) > 1 and seen:
            raise InputError(
                f"X[{index}]: it could be any of {quote_value(choices)}, and the client sends no "
                "names. Use /forecast, which takes names."
            )
        names[index] = choices[0]
        left = {other: [n for n in own if n != choices[0]] for other, own in left.items()}
    return [names[index] for index in range(len(sent))]


def read_column(cells: list[Any], categorical: bool, name: str, size: int) -> Array:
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
    if kinds - {str}:
        cells = [cell if cell is None else str(cell) for cell in cells]
    return np.array(cells, object)


def read_frequency(freq: str) -> Frequency | None:
    """Parses pandas' or polars' spelling. With one that is not known, steps are only counted."""
    try:
        found = parse_frequency(re.sub(r"(?<=\d)m$", "min", freq))  # polars' minutes
    except InputError:
        return None
    return None if found == IRREGULAR or found.unit == "number" else found


def add_times(panel: Panel, starts: list[str] | None, freq: str | None) -> None:
    """Gives the panel its frequency and times, as far as the client has sent them.

    It sends no starts for numbered steps, which it calls monthly, or for a zone whose clocks
    change.
    """
    if not freq or (starts is None and freq == "MS") or not (frequency := read_frequency(freq)):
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
        raise InputError(
            f"freq: at steps of {quote_value(freq)}, a series runs past the year 9999."
        )
    first, lengths = Times.from_naive(np.array(clocks, MOMENT)), panel.lengths
    series = np.arange(len(panel)).repeat(lengths)
    habit = find_habits(frequency, first, np.arange(len(panel) + 1))
    if habit is not None:  # the day of the month
        habit = np.full(len(panel), LAST if MONTH_ENDS.fullmatch(freq) else habit)[series]
    panel.times = shift(frequency, first[series], ranges(np.zeros_like(lengths), lengths), habit)


MAX_CELLS = 30_000_000  # in the histories of all windows, each of which is a copy
FIRST_HISTORY = 12  # steps before the first in-sample value, or half of a shorter series
HISTORY_PER_STEP = 16  # an in-sample forecast reaches one step for this many before it
LONGEST_IN_SAMPLE = 64


def list_in_sample_origins(steps: int, horizon: int) -> Array:
    """Lists where in-sample forecasts start. Each reaches the next, a step away at first."""
    origins = [1]
    while (stride := max(1, origins[-1] // HISTORY_PER_STEP)) < horizon:
        origins.append(origins[-1] + stride)
    return np.append(origins[:-1], np.arange(origins[-1], steps + horizon, horizon)).astype(int)


def cut_windows(
    panel: Panel, request: CrossValidation, loaded: LoadedModel
) -> tuple[Panel, Array, Array, Array]:
    """Counts the windows, and if they are within the limits, copies the history of each.

    Also returns each window's series, and the rows [start, stop) that it is to forecast.
    """
    horizon, stride, lengths = request.h, request.step_size or request.h, panel.lengths
    if request.full_history:
        grid = list_in_sample_origins(int(lengths.max()), horizon)
        firsts = grid.searchsorted((lengths // 2).clip(1, FIRST_HISTORY))
        counts = grid.searchsorted(lengths) - firsts
        panel.refuse(counts < 1, "it has 1 step, and in-sample values need 2.")
    else:
        counts = np.full(len(panel), request.n_windows)
        needed = (request.n_windows - 1) * stride + horizon + 1
        panel.refuse(
            lengths < needed,
            lambda each: (
                f"it has {lengths[each]} steps, and these windows need {needed}. Lower `h`, "
                "`n_windows` or `step_size`."
            ),
        )
    panel.roster.raise_first()
    context, count = get_spec(loaded).context, int(counts.sum())
    columns = 1 + len(panel.past) + len(panel.future)
    cells = int((counts * (np.minimum(lengths, context) + horizon)).sum()) * columns
    if count > loaded.max_items or cells > MAX_CELLS:
        raise TooLargeError(
            f"The {count:,} windows hold {cells:,} values, and the limits are {loaded.max_items:,} "
            f"and {MAX_CELLS:,}. Ask for fewer, or set `num_partitions`."
        )
    check_reply(count * horizon * (1 + 2 * len(request.level or ())))

    series = np.arange(len(panel)).repeat(counts)
    if request.full_history:
        places, starts = ranges(firsts, firsts + counts), panel.starts[series]
        origins = starts + grid[places]
        stops = np.minimum(starts + grid[places + 1], panel.stops[series])
    else:  # the last window ends with its series
        stops = panel.stops[series] + stride * ranges(1 - counts, np.ones_like(counts))
        origins = stops - horizon
    windows = Windows.from_origins(panel, series, origins, context)
    histories = replace(
        panel.cut_series(windows.starts, origins),
        roster=Roster(count, ids=(series + 1).tolist()),
        places=np.arange(count),
        ahead={name: windows.take_future(column, horizon) for name, column in panel.future.items()},
    )
    return histories, series, origins, stops


ZERO_SHOT = "zero-shot"

Fields = dict[str, Any]  # of a reply


@dataclass(frozen=True)
class Job:
    """A call in this service's own terms."""

    route: Route
    panel: Panel
    options: Options
    fields: Callable[[Any], Fields]  # from the route's one group of answers
    has_actuals: bool = True  # so the record keeps its answers


def get_spec(loaded: LoadedModel) -> ForecasterSpec:
    return cast(ForecastTask, loaded.model.task).spec


def translate_forecast(request: Forecasting, series: Series, loaded: LoadedModel) -> Job:
    spec = get_spec(loaded)
    panel = read_panel(series, request.freq, spec, range(len(series.X_future or ())))
    options = make_forecast_options(request, spec)
    return Job(FORECAST, panel, options, partial(make_forecast_fields, request))


def translate_cross_validation(
    request: CrossValidation, series: Series, loaded: LoadedModel
) -> Job:
    spec, past = get_spec(loaded), {*(request.hist_exog or ())}
    if request.full_history:
        request = request.model_copy(update={"h": min(spec.reach, LONGEST_IN_SAMPLE)})
    else:  # here the client does not list its categorical covariates as historic, though they are
        past |= {*(series.categorical_exog or ())}
    panel = read_panel(series, request.freq, spec, find_known_ahead(series, past, request, spec))
    histories, members, origins, stops = cut_windows(panel, request, loaded)

    def make_fields(found: Forecasts) -> Fields:
        kept = np.arange(request.h) < (stops - origins)[:, None]
        sizes = np.bincount(members, stops - origins).astype(int)
        rows = {"idxs": ranges(origins, stops), "sizes": sizes}
        return make_forecast_fields(request, found, kept.ravel()) | rows

    options = make_forecast_options(request, spec)
    return Job(FORECAST, histories, options, make_fields, has_actuals=False)


def find_known_ahead(
    series: Series, past: set[int], request: CrossValidation | OnlineDetection, spec: ForecasterSpec
) -> set[int] | None:
    """Finds the covariates that are known in advance. None leaves that to a trained model."""
    if spec.columns and not request.hist_exog:
        return None
    return set(range(len(series.X or ()))) - past


def make_forecast_options(request: Forecasting, spec: ForecasterSpec) -> ForecastOptions:
    """Asks for two quantiles for each level."""
    widest = round(100 - 200 * max(spec.levels[0], 1 - spec.levels[-1]), 9)
    for level in request.level or ():
        if level > widest:
            raise InputError(
                f"level: got {quote_value(level)}. This model's intervals reach {widest:g}. "
                "Chronos-2 and trained forecasters give wider ones than Chronos-Bolt."
            )
    edges = [
        round(0.5 + side * level / 200, 12) for level in request.level or () for side in (-1, 1)
    ]
    return ForecastOptions(horizon=request.h, quantiles=edges)


def name_intervals(levels: list[float]) -> list[str]:
    return [f"{side}-{level:.12g}" for level in levels for side in ("lo", "hi")]


def make_forecast_fields(
    request: Forecasting, found: Forecasts, kept: Array | None = None
) -> Fields:
    lines = found.values.swapaxes(0, 1).reshape(found.values.shape[1], -1)
    median, *edges = lines if kept is None else lines[:, kept]
    intervals = dict(zip(name_intervals(request.level or []), edges, strict=True))
    return {"mean": median, "intervals": intervals or None}


def translate_online_detection(
    request: OnlineDetection, series: Series, loaded: LoadedModel
) -> Job:
    known = find_known_ahead(series, {*(request.hist_exog or ())}, request, get_spec(loaded))
    return translate_detection(request, series, loaded, request.detection_size, known)


def translate_detection(
    request: Detection,
    series: Series,
    loaded: LoadedModel,
    last: int | None = None,
    known: set[int] | None = None,
) -> Job:
    options = AnomalyOptions(level=round(request.level / 100, 15), last=last)
    panel = read_panel(series, request.freq, get_spec(loaded), known)
    with suppress(InputError):  # the client sends no times, and the seasons follow from this
        panel.frequency = panel.frequency or parse_frequency(request.freq or "")
    return Job(ANOMALIES, panel, options, partial(make_detection_fields, request.level))


def make_detection_fields(level: float, found: Findings) -> Fields:
    """Answers the steps that follow each series' last one with too little history."""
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
        "intervals": dict(zip(name_intervals([level]), edges, strict=True)),
        "anomaly": found.flags[kept],
        "anomaly_score": found.scores[kept],
        "idxs": found.rows[kept],
        "sizes": stops - starts,
    }


# Routes. The client describes them, so OpenAPI leaves them out.


def choose_model(registry: Registry, name: str | None) -> Listing:
    """Finds a served model by name. TimeGPT's own names stand for the default forecaster."""
    if name and name.startswith("timegpt") and name not in registry.current:
        name = None
    try:
        return registry.choose(FORECAST.name, "sequences", name)
    except InputError:
        if name or ZERO_SHOT not in registry.current:
            raise
        return registry.choose(FORECAST.name, "sequences", ZERO_SHOT)


async def answer(
    schema: type[Request], translate: Callable[[Any, Series, LoadedModel], Job], call: Call
) -> Reply:
    fields = decode_object(call.body)
    for name, (default, why) in UNSUPPORTED.items():
        given = default if name in schema.model_fields else fields.pop(name, default)
        if given not in (default, {}):
            raise InputError(f"{name}: {quote_value(given)} is not supported. {why}")
    request = validate(schema, fields)
    loaded = await call.load(choose_model(call.registry, request.model))
    loaded.check_room()
    job = await loaded.off_loop(
        lambda: translate(request, validate(Series, request.series), loaded)
    )
    inputs = Inputs(job.panel.roster, [job.panel])
    call.outcome = await loaded.answer_inputs(Question.of(job.route, job.options), [inputs])
    call.outcome.has_actuals = job.has_actuals
    (group,) = call.outcome.answers[0].groups  # any refused series has failed the request
    unset = {"weights_x": None, "feature_contributions": None}
    return await call.write_json(lambda: job.fields(group) | unset), JSON_HEADERS


HANDLERS = {
    "/v2/forecast": partial(answer, Forecasting, translate_forecast),
    "/v2/cross_validation": partial(answer, CrossValidation, translate_cross_validation),
    "/v2/anomaly_detection": partial(answer, Detection, translate_detection),
    "/v2/online_anomaly_detection": partial(answer, OnlineDetection, translate_online_detection),
}
LACKING = (
    *("/usage", "/v2/finetune", "/v2/finetuned_models", "/v2/finetuned_models/{id}"),
    *("/v2/simulate", "/v2/explain", "/v2/{task}/async"),
)

router = fastapi.APIRouter(include_in_schema=False)


@router.get("/validate_api_key")
async def validate_api_key(_: Models) -> dict[str, str]:
    return {"detail": "The key is valid."}


@router.get("/model_params")
async def describe_model(registry: Models, model: str | None = None) -> dict[str, Any]:
    """Gives the model's lengths, so that the client sends no more history than it reads."""
    spec = get_spec(await registry.load(choose_model(registry, model)))
    return {"detail": {"input_size": spec.context, "horizon": spec.reach}}


@router.get("/v2/models")
async def list_models(registry: Models) -> dict[str, Any]:
    listings = registry.current.values()
    return {"models": [{"name": each.name} for each in listings if FORECAST.name in each.routes]}


async def refuse_unsupported(request: fastapi.Request) -> None:
    raise HttpError(
        404,
        f"TimeGPT's {request.url.path} is not supported. The client's forecast, cross_validation, "
        "detect_anomalies and detect_anomalies_online are, without `jobs`.",
    )


for path in LACKING:
    router.add_api_route(path, refuse_unsupported, methods=["GET", "POST", "DELETE"])
