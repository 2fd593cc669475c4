"""Reads the rows that a model is scored on, and scores it."""

from collections.abc import Iterable
from typing import Any

from ..core.errors import InputError
from ..forecaster.spec import Backtesting
from ..forecaster.task import ForecastTask
from ..io.options import Reading, Source
from ..pipeline import Pipeline
from ..task import Route, Task
from . import answers, forecasts
from .assessment import Holdout
from .backtest import read_backtest
from .items import read_items


def read_holdout(
    task: Task, source: Source, reading: Reading, asked: Backtesting | None = None
) -> Holdout:
    if isinstance(task, ForecastTask):
        return read_backtest(source, reading, asked or Backtesting(), task.spec)
    return read_items(task, source, reading)


def choose_route(model: Pipeline, flags: Iterable[str]) -> Route:
    """Chooses the main route, unless one of these flags belongs to another route alone."""
    others = set(flags) - model.main_route.evaluation.model_fields.keys()
    owners = (r for r in model.routes.values() if others & r.evaluation.model_fields.keys())
    return next(owners, model.main_route)


def judge_of(route: Route) -> Any:
    if route.name == "embed":
        raise InputError(f"The answers of `{route.name}` cannot be compared. Use `evaluate`.")
    return forecasts if route.name == "forecast" else answers


def assess(model: Pipeline, route: Route, source: Source, reading: Reading, asked: Any) -> Any:
    if route.name == "embed":
        raise InputError(
            "An embedder has no right answers to score. To see how well its vectors tell your "
            "classes apart, run `seqserve train classifier FILE --from` it."
        )
    if route.name == "anomalies":
        from ..anomalies import evaluation
        from ..anomalies.reader import WindowTest

        if asked.windows is None:
            raise InputError("Name the labelled anomalies with --windows FILE.")
        test = WindowTest(route.reader(model.task), source, reading, asked.windows, asked.level)
        return evaluation.assess(test, model)
    return judge_of(route).assess(read_holdout(model.task, source, reading, asked), model)
