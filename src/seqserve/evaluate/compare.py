"""`compare`: several models scored on the same rows, and whether one beats another."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from statistics import NormalDist
from time import perf_counter
from typing import Any, Literal, cast

import numpy as np

from ..core.arrays import Array, Floats
from ..core.console import align_columns, format_score
from ..core.errors import InputError
from ..core.panel import offsets_of
from ..forecaster.task import ForecastTask
from ..io.options import Reading, Source
from ..pipeline import Pipeline
from ..runtime.plan import Plan, Result
from ..task import Runner, Scores, Task
from . import metrics
from .backtest import Backtest
from .items import ItemRows, predict_items
from .learned import (
    find_unlearned_items,
    keep_unlearned_steps,
    read_shared_backtest,
    read_shared_items,
)
from .metrics import FORECAST_METRICS, HIGHER_IS_BETTER, EntityRows, LabelRows, Totals
from .scoring import Holdout, describe_backtest, group_by_series, score_items

DRAWS = 1000
LEVEL = 0.95
FEWEST_CLUSTERS = 5  # below this, the same model wins in all of them too often by chance
WANTED_CLUSTERS = 20  # with fewer series, each is cut into blocks of time
FEWEST_BLOCKS = 6  # even if they must be shorter than the horizon
COMPARED = (metrics.mase, metrics.mae, metrics.mse, metrics.smape, metrics.wql)

Verdict = Literal["better", "worse", "unclear"]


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

    def difference(self, one: int, other: int) -> Difference:
        """Finds the difference of the models at these places in `models`, in either order."""
        places = range(len(self.models))
        pair = {self.models[places[each]]["name"] for each in (one, other)}
        return next(each for each in self.differences if {each.model, each.against} == pair)

    def beats(self, one: int, other: int) -> bool:
        """Whether the model at the place `one` is better than that at `other`, beyond chance."""
        found = self.difference(one, other)
        return found.verdict == ("better" if found.model == self.models[one]["name"] else "worse")

    def sentence(self, found: Difference) -> str:
        verb = {"better": "beats", "worse": "loses to", "unclear": "cannot be told from"}
        return (
            f"{found.model} {verb[found.verdict]} {found.against} in {self.decided_by}. "
            f"It wins {found.won:.0%} of the {self.won_of}, and loses {found.lost:.0%}."
        )

    def __repr__(self) -> str:
        first = self.models[0]
        names = [name for name, value in first.items() if type(value) is float]
        rows = [["", *(each["name"] for each in self.models)]]
        for name in names:
            if name != "per_second":
                rows.append([name, *(format_score(each.get(name)) for each in self.models)])
        speeds = (f"{each['per_second']:,.0f}" for each in self.models)
        rows.append([f"{self.counted} a second", *speeds])
        rows.append(["precision", *(each["precision"] for each in self.models)])
        lines = align_columns(rows)
        for found in self.differences:
            rows = [["", "difference", f"{LEVEL:.0%} interval"]]
            for name, each in found.scores.items():
                ends = " to ".join(map(format_signed, each["interval"] or ())) or "undefined"
                rows.append([f"  {name}", format_signed(each["difference"]), ends])
            lines += ["", self.sentence(found), *align_columns(rows)]
        horizon = f" of {first['horizon']} steps" if "horizon" in first else ""
        scored = f"Each model was scored on the same {first['count']:,} {self.counted}{horizon}."
        return "\n".join(
            [*lines, "", f"{scored} The intervals resample {self.resampled}.", *self.notes]
        )


def format_signed(value: float) -> str:
    return f"{'+' * (value > 0)}{format_score(value)}"


@dataclass(frozen=True)
class Clusters:
    """One model's rows, in groups that are about independent. The bootstrap draws whole groups."""

    count: int
    name: str  # of the groups, such as "series"
    rescore: Callable[[Floats], Scores]  # from each group's weight; the deciding score is first
    scores: Scores  # as `evaluate` gives them
    losses: Floats  # of each series or item; NaN where nothing was scored
    caveats: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.count:,} {self.name}"


def cluster_items(task: Task, rows: ItemRows, kept: Array | None = None) -> Clusters:
    """Makes a cluster of each `kept` item. Windows resemble their neighbours, and go in runs."""
    if isinstance(rows, LabelRows):
        score, losses = partial(metrics.score_labels, rows), rows.mistakes
    elif isinstance(rows, EntityRows):
        score, losses = partial(metrics.score_entities, rows), rows.mistakes
    else:
        score, losses = partial(metrics.score_errors, rows), np.abs(rows.error)
    places = np.arange(len(losses)) if kept is None else kept
    name, count = "items", len(places)
    if getattr(task.contract, "window", None):
        name, count = "runs of windows", min(WANTED_CLUSTERS, count)

    def rescore(weights: Floats) -> Scores:
        of_items = np.zeros(len(losses))
        of_items[places] = weights[np.arange(len(places)) * count // len(places)]
        return score(of_items)

    return Clusters(count, name, rescore, score_items(task, rows), losses)


def cluster_backtest(model: Runner, backtest: Backtest) -> Clusters:
    """Runs a backtest, and makes a cluster of each series or, if they are few, of each block."""
    spans, horizon, windows = backtest.spans, backtest.horizon, backtest.windows
    ends = np.minimum(windows.origins + horizon, spans.stops[windows.series])
    steps = np.zeros_like(spans.starts)  # [series]: up to the end of the last window
    np.maximum.at(steps, windows.series, ends - spans.starts[windows.series])
    blocks = count_blocks(steps, horizon)
    lengths, firsts, count = steps / blocks.clip(1), offsets_of(blocks), int(blocks.sum())

    pooled, by_block = Totals(FORECAST_METRICS), Totals(COMPARED, count)
    # Within one series, the MAE ranks models as the MASE does, and it is always defined.
    by_series = Totals([metrics.mae], len(steps) * backtest.panel.values.shape[1])
    for piece, rows in backtest.forecast_all(model):
        series = piece.series[:, None]
        elapsed = piece.origins[:, None] + np.arange(horizon) - spans.starts[series]
        block = np.minimum(elapsed // lengths[series], blocks[series] - 1).astype(np.int64)
        pooled.add(rows)
        by_block.add(rows, (firsts[series] + block)[..., None])
        by_series.add(rows, group_by_series(piece))

    name, caveats = "blocks of time" if (blocks > 1).any() else "series", []
    if (lengths[blocks > 1] < horizon).any():
        caveats.append(
            "The test part is only a few horizons long, so the intervals may be too narrow. "
            "Give more series, or a longer test part."
        )
    scores = describe_backtest(backtest, pooled.pool())
    return Clusters(count, name, by_block.pool, scores, by_series.by_group()["mae"], caveats)


def count_blocks(steps: Array, horizon: int) -> Array:
    """[series]: the blocks of time that each one's tested steps are cut into; 0 if it has none.

    Errors less than a horizon apart share their causes, so a block is at least that long if it can.
    """
    series = max(1, int(np.count_nonzero(steps)))
    counts = (steps // horizon).clip(1, -(-WANTED_CLUSTERS // series))
    if counts[steps > 0].sum() < FEWEST_BLOCKS:
        counts = counts.clip(-(-FEWEST_BLOCKS // series))
    return np.asarray(np.minimum(counts, steps))


def bootstrap_scores(models: Sequence[Clusters]) -> tuple[list[str], Floats]:
    """Scores every model on all clusters, and then on the same seeded draws of them.

    Gives the names of the scores that are defined, and [models, scores, 1 + draws].
    """
    rng, count = np.random.default_rng(0), models[0].count
    weights = np.ones(count)
    names = [name for name, value in models[0].rescore(weights).items() if value is not None]
    found = np.empty((len(models), len(names), 1 + DRAWS))
    for draw in range(1 + DRAWS):
        for place, model in enumerate(models):
            scores = model.rescore(weights)
            found[place, :, draw] = [scores[name] for name in names]  # None becomes NaN
        weights = np.bincount(rng.integers(count, size=count), minlength=count).astype(np.float64)
    return names, found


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
    if isinstance(loaded[0].task, ForecastTask):
        counted, won_of = "windows", "series"
        holdouts, notes, trained_on = read_shared_backtest(models, source, reading, asked)
    else:
        counted = won_of = "items"
        holdouts, notes, trained_on = read_shared_items(models, source, reading)

    clusters, entries = [], []
    for (name, model), holdout in zip(models.items(), holdouts, strict=True):
        timed = TimedModel(model)
        try:
            if isinstance(holdout, Backtest):
                clusters.append(cluster_backtest(timed, holdout))
            else:
                clusters.append(cluster_items(model.task, predict_items(timed, holdout)))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        scores = clusters[-1].scores
        who = {"name": name, "model": model.bundle.name, "version": model.bundle.version}
        facts = {"count": scores[counted], "per_second": scores[counted] / timed.seconds}
        entries.append(who | scores | facts | {"precision": model.session.precision})

    first, names, differences = clusters[0], list(models), []
    compared, draws = bootstrap_scores(clusters)
    for other, one in combinations(range(len(models)), 2):
        changes: dict[str, Scores] = {
            name: {"difference": float(x[0]), "interval": find_interval(x[0], x[1:], first.count)}
            for name, x in zip(compared, draws[one] - draws[other], strict=True)
        }
        verdict = decide_verdict(compared[0], changes[compared[0]]["interval"])
        won, lost = count_wins(clusters[one].losses, clusters[other].losses)
        differences.append(Difference(names[one], names[other], verdict, won, lost, changes))
    if first.count < FEWEST_CLUSTERS:
        notes.append(f"An interval takes {FEWEST_CLUSTERS} {first.name} or more. Give more rows.")
    notes += first.caveats
    return Comparison(
        entries, differences, compared[0], counted, won_of, str(first), notes, trained_on
    )


def decide_verdict(score: str, interval: list[float] | None) -> Verdict:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "unclear"
    return "better" if (interval[0] > 0) == (score in HIGHER_IS_BETTER) else "worse"


def count_wins(own: Floats, theirs: Floats) -> tuple[float, float]:
    """Gives the shares of the scored series or items that were won and lost. The rest are ties."""
    scored = np.count_nonzero(~np.isnan(own))
    return float((own < theirs).sum() / scored), float((own > theirs).sum() / scored)


@dataclass(frozen=True)
class Trial:
    """A new model against the served one, in the deciding score, on rows that neither learned."""

    name: str  # of the score
    served: float
    candidate: float
    interval: list[float] | None  # of the candidate's score minus the served one's
    clusters: int
    rows: str  # what was resampled, such as "80 items"
    count: int  # of items or steps
    unlearned: float  # their share of the holdout


def compare_unlearned(
    holdout: Holdout, candidate: Runner, served: Pipeline, learned: Array | None
) -> Trial | None:
    """Compares two models on a trainer's holdout. Gives None if they have learned all of it.

    `learned` has the digests of what the candidate learned before its holdout was set aside.
    """
    if isinstance(holdout, Backtest):
        left = keep_unlearned_steps(holdout, served, learned)
        if not len(left.windows):
            return None
        own = left.for_model(left.panel, cast(ForecastTask, served.task).spec.context)
        before, after = cluster_backtest(served, own), cluster_backtest(candidate, left)
        kept, total = (int((x.spans.stops - x.spans.starts).sum()) for x in (left, holdout))
    else:
        places = find_unlearned_items(holdout.items, served.bundle, learned)
        if not len(places):
            return None
        before = cluster_items(served.task, predict_items(served, holdout), places)
        rows = holdout.before_refit or predict_items(candidate, holdout)
        after = cluster_items(candidate.task, rows, places)
        kept, total = len(places), len(holdout.items)
    names, draws = bootstrap_scores([before, after])
    old, new = draws[:, 0]
    interval = find_interval(new[0] - old[0], (new - old)[1:], after.count)
    return Trial(names[0], old[0], new[0], interval, after.count, str(after), kept, kept / total)
