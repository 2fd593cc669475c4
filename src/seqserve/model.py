"""A loaded model: the Python API, and what the service runs."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import numpy as np

from .core.errors import InputError
from .core.record import validate_record
from .io.answers import WarningSummary, join_as_frame
from .io.arguments import Data, as_source, split_keywords
from .io.options import Source, is_table
from .pipeline import Pipeline
from .runtime.bundle import DeviceChoice, PackedBundle, PrecisionChoice
from .runtime.session import find_graph, open_session
from .served import open_served
from .task import Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .evaluate.compare import Comparison
    from .evaluate.scoring import Output

OnError = Literal["fail", "skip"]
Table = TypeVar("Table")


class Answering(ABC):
    """The methods that a loaded model and a served one share."""

    @abstractmethod
    def ask(
        self, name: str, items: Iterable[Any], *, totals: bool = False, **given: Any
    ) -> dict[str, Any]:
        """Gives the reply of the route of this name, for a list of items or one table."""

    @abstractmethod
    def _answer_frame(
        self, table: Source, name: str | None, keywords: dict[str, Any], totals: bool
    ) -> tuple[list[Any], WarningSummary]:
        """Answers a table on the named route, or the main one, with Arrow tables."""

    def classify(
        self,
        items: Iterable[Any],
        *,
        top_k: int | None = None,
        explain: bool = False,
        truncate: bool = True,
        on_error: OnError = "fail",
        **options: Any,
    ) -> dict[str, Any]:
        """Labels these sequences, texts or images, and gives the reply of `POST /classify`.

        Its other options are `min_confidence`, `normal`, `window`, `stride` and `sample_rate`.
        An NLI model or an embedder takes `candidate_labels` and `hypothesis_template`, and the
        first also `multi_label`.
        """
        options |= {"top_k": top_k, "explain": explain, "truncate": truncate, "on_error": on_error}
        return self.ask("classify", items, **options)

    def regress(self, items: Iterable[Any], **options: Any) -> dict[str, Any]:
        """Predicts a number for each item, as `POST /regress`.

        It reads items with the same options as `classify`.
        """
        return self.ask("regress", items, **options)

    def embed(self, items: Iterable[Any], **options: Any) -> dict[str, Any]:
        """Gives each item's vector, as `POST /embed`.

        It takes `prompt`, and reads items as `classify` does.
        """
        return self.ask("embed", items, **options)

    def entities(self, items: Iterable[Any], **options: Any) -> dict[str, Any]:
        """Finds the entities in each text, as `POST /entities`.

        It also takes `min_confidence`, `window` and `stride`.
        """
        return self.ask("entities", items, **options)

    def forecast(
        self,
        items: Iterable[Any],
        *,
        horizon: int | None = None,
        quantiles: Sequence[float] | None = None,
        mean: bool = False,
        total: bool = False,
        totals: bool = False,
        allow_negative: bool = False,
        on_error: OnError = "fail",
        **options: Any,
    ) -> dict[str, Any]:
        """Forecasts these sequences, and gives the reply of `POST /forecast`.

        `total` adds each one's sum over the horizon, and `totals` the sums over the ids' levels.
        Its other options are `frequency`, `aggregate` and `fill`.
        """
        options |= {"horizon": horizon, "quantiles": quantiles, "mean": mean}
        options |= {"total": total, "allow_negative": allow_negative, "on_error": on_error}
        return self.ask("forecast", items, totals=totals, **options)

    def anomalies(
        self,
        items: Iterable[Any],
        *,
        level: float = 0.9999,
        last: int | None = None,
        direction: str = "both",
        reference: int | None = None,
        state: bool = False,
        on_error: OnError = "fail",
        **options: Any,
    ) -> dict[str, Any]:
        """Finds the anomalies in each sequence, as `POST /anomalies`.

        It also takes `frequency`, `aggregate` and `fill`.
        """
        options |= {"level": level, "last": last, "direction": direction, "reference": reference}
        return self.ask("anomalies", items, state=state, on_error=on_error, **options)

    def predict(
        self,
        table: Table,
        *,
        horizon: int | None = None,
        quantiles: Sequence[float] | None = None,
        top_k: int | None = None,
        id: str | None = None,
        time: str | None = None,
        target: str | Sequence[str] | None = None,
        keep: str | Sequence[str] | None = None,
        totals: bool = False,
        **keywords: Any,
    ) -> Table:
        """Answers a pandas, polars or Arrow table with a table of the same kind.

        `keep` names columns to copy to it, and `route` another of the model's routes, such as
        "anomalies". Other keywords are the route's options, such as `on_error`, and reading flags.
        """
        if not is_table(table):
            raise InputError("`predict` takes a pandas, polars or Arrow table.")
        named = {"horizon": horizon, "quantiles": quantiles, "top_k": top_k}
        keywords |= named | {"id": id, "time": time, "target": target, "keep": keep}
        labelling = keywords.get("candidate_labels") is not None
        route = keywords.pop("route", "classify" if labelling else None)
        tables, summary = self._answer_frame(cast(Source, table), route, keywords, totals)
        for line in summary.lines():
            warnings.warn(line, stacklevel=2)
        return cast(Table, join_as_frame(tables, table))


class Model(Pipeline, Answering):
    """One graph of one bundle. Safe to call from several threads."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the graph itself, so that the model loads where the bundle's folder is not."""
        device, precision = self.session.device, self.session.precision
        packed = PackedBundle.of(self.bundle, find_graph(self.bundle, device, precision))
        return unpack_model, (packed, device, precision, self.session.threads)

    def _answer_frame(
        self, table: Source, name: str | None, keywords: dict[str, Any], totals: bool
    ) -> tuple[list[Any], WarningSummary]:
        route = self.route(name or self.task.route)
        options, reading = split_keywords(keywords, route.options)
        summary, tables = WarningSummary(), []
        for answers in self.answer_table(route, table, reading, options, totals):
            summary.add(answers)
            tables.append(answers.table())
        return tables, summary

    def plot(self, data: Data, *, series: object = None, **keywords: Any) -> "Figure":
        """Draws the first series of a table with their forecasts, or those whose ids are `series`.

        Other keywords are those of `predict`. The result is a matplotlib figure.
        """
        route = self.main_route
        if not route.draw:
            raise InputError(f"{self.bundle.name} is a {route.serves}, and has nothing to plot.")
        options, reading = split_keywords(keywords, route.options)
        source = as_source(data, self.task.answer_column)
        pieces = self.answer_table(route, source, reading, options)
        return route.draw(pieces, series)

    def evaluate(self, data: Data, **keywords: Any) -> Scores:
        """Scores the model on a path, a table or `(X, y)`, as `seqserve evaluate --json` does.

        The keywords are that command's flags, such as `horizon`, `split` and `label`.
        """
        return self._evaluate(data, keywords)

    def backtest(self, data: Data, **keywords: Any) -> Any:
        """Gives the rows of `evaluate --output`: in the kind of table given, or else in pandas."""
        from .evaluate.scoring import Output

        tables: list[Any] = []
        self._evaluate(data, keywords, Output(tables.extend, spelled=False))
        return join_as_frame(tables, data)

    def _evaluate(self, data: Data, keywords: Scores, output: "Output | None" = None) -> Scores:
        from .evaluate.scoring import choose_route, evaluate_model  # serving never loads it

        route = choose_route(self, keywords)
        asked, reading = split_keywords(keywords, route.evaluation)
        source = as_source(data, self.task.answer_column)
        scores, details = evaluate_model(self, route, source, reading, asked, output)
        return scores | details

    def ask(
        self, name: str, items: Iterable[Any], *, totals: bool = False, **given: Any
    ) -> dict[str, Any]:
        route = self.route(name)
        options = validate_record(route.options, given)
        is_lone = (type(items) is list or type(items) is np.ndarray) and len(items) == 1
        if route.answer_lone and is_lone and not totals:
            item = next(iter(items))
            if record := route.answer_lone(self.task, self.run_graph, item, options):
                return self.reply(route, [record])
        reader = route.reader(self.task).with_options(options)
        if is_table(items):
            pieces = reader.read_items(cast(Source, items))
        elif isinstance(items, str | bytes | Mapping):
            raise InputError(f"Expected a list of {self.task.field}. Put this one in a list.")
        elif isinstance(items, np.ndarray) and self.task.field == "sequences":
            pieces = iter([reader.parse(cast(Sequence[object], items))])
        else:
            pieces = reader.parse_in_pieces(items)
        answered = self.answer_pieces(route, pieces, options, totals)
        return self.reply(route, [record for each in answered for record in each.records()])


def unpack_model(
    packed: PackedBundle, device: DeviceChoice, precision: PrecisionChoice, threads: int | None
) -> Model:
    bundle = packed.unpack()
    return Model(bundle, open_session(bundle, device, precision, threads))


def load(
    path: str | os.PathLike[str],
    *,
    version: str | int | None = None,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    threads: int | None = None,
) -> Model:
    """Loads `MODELS/NAME`: the given version, or else the one that the service serves."""
    bundle = open_served(path, None if version is None else str(version))
    return Model(bundle, open_session(bundle, device, precision, threads))


def compare(
    data: Data,
    models: Sequence[Model | str | os.PathLike[str]],
    *,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    **keywords: Any,
) -> "Comparison":
    """Scores loaded models, or those at `MODELS/NAME[/VERSION]`, on the same rows.

    `data` is a path, a table or `(X, y)`. Other keywords are the flags of `evaluate`.
    """
    from .evaluate.compare import check_comparable, compare_models

    if isinstance(models, str | os.PathLike | Model):
        models = [models]
    loaded = [
        each if isinstance(each, Model) else load(each, device=device, precision=precision)
        for each in models
    ]
    check_comparable(loaded)
    asked, reading = split_keywords(keywords, loaded[0].main_route.evaluation)
    return compare_models(loaded, as_source(data, loaded[0].task.answer_column), reading, asked)
