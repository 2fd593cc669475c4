"""A loaded model: the Python API, and what the service runs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

from .data.errors import InputError
from .routes.task import Options, Route
from .runtime.bundle import Bundle, open_bundle
from .runtime.manifest import DeviceChoice, PrecisionChoice
from .runtime.plan import Answer, Plan, Rows, collate
from .runtime.session import Session, open_session
from .tables.options import Reading, Source

BATCH_TOKENS = 8192  # padded tokens in one run, outside the service
ITEMS_IN_FLIGHT = 1024  # items that `answers` holds at once


class Model:
    """One graph of one bundle. Safe to call from several threads."""

    def __init__(self, bundle: Bundle, session: Session) -> None:
        self.bundle = bundle
        self.session = session
        self.task = bundle.task()

    def classify(
        self,
        items: Iterable[Any],
        *,
        top_k: int | None = None,
        explain: bool = False,
        truncate: bool = True,
    ) -> dict[str, Any]:
        """The reply of `POST /classify` for these sequences or texts."""
        options = Options(top_k=top_k, explain=explain, truncate=truncate)
        return self._ask("classify", items, options)

    def forecast(
        self,
        items: Iterable[Any],
        *,
        horizon: int | None = None,
        quantiles: Sequence[float] | None = None,
    ) -> dict[str, Any]:
        """The reply of `POST /forecast` for these sequences."""
        levels = None if quantiles is None else tuple(quantiles)
        return self._ask("forecast", items, Options(horizon=horizon, quantiles=levels))

    def _ask(self, route: Route, items: Iterable[Any], options: Options) -> dict[str, Any]:
        if route != self.task.route:
            kind = self.bundle.manifest.task
            raise InputError(f"{self.bundle.name} is a {kind}. Call `{self.task.route}` instead.")
        if hasattr(items, "columns"):  # one table is read like a file
            items = self.task.read_items(cast(Source, items), Reading())
        elif isinstance(items, str | bytes | Mapping):
            raise InputError(f"Expected a list of {self.task.field}. Put this one in a list.")
        return self.reply(list(self.answers(items, options)))

    def reply(self, answers: list[Answer]) -> dict[str, Any]:
        field = "predictions" if self.task.route == "classify" else "forecasts"
        return {"model": self.bundle.name, "version": self.bundle.version, field: answers}

    def prepare(self, items: Iterable[object], options: Options, first: int = 0) -> list[Plan]:
        """A plan for each item. An error names its item, counting from `first`."""
        plans: list[Plan] = []
        for item in items:
            try:
                plans.append(self.task.prepare(item, options))
            except InputError as error:
                raise InputError(f"{self.task.field}[{first + len(plans)}]: {error}") from None
        return plans

    def finish(self, plans: Iterable[Plan], first: int = 0) -> list[Answer]:
        answers: list[Answer] = []
        for plan in plans:
            try:
                answers.append(plan.finish())
            except InputError as error:
                raise InputError(f"{self.task.field}[{first + len(answers)}]: {error}") from None
        return answers

    def step(self, plans: Sequence[Plan]) -> None:
        """Runs the graph once on the next rows of these plans, whose keys must be equal."""
        batch = [plan.rows for plan in plans if plan.rows]
        outputs = self.session.run(collate(batch))
        start = 0
        for plan, rows in zip(plans, batch, strict=True):
            stop = start + rows.count
            plan.accept({name: output[start:stop] for name, output in outputs.items()})
            start = stop

    def run(self, plans: Sequence[Plan], batch_tokens: int = BATCH_TOKENS) -> None:
        """Steps these plans until all are done."""
        while waiting := [(plan, plan.rows) for plan in plans if plan.rows]:
            for batch in batches(waiting, batch_tokens):
                self.step(batch)

    def answers(self, items: Iterable[object], options: Options) -> Iterator[Answer]:
        """Answers in order, for any number of items in bounded memory."""
        remaining, done = iter(items), 0
        while plans := self.prepare(islice(remaining, ITEMS_IN_FLIGHT), options, done):
            self.run(plans)
            yield from self.finish(plans, done)
            done += len(plans)


def batches(waiting: Sequence[tuple[Plan, Rows]], budget: int) -> Iterator[list[Plan]]:
    """Groups plans of one key and similar width, within a budget of padded tokens."""
    for key in dict.fromkeys(rows.key for _, rows in waiting):
        batch: list[Plan] = []
        count = 0
        alike = (pair for pair in waiting if pair[1].key == key)
        for plan, rows in sorted(alike, key=lambda pair: pair[1].width):
            if batch and (count + rows.count) * rows.width > budget:
                yield batch
                batch, count = [], 0
            batch.append(plan)
            count += rows.count
        yield batch


def load(
    path: str | os.PathLike[str],
    *,
    version: str | int | None = None,
    device: DeviceChoice = "auto",
    precision: PrecisionChoice = "auto",
    threads: int | None = None,
) -> Model:
    """Loads `MODELS/NAME`: the newest version unless one is given."""
    bundle = open_bundle(Path(path), None if version is None else str(version))
    return Model(bundle, open_session(bundle, device, precision, threads))
