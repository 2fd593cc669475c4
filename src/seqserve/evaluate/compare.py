"""`compare`: several models scored on the same rows, and whether one beats another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist
from time import perf_counter
from typing import Any, Literal

import numpy as np

from ..core.arrays import Floats
from ..core.console import align_columns, format_score
from ..core.errors import InputError
from ..io.options import Reading, Source
from ..pipeline import Pipeline
from ..runtime.plan import Plan, Result
from ..task import Scores
from .metrics import HIGHER_IS_BETTER, Rescore
from .scoring import HOLDOUTS

DRAWS = 1000
LEVEL = 0.95
FEWEST_CLUSTERS = 5  # below this, the same model wins in all of them too often by chance
VERBS = {"better": "beats", "worse": "loses to", "unclear": "cannot be told from"}

Verdict = Literal["better", "worse", "unclear"]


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
        """Puts one of the `differences` into words."""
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
    if not HOLDOUTS[models[0].task.serves].has_answers:
        raise InputError(
            f"The answers of `{models[0].task.route}` cannot be compared. Use `evaluate`."
        )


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
    kind = HOLDOUTS[loaded[0].task.serves]
    holdouts, notes, trained_on = kind.read_shared(models, source, reading, asked)

    clusters, entries = [], []
    for place, (name, model) in enumerate(models.items()):
        try:
            clusters.append(holdouts[place].cluster(timed := TimedModel(model)))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        scores = clusters[-1].scores
        who = {"name": name, "model": model.bundle.name, "version": model.bundle.version}
        facts = {"count": scores[kind.counted], "per_second": scores[kind.counted] / timed.seconds}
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
        entries, differences, deciding, kind.counted, kind.won_of, str(first), notes, trained_on
    )
