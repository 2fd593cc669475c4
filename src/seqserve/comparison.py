"""`compare`: several models scored on the same rows, and whether one beats another."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist
from time import perf_counter
from typing import Any, Literal

import numpy as np

from .core.arrays import Array, Floats
from .core.console import aligned, cell
from .core.errors import InputError
from .evaluate.assessment import Comparable, Entrant, Holdout
from .evaluate.scoring import judge_of
from .io.arguments import Data, as_source, split_keywords
from .io.options import Reading, Source
from .model import Model, load
from .runtime.bundle import DeviceChoice, PrecisionChoice
from .runtime.plan import Plan, Result
from .task import Runner, Scores

DRAWS = 1000
LEVEL = 0.95
FEWEST_CLUSTERS = 5  # below this, the same model wins in all of them too often by chance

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
    """Its fields are the keys of `compare --json`, and it prints as the command does."""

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
                rows.append([name, *(cell(each.get(name)) for each in self.models)])
        speeds = (f"{each['per_second']:,.0f}" for each in self.models)
        rows.append([f"{self.counted} a second", *speeds])
        rows.append(["precision", *(each["precision"] for each in self.models)])
        lines = aligned(rows)
        for found in self.differences:
            rows = [["", "difference", f"{LEVEL:.0%} interval"]]
            for name, each in found.scores.items():
                ends = " to ".join(map(format_signed, each["interval"] or ())) or "undefined"
                rows.append([f"  {name}", format_signed(each["difference"]), ends])
            lines += ["", self.sentence(found), *aligned(rows)]
        horizon = f" of {first['horizon']} steps" if "horizon" in first else ""
        scored = f"Each model was scored on the same {first['count']:,} {self.counted}{horizon}."
        return "\n".join(
            [*lines, "", f"{scored} The intervals resample {self.resampled}.", *self.notes]
        )


def format_signed(value: float) -> str:
    return f"{'+' * (value > 0)}{cell(value)}"


def resample_scores(assessments: Sequence[Comparable], names: Sequence[str]) -> Floats:
    """Scores every model on the same seeded draws of clusters: [models, scores, draws]."""
    rng, clusters = np.random.default_rng(0), assessments[0].clusters
    found = np.empty((len(assessments), len(names), DRAWS))
    for draw in range(DRAWS):
        drawn = rng.integers(clusters, size=clusters)
        weights = np.bincount(drawn, minlength=clusters).astype(np.float64)
        for model, assessment in enumerate(assessments):
            scores = assessment.weighted(weights)
            found[model, :, draw] = [scores[name] for name in names]
    return found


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


def compare(
    data: Data,
    models: Sequence[Model | str | os.PathLike[str]],
    *,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    **keywords: Any,
) -> Comparison:
    """Scores loaded models, or those at `MODELS/NAME[/VERSION]`, on the same rows.

    `data` is a path, a table or `(X, y)`. Other keywords are the flags of `evaluate`.
    """
    if isinstance(models, str | os.PathLike | Model):
        models = [models]
    loaded = [
        each if isinstance(each, Model) else load(each, device=device, precision=precision)
        for each in models
    ]
    check_comparable(loaded)
    evaluation, reading = split_keywords(keywords, loaded[0].main_route.evaluation)
    return compare_loaded(
        loaded, as_source(data, loaded[0].task.answer_column), reading, evaluation
    )


def check_comparable(models: Sequence[Model]) -> None:
    if len(models) < 2:
        raise InputError("A comparison takes two models or more. To score one, use `evaluate`.")
    kinds = [f"a {each.task.serves} of {each.task.field}" for each in models]
    names = name_models(models)
    for name, kind in zip(names, kinds, strict=True):
        if kind != kinds[0]:
            raise InputError(
                f"{names[0]} is {kinds[0]}, and {name} is {kind}. Compare models of one kind."
            )


def name_models(models: Sequence[Model]) -> list[str]:
    """Names each `NAME/VERSION`, and adds its place in the list where two share that."""
    names = [f"{each.bundle.name}/{each.bundle.version}" for each in models]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{n}" for n, name in enumerate(names, 1)]


class TimedModel:
    """Adds up the time that a model's runs take, after a first one that warms it up."""

    def __init__(self, model: Model) -> None:
        self.model, self.task, self.seconds = model, model.task, 0.0
        self.main_route = model.main_route
        model.ask(model.task.route, model.task.probes()[:1])

    def run(self, plan: Plan[Result]) -> Result:
        start = perf_counter()
        result = self.model.run(plan)
        self.seconds += perf_counter() - start
        return result


def compare_loaded(
    models: Sequence[Model], source: Source, reading: Reading, evaluation: object
) -> Comparison:
    """Compares models that passed `check_comparable`, with their route's `evaluation` record."""
    judge, names = judge_of(models[0].main_route), name_models(models)
    entrants = [Entrant(n, each.bundle, each.task) for n, each in zip(names, models, strict=True)]
    shared = judge.read_shared(entrants, source, reading, evaluation)
    notes = shared.notes
    assessments, entries = [], []
    for name, model, holdout in zip(names, models, shared.holdouts, strict=True):
        timed = TimedModel(model)
        try:
            assessment = judge.assess(holdout, timed)
            scores = assessment.scores
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        count = scores[assessment.counted]
        who = {"name": name, "model": model.bundle.name, "version": model.bundle.version}
        facts = {"count": count, "per_second": count / timed.seconds}
        entries.append(who | scores | facts | {"precision": model.session.precision})
        assessments.append(assessment)

    first = assessments[0]
    found = [each.weighted(np.ones(first.clusters)) for each in assessments]
    compared = list(found[0])
    draws = resample_scores(assessments, compared)
    differences = []
    for other, one in combinations(range(len(models)), 2):
        scores = {}
        for place, name in enumerate(compared):
            change = float(found[one][name] - found[other][name])
            ends = find_interval(change, draws[one, place] - draws[other, place], first.clusters)
            scores[name] = {"difference": change, "interval": ends}
        outcome = decide_verdict(scores[compared[0]]["interval"], first)
        won, lost = count_wins(assessments[one].losses, assessments[other].losses)
        differences.append(Difference(names[one], names[other], outcome, won, lost, scores))
    if first.clusters < FEWEST_CLUSTERS:
        notes.append(
            f"An interval takes {FEWEST_CLUSTERS} {first.cluster} or more. Give more rows."
        )
    drawn, notes = f"{first.clusters:,} {first.cluster}", notes + first.caveats()
    counted = first.counted, first.member, drawn
    return Comparison(entries, differences, compared[0], *counted, notes, shared.trained_on)


def decide_verdict(ends: list[float] | None, assessment: Comparable) -> Verdict:
    if ends is None or ends[0] <= 0 <= ends[1]:
        return "unclear"
    return "better" if (ends[0] > 0) == assessment.higher_is_better else "worse"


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
    higher_is_better: bool
    clusters: int
    rows: str  # what was resampled, such as "80 items"
    unlearned: float  # their share of the holdout


def compare_unlearned(
    holdout: Holdout, candidate: Runner, served: Model, learned: Array | None
) -> Trial | None:
    """Compares two models on a trainer's holdout. Gives None if they have learned all of it.

    `learned` has the digests of what the candidate learned before its holdout was set aside.
    """
    judge = judge_of(served.main_route)
    pair, share = judge.assess_unlearned(holdout, candidate, served, served.bundle, learned)
    if not pair:
        return None
    first, clusters = pair[0], pair[0].clusters
    old, new = (each.weighted(np.ones(clusters)) for each in pair)
    name = next(iter(old))
    old_draws, new_draws = resample_scores(pair, [name])[:, 0]
    ends = find_interval(new[name] - old[name], new_draws - old_draws, clusters)
    rows = f"{clusters:,} {first.cluster}"
    return Trial(name, old[name], new[name], ends, first.higher_is_better, clusters, rows, share)
