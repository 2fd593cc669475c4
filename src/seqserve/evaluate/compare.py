"""`compare`: several models scored on the same rows, and whether one beats another."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import NormalDist
from time import perf_counter
from typing import Any, Literal, cast

import numpy as np

from ..core.arrays import Array, Floats
from ..core.console import align_columns, format_score, progress
from ..core.errors import InputError, quote_value
from ..core.panel import Panel
from ..forecaster.spec import Backtesting, ForecasterSpec
from ..forecaster.task import ForecastTask
from ..io.options import Reading, Source
from ..io.series import Dataset
from ..pipeline import Pipeline
from ..runtime.bundle import read_learned
from ..runtime.plan import Plan, Result
from ..task import Scores
from .backtest import Spans, choose_test_spans, find_learned_ends, plan_backtest, read_test_data
from .items import digest_items, read_items
from .metrics import HIGHER_IS_BETTER, Rescore
from .scoring import Holdout

DRAWS = 1000
LEVEL = 0.95
FEWEST_CLUSTERS = 5  # below this, the same model wins in all of them too often by chance
VERBS = {"better": "beats", "worse": "loses to", "unclear": "cannot be told from"}
OVERLAP = "{} trained on these rows, which flatters the scores. {}"
UNKNOWN = "It cannot be told whether {} trained on these rows."

Verdict = Literal["better", "worse", "unclear"]
# A holdout of the same rows for each model, notes on them, and the models that have learned them.
SharedRows = tuple[Sequence[Holdout], list[str], list[str]]


@dataclass(frozen=True)
class Change:
    """One score of two models on the same rows. `compare` and every release check rest on it."""

    name: str
    old: float
    new: float
    interval: list[float] | None  # of new minus old

    @property
    def verdict(self) -> Verdict:
        if self.interval is None or self.interval[0] <= 0 <= self.interval[1]:
            return "unclear"
        return "better" if (self.interval[0] > 0) == (self.name in HIGHER_IS_BETTER) else "worse"


def measure_changes(
    models: Sequence[Rescore], count: int, fewest: int | None = None
) -> dict[tuple[int, int], list[Change]]:
    """Bootstraps all models on the same seeded draws of `count` clusters.

    Gives the changes in each pair of models, by their places, with the deciding score first.
    `fewest` counts the clusters of the model that has rows in the fewest, if not all have.
    """
    rng, weights = np.random.default_rng(0), np.ones(count)
    whole = [rescore(weights) for rescore in models]
    names = [name for name in whole[0] if all(each[name] is not None for each in whole)]
    draws = np.empty((len(models), len(names), DRAWS))
    for draw in range(DRAWS):
        weights = np.bincount(rng.integers(count, size=count), minlength=count).astype(np.float64)
        for place, rescore in enumerate(models):
            scores = rescore(weights)
            draws[place, :, draw] = [scores[name] for name in names]  # None becomes NaN
    changes: dict[tuple[int, int], list[Change]] = {}
    for old, new in combinations(range(len(models)), 2):
        for name, differences in zip(names, draws[new] - draws[old], strict=True):
            before, after = whole[old][name], whole[new][name]
            interval = find_interval(after - before, differences, fewest or count)
            changes.setdefault((old, new), []).append(Change(name, before, after, interval))
    return changes


def find_interval(difference: float, draws: Floats, clusters: int) -> list[float] | None:
    """Takes the draws' percentiles, widened for few clusters as Student's t widens the normal."""
    draws = draws[np.isfinite(draws)]
    if clusters < FEWEST_CLUSTERS or not len(draws):
        return None
    tail, freedom = (1 - LEVEL) / 2, clusters - 1
    z = NormalDist().inv_cdf(1 - tail)
    t_over_z = 1 + (z**2 + 1) / (4 * freedom) + (5 * z**4 + 16 * z**2 + 3) / (96 * freedom**2)
    widening = t_over_z * (clusters / freedom) ** 0.5
    ends = np.quantile(draws, [tail, 1 - tail])
    return list((difference + widening * (ends - difference)).tolist())


@dataclass(frozen=True)
class Difference:
    """One model against another that was given before it."""

    model: str
    against: str
    verdict: Verdict  # unclear while the deciding score's interval holds 0
    won: float  # the share of series or items on which `model` has the smaller error
    lost: float
    scores: dict[str, Scores]  # by name: `difference`, which is model minus against, and `interval`


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Its fields are the keys of `--json`, and it prints as a table."""

    models: list[Scores]  # in the order given: `name`, `evaluate`'s scores, `count`, `per_second`
    differences: list[Difference]  # for every pair
    decided_by: str  # a score's name
    counted: str  # what `count` counts
    won_of: str  # what `won` and `lost` are shares of
    resampled: str  # what the bootstrap drew, such as "767 series"
    notes: list[str]
    trained_on: list[str]  # the models that are known to have learned the scored rows

    def beats(self, one: int, other: int) -> bool:
        """Whether the model at the place `one` is better than that at `other`, beyond chance."""
        winner, loser = self.models[one]["name"], self.models[other]["name"]
        wins = (winner, loser, "better"), (loser, winner, "worse")
        return any((each.model, each.against, each.verdict) in wins for each in self.differences)

    def sentence(self, found: Difference) -> str:
        return (
            f"{found.model} {VERBS[found.verdict]} {found.against} in {self.decided_by}. "
            f"It wins {found.won:.0%} of the {self.won_of}, and loses {found.lost:.0%}."
        )

    def __repr__(self) -> str:
        first = self.models[0]
        names = [name for name, value in first.items() if type(value) is float]
        names.remove("per_second")
        rows = [["", *(each["name"] for each in self.models)]]
        rows += [[name, *(format_score(each.get(name)) for each in self.models)] for name in names]
        speeds = (f"{each['per_second']:,.0f}" for each in self.models)
        rows.append([f"{self.counted} a second", *speeds])
        rows.append(["precision", *(each["precision"] for each in self.models)])
        lines = align_columns(rows)
        for found in self.differences:
            rows = [["", "difference", f"{LEVEL:.0%} interval"]]
            for name, each in found.scores.items():
                ends = format_interval(each["interval"])
                rows.append([f"  {name}", format_signed(each["difference"]), ends])
            lines += ["", self.sentence(found), *align_columns(rows)]
        horizon = f" of {first['horizon']} steps" if "horizon" in first else ""
        scored = f"Each model was scored on the same {first['count']:,} {self.counted}{horizon}."
        return "\n".join(
            [*lines, "", f"{scored} The intervals resample {self.resampled}.", *self.notes]
        )


def format_signed(value: float) -> str:
    return f"{'+' * (value > 0)}{format_score(value)}"


def format_interval(ends: list[float] | None) -> str:
    return " to ".join(map(format_signed, ends)) if ends else "undefined"


def check_comparable(models: Sequence[Pipeline]) -> None:
    if len(models) < 2:
        raise InputError("A comparison takes two models or more. To score one, use `evaluate`.")
    kinds = [f"a {each.task.serves} of {each.task.field}" for each in models]
    names = name_models(models)
    for name, kind in zip(names, kinds, strict=True):
        if kind != kinds[0]:
            raise InputError(
                f"{names[0]} is {kinds[0]}, and {name} is {kind}. Compare models of one kind."
            )
    if models[0].task.serves == "embedder":
        raise InputError("The answers of `embed` cannot be compared. Use `evaluate`.")


def name_models(models: Sequence[Pipeline]) -> list[str]:
    """Names each `NAME/VERSION`, and adds its place in the list where two share that."""
    names = [f"{each.bundle.name}/{each.bundle.version}" for each in models]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{n}" for n, name in enumerate(names, 1)]


class TimedModel:
    """Adds up the time that a model's runs take, after a first one that warms it up."""

    def __init__(self, model: Pipeline) -> None:
        self.model, self.task, self.seconds = model, model.task, 0.0
        route = model.main_route
        model.answer(route, self.task.parse(self.task.probes()[:1]), route.options())

    def run(self, plan: Plan[Result]) -> Result:
        start = perf_counter()
        result = self.model.run(plan)
        self.seconds += perf_counter() - start
        return result


def compare_models(
    loaded: Sequence[Pipeline], source: Source, reading: Reading, asked: Any
) -> Comparison:
    """Compares models that passed `check_comparable`. `asked` is their route's `evaluation`."""
    models = dict(zip(name_models(loaded), loaded, strict=True))
    is_backtest = isinstance(loaded[0].task, ForecastTask)
    counted, won_of = ("windows", "series") if is_backtest else ("items", "items")
    read_shared = read_shared_backtest if is_backtest else read_shared_items
    holdouts, notes, trained_on = read_shared(models, source, reading, asked)

    clusters, entries = [], []
    for (name, model), holdout in zip(models.items(), holdouts, strict=True):
        try:
            clusters.append(holdout.cluster(timed := TimedModel(model)))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        scores = clusters[-1].scores
        who = {"name": name, "model": model.bundle.name, "version": model.bundle.version}
        facts = {"count": scores[counted], "per_second": scores[counted] / timed.seconds}
        entries.append(who | scores | facts | {"precision": model.session.precision})

    first, names, differences = clusters[0], list(models), []
    changes = measure_changes([each.rescore for each in clusters], first.count)
    for (old, new), own in changes.items():
        scores = {x.name: {"difference": x.new - x.old, "interval": x.interval} for x in own}
        gains = clusters[old].losses - clusters[new].losses
        won, lost = (float(np.mean(side[~np.isnan(gains)])) for side in (gains > 0, gains < 0))
        differences.append(Difference(names[new], names[old], own[0].verdict, won, lost, scores))
    if first.count < FEWEST_CLUSTERS:
        notes.append(f"An interval takes {FEWEST_CLUSTERS} {first.name} or more. Give more rows.")
    notes += first.caveats
    deciding = changes[0, 1][0].name
    return Comparison(
        entries, differences, deciding, counted, won_of, str(first), notes, trained_on
    )


def read_shared_items(
    models: Mapping[str, Pipeline], source: Source, reading: Reading, asked: object
) -> SharedRows:
    """Reads the items that no model trained on, or if there are none, all of them."""
    found = {name: read_items(model.task, source, reading) for name, model in models.items()}
    multi_label = {n: bool(getattr(m.task.contract, "thresholds", ())) for n, m in models.items()}
    first, used, unknown = next(iter(models)), {}, []
    for name, model in models.items():
        if multi_label[name] != multi_label[first]:
            raise InputError(
                f"Only one of {first} and {name} gives an item several labels. "
                "Compare models of one kind."
            )
        if not np.array_equal(found[name].items.ids, found[first].items.ids):
            raise InputError(
                f"{first} and {name} cut the table into different items. "
                "Give all of them the same with --id or --window."
            )
        if (learned := read_learned(model.bundle)) is not None:
            used[name] = np.isin(digest_items(found[name].items), learned)
        if learned is None or model.bundle.manifest.source:
            unknown.append(name)
    count, names = len(found[first].items), [name for name, mask in used.items() if mask.any()]
    kept = np.flatnonzero(~np.any([np.zeros(count, bool), *used.values()], 0))
    notes = [UNKNOWN.format(", ".join(unknown))] if unknown else []
    if not len(kept):
        overlap = OVERLAP.format(", ".join(names), "Compare on items that none has seen.")
        return list(found.values()), [overlap, *notes], names
    if names:
        left_out = f"Left out {count - len(kept):,} item(s) that {' or '.join(names)} trained on."
        notes.insert(0, left_out)
    return [each.take(kept) for each in found.values()], notes, []


def read_shared_backtest(
    models: Mapping[str, Pipeline], source: Source, reading: Reading, asked: Backtesting
) -> SharedRows:
    """Reads a backtest with the same origins, targets and MASE denominators for each forecaster.

    The first trained model says what the columns are for. Each reads its own covariates.
    """
    specs = {name: cast(ForecastTask, model.task).spec for name, model in models.items()}
    trained = [spec for spec in specs.values() if spec.columns] or list(specs.values())
    dataset = read_test_data(source, reading, asked, trained[0])
    progress.print(dataset.describe())
    panel, panels, ends = dataset.panel, {}, {}
    for name, spec in specs.items():
        panels[name] = panel
        if (spec.columns, spec.frequency) != (trained[0].columns, trained[0].frequency):
            panels[name] = read_own_panel(name, dataset, source, reading, asked, spec)
        ends[name] = find_learned_ends(panel, read_learned(models[name].bundle), spec.seen)

    shortest, notes = min(spec.horizon for spec in trained), []
    spans, horizon = choose_unlearned_spans(panel, asked, shortest, np.max([*ends.values()], 0))
    if asked.test is None and horizon < shortest:
        notes.append(f"Only {horizon} step(s) are new to every model, so that is the horizon.")
        shortest = horizon
    shared = replace(
        trained[0],
        context=min(spec.context for spec in specs.values()),
        horizon=shortest,
        backtest_forecasts=min(spec.backtest_forecasts for spec in specs.values()),
    )
    common = plan_backtest(dataset, reading, asked, shared, spans)
    series, origins = common.windows.series, common.windows.origins
    used = [name for name, rows in ends.items() if (origins < rows[series]).any()]
    unknown = [name for name, rows in ends.items() if (rows == panel.starts).all()]
    if clean := [name for name in ends if name not in (*used, *unknown)]:
        notes.append(f"The rows come after those that {', '.join(clean)} trained on.")
    if used:
        advice = "Train with --split, or compare on newer rows."
        notes.append(OVERLAP.format(", ".join(used), advice))
    if unknown:
        notes.append(UNKNOWN.format(", ".join(unknown)))
    backtests = [common.adapt_to_model(panels[name], specs[name].context) for name in specs]
    return backtests, [*common.notes, *notes], used


def read_own_panel(
    name: str,
    lead: Dataset,
    source: Source,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
) -> Panel:
    """Reads the lead model's series and targets, with the covariates that `spec` names."""
    if not lead.layout.steps:
        own = lead.layout.own
        roles = {"id": ",".join(own.id), "time": ",".join(own.time), "target": own.targets}
        roles |= {} if spec.columns else {"future": own.future}
        reading = reading.model_copy(update={role: each for role, each in roles.items() if each})
    panel, first = read_test_data(source, reading, asked, spec).panel, lead.panel
    alike = np.array_equal(panel.offsets, first.offsets)
    if not (alike and np.array_equal(panel.values, first.values, equal_nan=True)):
        raise InputError(
            f"{name} forecasts {quote_value(panel.names)} in steps of {panel.frequency}, and "
            f"another model {quote_value(first.names)} in steps of {first.frequency}. "
            "Compare models that forecast the same columns."
        )
    return panel


def choose_unlearned_spans(
    panel: Panel, asked: Backtesting, horizon: int, ends: Array
) -> tuple[Spans, int]:
    """Chooses the rows after the learned `ends`, and a horizon that fits in them.

    With a split, or with no such rows, it takes those that `evaluate` would.
    """
    usual = choose_test_spans(panel, asked.split, asked.horizon or horizon, panel.starts)
    starts = np.minimum(np.where(ends > panel.starts, ends, usual.starts), usual.stops)
    longest = int((usual.stops - starts).max())
    if asked.split or (ends == panel.starts).all() or longest < (asked.horizon or 1):
        return usual, horizon
    return Spans(starts, starts, usual.stops), asked.horizon or min(horizon, longest)
