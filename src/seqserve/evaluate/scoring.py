"""`evaluate`: one model's scores beside the baselines, in detail, and row by row."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from ..anomalies.evaluation import score_windows
from ..core.arrays import Array
from ..core.errors import InputError
from ..forecaster.spec import Backtesting
from ..io.options import Reading, Source
from ..pipeline import Pipeline
from ..runtime.bundle import read_learned
from ..task import Route, Scores, Task
from .backtest import Backtest
from .items import ClassHoldout, EntityHoldout, LabelledItems, ValueHoldout, VectorHoldout

Holdout = LabelledItems | Backtest  # inputs whose right answers are known
# How each kind of model is read, scored and compared, by what its task `serves`.
HOLDOUTS: dict[str, type[Holdout]] = {
    "classifier": ClassHoldout,
    "regressor": ValueHoldout,
    "tagger": EntityHoldout,
    "embedder": VectorHoldout,
    "forecaster": Backtest,
}


class Output(NamedTuple):
    """Where `evaluate` sends each answer beside the right one."""

    write: Callable[[Iterator[pa.Table]], object]
    spelled: bool  # times are strings


def read_holdout(
    task: Task,
    source: Source,
    reading: Reading,
    asked: Backtesting | None = None,
    learned: Array | None = None,
) -> Holdout:
    return HOLDOUTS[task.serves].read(task, source, reading, asked, learned)


def choose_route(model: Pipeline, flags: Iterable[str]) -> Route:
    """Chooses the main route, unless one of these flags belongs to another route alone."""
    others = set(flags) - model.main_route.evaluation.model_fields.keys()
    owners = (r for r in model.routes.values() if others & r.evaluation.model_fields.keys())
    return next(owners, model.main_route)


def evaluate_model(
    model: Pipeline,
    route: Route,
    source: Source,
    reading: Reading,
    asked: Any,
    output: Output | None = None,
) -> tuple[Scores, Scores]:
    """Gives the pooled scores, and those of each series, step or class. The model runs once.

    `asked` is the route's `evaluation` record.
    """
    if not HOLDOUTS[route.serves].has_answers:
        raise InputError(
            "An embedder has no right answers to score. To see how well its vectors tell your "
            "classes apart, run `seqserve train classifier FILE --from` it."
        )
    details: Scores = {}
    if route.name == "anomalies":
        scores = (results := score_windows(model, source, reading, asked)).scores
        if output:
            output.write(results.rows(spelled=output.spelled))
    else:
        holdout = read_holdout(model.task, source, reading, asked, read_learned(model.bundle))
        scores, details = holdout.evaluate(model, *output) if output else holdout.evaluate(model)
    return scores | {"precision": model.session.precision}, details
