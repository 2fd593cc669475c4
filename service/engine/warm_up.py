"""A model's first runs, which fault in its weights and measure its speed."""

from collections.abc import Sequence
from time import perf_counter

from seqserve.model import Model, load

from .scheduler import INLINE_SECONDS, Runner
from .settings import EngineSettings


def warm_up(model: Model, settings: EngineSettings) -> Runner:
    probes = model.task.probes()
    answer(model, probes)
    seconds, tokens = answer(model, probes[:1])
    session, lone_threads = model.session, settings.lone_threads or 0
    has_spare_cores = session.device == "cpu" and lone_threads > (settings.threads or lone_threads)
    if has_spare_cores and any(answer(model, [each])[0] > INLINE_SECONDS for each in probes):
        # ONNX Runtime fixes a session's threads, so this takes a second session.
        folder = model.bundle.folder
        wide = load(folder, device="cpu", precision=session.precision, threads=lone_threads)
        answer(wide, probes[:1])
        return Runner(seconds, tokens, wide.run_graph)
    return Runner(seconds, tokens)


def answer(model: Model, items: Sequence[object]) -> tuple[float, int]:
    """The seconds and the tokens of these items' runs."""
    route = model.routes[model.task.route]
    options = route.options()
    plan = model.plan(route, model.task.parse(items), options)
    start = perf_counter()
    model.run(plan)
    seconds = perf_counter() - start
    model.finish(plan, options).records()
    return seconds, plan.cost
