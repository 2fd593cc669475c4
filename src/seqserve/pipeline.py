"""From a route's inputs to its answers, on one loaded graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from .core.errors import InputError
from .core.items import Inputs
from .io.answers import SKIP_ADVICE, Answer, Answers
from .io.options import Reading, Source
from .kinds import kind_of, open_task
from .runtime.bundle import Bundle
from .runtime.format1 import frame_graph
from .runtime.plan import Plan, Result, Run, complete
from .runtime.session import Session, measure_budget
from .task import Options, Route


class Pipeline:
    """The steps that the service, the commands and `Model`'s own methods share."""

    def __init__(self, bundle: Bundle, session: Session) -> None:
        self.bundle = bundle
        self.session = session
        self.task = open_task(bundle)
        self.routes = kind_of(bundle).routes
        self.run_graph: Run = session.run
        if bundle.manifest.format_version == 1:
            self.run_graph = frame_graph(self.task.kind, bundle.manifest.contract, session.run)
        if session.device == "cuda":
            samples = self.task.first_rows(self.task.probes())
            session.batch_tokens = measure_budget(self.run_graph, samples)
            self.task.block_tokens = session.batch_tokens

    @property
    def main_route(self) -> Route:
        """The route that `predict` and `evaluate` take."""
        return self.routes[self.task.route]

    def choose_route(self, options: Iterable[str]) -> Route:
        """Gives the main route, unless these options ask an embedder for labels."""
        labelling = "candidate_labels" in options and "classify" in self.routes
        return self.routes["classify"] if labelling else self.main_route

    def route(self, name: str) -> Route:
        if name not in self.routes:
            kind = self.task.serves
            raise InputError(f"{self.bundle.name} is a {kind}. Call `{self.task.route}` instead.")
        return self.routes[name]

    def reply(self, route: Route, records: list[Answer]) -> dict[str, Any]:
        """Makes the body of a JSON reply."""
        reply = {"model": self.bundle.name, "version": self.bundle.version}
        field = route.reply_field
        if not route.bare:
            return reply | {field: records}
        details = [{key: each[key] for key in each if key != field} for each in records]
        answers: dict[str, Any] = {field: [each.get(field) for each in records]}
        return reply | answers | ({"details": details} if any(details) else {})

    def plan(self, route: Route, inputs: Inputs[Any], options: Options) -> Plan[Answers]:
        """Checks the items, and unless `on_error` skips them, raises for the first bad one."""
        plan = route.plan(self.task, inputs, options)
        if options.on_error == "fail":
            inputs.roster.raise_first(SKIP_ADVICE)
        return plan

    def finish(self, plan: Plan[Answers], options: Options) -> Answers:
        """Takes the answers of a finished plan. An item may still fail, if its answer overflows."""
        answers = plan.result()
        if options.on_error == "fail":
            answers.roster.raise_first(SKIP_ADVICE)
        return answers

    def run(self, plan: Plan[Result]) -> Result:
        return complete(self.run_graph, plan, self.task.block_tokens)

    def answer(self, route: Route, inputs: Inputs[Any], options: Options) -> Answers:
        plan = self.plan(route, inputs, options)
        self.run(plan)
        return self.finish(plan, options)

    def answer_pieces(
        self, route: Route, pieces: Iterable[Inputs[Any]], options: Options, totals: bool = False
    ) -> Iterator[Answers]:
        """Answers each piece of inputs in turn. With `totals`, a last piece adds them up."""

        def answer_each(options: Options) -> Iterator[Answers]:
            return (self.answer(route, inputs, options) for inputs in pieces)

        if not totals:
            return answer_each(options)
        if not route.add_totals:
            raise InputError(f"Only forecasts add up. Leave out --totals for `{route.name}`.")
        return route.add_totals(answer_each, options)

    def answer_table(
        self, route: Route, source: Source, reading: Reading, options: Options, totals: bool = False
    ) -> Iterator[Answers]:
        """Answers a table piece by piece, so a file may be larger than memory."""
        options, reading = options.share_flags(reading)
        reader = route.reader(self.task).with_options(options).with_options(reading)
        pieces = reader.read(source, reading)
        pieces = map(require_kept, pieces) if reading.keep else pieces
        return self.answer_pieces(route, pieces, options, totals)


def require_kept(inputs: Inputs[Any]) -> Inputs[Any]:
    if inputs.roster.carried is None:
        raise InputError("--keep copies a table's columns, and this has none. Leave it out.")
    return inputs
