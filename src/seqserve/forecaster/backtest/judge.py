"""Backtests of several forecasters: the same origins, targets and MASE denominators for each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ...core.console import progress
from ...core.errors import InputError, brief
from ...core.panel import Panel
from ...core.windows import Windows, last_origins
from ...io.options import Reading, Source
from ...io.series.reading import Dataset
from ...routes.assessment import Entrant, flattered, unknown_training
from ..options import Backtesting
from ..spec import Forecaster, ForecasterSpec
from ..split import TrainedRows, fingerprint
from .assessment import BacktestAssessment
from .parts import backtest_of, read_test_data, test_spans
from .rolling import Backtest, Spans

assess = BacktestAssessment


def read_shared(
    entrants: Sequence[Entrant], source: Source, reading: Reading, asked: Backtesting
) -> tuple[list[Backtest], list[str]]:
    """The first trained model says what the columns are for. Each reads its own covariates."""
    specs = {each.name: cast(Forecaster, each.task).spec for each in entrants}
    trained = [spec for spec in specs.values() if spec.columns] or list(specs.values())
    dataset = read_test_data(source, reading, asked, trained[0])
    progress.print(dataset.describe())
    panels = {}
    for name, spec in specs.items():
        panels[name] = own_panel(dataset, source, reading, asked, spec, trained[0])
        check_same_targets(name, panels[name], dataset.panel)

    shared = replace(
        trained[0],
        context=min(spec.context for spec in specs.values()),
        horizon=min(spec.horizon for spec in trained),
        backtest_forecasts=min(spec.backtest_forecasts for spec in specs.values()),
    )
    mark = fingerprint(dataset.panel)
    seen = {n: s.seen for n, s in specs.items() if s.seen and s.seen.fingerprint == mark}
    spans = unseen_spans(dataset.panel, asked, asked.horizon or shared.horizon, list(seen.values()))
    common = backtest_of(dataset, reading, asked, shared, spans)
    backtests = []
    for each in entrants:
        panel, context = panels[each.name], specs[each.name].context
        own = replace(common, panel=panel, context=context, notes=[])
        own.windows = Windows.before(panel, common.windows.series, common.windows.origins, context)
        own.baseline_scores = common.baseline_scores
        backtests.append(own)
    return backtests, [*common.notes, *training_notes(list(specs), seen, common)]


def own_panel(
    lead: Dataset,
    source: Source,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
    lead_spec: ForecasterSpec,
) -> Panel:
    if (spec.columns, spec.frequency) == (lead_spec.columns, lead_spec.frequency):
        return lead.panel
    if not lead.layout.steps:
        own = lead.layout.own
        roles = {"id": ",".join(own.id), "time": ",".join(own.time), "target": own.targets}
        roles |= {} if spec.columns else {"future": own.future}
        reading = reading.model_copy(update={role: name for role, name in roles.items() if name})
    return read_test_data(source, reading, asked, spec).panel


def check_same_targets(name: str, panel: Panel, lead: Panel) -> None:
    alike = np.array_equal(panel.offsets, lead.offsets)
    if not (alike and np.array_equal(panel.values, lead.values, equal_nan=True)):
        raise InputError(
            f"{name} forecasts {brief(panel.names)} in steps of {panel.frequency}, and another "
            f"model {brief(lead.names)} in steps of {lead.frequency}. "
            "Compare models that forecast the same columns."
        )


def unseen_spans(
    panel: Panel, asked: Backtesting, horizon: int, seen: Sequence[TrainedRows]
) -> Spans:
    """From where the last of the models' training ended, of those that left a horizon of rows."""
    steps = int(last_origins(panel)[0])
    leaving = [each for each in seen if steps - each.steps >= horizon and not asked.split]
    parts = [test_spans(panel, asked.split, horizon, each, []) for each in leaving]
    parts = parts or [test_spans(panel, asked.split, horizon, None, [])]
    return Spans(
        np.min([each.trained for each in parts], 0),
        np.max([each.starts for each in parts], 0),
        np.max([each.stops for each in parts], 0),
    )


def training_notes(names: list[str], seen: dict[str, TrainedRows], common: Backtest) -> list[str]:
    # The bundle remembers only the first series, which may be too short to be tested.
    start, stop = common.spans.starts[0], common.spans.stops[0]
    used = [name for name, rows in seen.items() if start < rows.steps and start < stop]
    clean = [name for name, rows in seen.items() if start >= rows.steps]
    unknown = [name for name in names if name not in (*used, *clean)]
    notes = []
    if clean:
        notes.append(f"The rows come after those that {', '.join(clean)} trained on.")
    if used:
        notes.append(f"{flattered(used)} Train with --split, or compare on newer rows.")
    return [*notes, unknown_training(unknown)] if unknown else notes
