"""`compare`: the same code for every kind of model, whose route supplies the rows and scores."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from time import perf_counter
from typing import Any

import numpy as np

from ..core.arrays import Floats
from ..core.errors import InputError
from ..io.arguments import Data, as_source, split_keywords
from ..io.options import Reading, Source
from ..model import Model, load
from ..routes.assessment import Comparable, Entrant, judge_of
from ..runtime.manifest import DeviceChoice, PrecisionChoice
from ..runtime.plan import Plan, Result
from .bootstrap import FEWEST_CLUSTERS, interval, resampled
from .result import Comparison, Difference, Verdict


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
    names = distinct_names(models)
    for name, kind in zip(names, kinds, strict=True):
        if kind != kinds[0]:
            raise InputError(
                f"{names[0]} is {kinds[0]}, and {name} is {kind}. Compare models of one kind."
            )


def distinct_names(models: Sequence[Model]) -> list[str]:
    """`NAME/VERSION`, and where two share that, their places in the list too."""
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
    """For models that passed `check_comparable`, and a record of their route's `evaluation`."""
    judge, names = judge_of(models[0].main_route), distinct_names(models)
    entrants = [Entrant(n, each.bundle, each.task) for n, each in zip(names, models, strict=True)]
    holdouts, notes = judge.read_shared(entrants, source, reading, evaluation)
    assessments, entries = [], []
    for name, model, holdout in zip(names, models, holdouts, strict=True):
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
    draws = resampled(assessments, compared)
    differences = []
    for other, one in combinations(range(len(models)), 2):
        scores = {}
        for place, name in enumerate(compared):
            change = float(found[one][name] - found[other][name])
            ends = interval(change, draws[one, place] - draws[other, place], first.clusters)
            scores[name] = {"difference": change, "interval": ends}
        outcome = verdict(scores[compared[0]]["interval"], first)
        won, lost = shares(assessments[one].losses, assessments[other].losses)
        differences.append(Difference(names[one], names[other], outcome, won, lost, scores))
    if first.clusters < FEWEST_CLUSTERS:
        notes.append(
            f"An interval takes {FEWEST_CLUSTERS} {first.cluster} or more. Give more rows."
        )
    drawn, notes = f"{first.clusters:,} {first.cluster}", notes + first.caveats()
    return Comparison(entries, differences, compared[0], first.counted, first.member, drawn, notes)


def verdict(ends: list[float] | None, assessment: Comparable) -> Verdict:
    if ends is None or ends[0] <= 0 <= ends[1]:
        return "unclear"
    return "better" if (ends[0] > 0) == assessment.higher_is_better else "worse"


def shares(own: Floats, theirs: Floats) -> tuple[float, float]:
    """Of the series or items that were scored: those won and those lost. The rest are ties."""
    scored = np.count_nonzero(~np.isnan(own))
    return float((own < theirs).sum() / scored), float((own > theirs).sum() / scored)
