"""What a model has learned, by its stored digests, and the rows on which comparing it is fair."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple, cast

import numpy as np

from ..core.arrays import Array
from ..core.console import progress
from ..core.errors import InputError, quote_value
from ..core.items import Corpus, Examples
from ..core.panel import Panel
from ..forecaster.spec import Backtesting, ForecasterSpec
from ..forecaster.task import ForecastTask
from ..io.options import Reading, Source
from ..io.recordings import Sequences
from ..io.series import Dataset
from ..pipeline import Pipeline
from ..runtime.bundle import DIGEST, LEARNED, Bundle, read_learned
from .backtest import (
    Backtest,
    Spans,
    choose_test_spans,
    digest_runs,
    find_learned_ends,
    plan_backtest,
    read_test_data,
)
from .items import read_items
from .scoring import Holdout

MOST_DIGESTS = 100_000  # a larger table keeps a sample, and the end of each series
OVERLAP = "{} trained on these rows, which flatters the scores. {}"
UNKNOWN = "It cannot be told whether {} trained on these rows."


class SharedRows(NamedTuple):
    """The same rows for each model of a comparison."""

    holdouts: Sequence[Holdout]
    notes: list[str]  # on which models may have trained on them
    trained_on: list[str]  # the models that are known to have


def digest_items(items: Examples) -> Array:
    """Digests texts and series as a holdout has them. An id or a label changes nothing."""
    if isinstance(items, Sequences):
        contents = map(encode_values, items.arrays)
    else:
        contents = map(encode_text, *cast(Corpus, items).columns.values())
    found = (blake2b(each, digest_size=DIGEST.itemsize).digest() for each in contents)
    return np.frombuffer(b"".join(found), DIGEST)


def encode_values(values: Array) -> bytes:
    """Uses single precision, so that a trip through CSV changes nothing."""
    with np.errstate(over="ignore"):
        return bytes(np.nan_to_num(values.astype("<f4") + 0).tobytes())


def encode_text(text: str, pair: str = "") -> bytes:
    return f"{text.strip()}\0{pair.strip()}".encode()


def find_unlearned_items(items: Examples, bundle: Bundle, learned: Array | None) -> Array:
    """Finds the places of the items that are neither in a bundle's digests nor in `learned`."""
    if bundle.manifest.training and LEARNED not in bundle.manifest.checksums:
        return np.arange(0)  # it may have learned any of them
    if known := [each for each in (read_learned(bundle), learned) if each is not None]:
        return np.flatnonzero(~np.isin(digest_items(items), np.concatenate(known)))
    return np.arange(len(items))


def read_shared_items(
    models: Mapping[str, Pipeline], source: Source, reading: Reading
) -> SharedRows:
    """Reads the items that no model trained on, or if there are none, all of them."""
    found = {name: read_items(model.task, source, reading) for name, model in models.items()}
    multi_label = {n: bool(getattr(m.task.contract, "thresholds", ())) for n, m in models.items()}
    first, used, unknown = next(iter(models)), {}, []
    for name, model in models.items():
        if multi_label[name] != multi_label[first]:
            raise InputError(
                f"Only one of {first} and {name} gives an item several labels. "
                "Compare models of one kind."
            )
        if not np.array_equal(found[name].items.ids, found[first].items.ids):
            raise InputError(
                f"{first} and {name} cut the table into different items. "
                "Give all of them the same with --id or --window."
            )
        if (learned := read_learned(model.bundle)) is not None:
            used[name] = np.isin(digest_items(found[name].items), learned)
        if learned is None or model.bundle.manifest.source:
            unknown.append(name)
    count, names = len(found[first].items), [name for name, mask in used.items() if mask.any()]
    kept = np.flatnonzero(~np.any([np.zeros(count, bool), *used.values()], 0))
    notes = [UNKNOWN.format(", ".join(unknown))] if unknown else []
    if not len(kept):
        overlap = OVERLAP.format(", ".join(names), "Compare on items that none has seen.")
        return SharedRows(list(found.values()), [overlap, *notes], names)
    if names:
        left_out = f"Left out {count - len(kept):,} item(s) that {' or '.join(names)} trained on."
        notes.insert(0, left_out)
    return SharedRows([each.take(kept) for each in found.values()], notes, [])


def digest_steps(panel: Panel) -> Array:
    """Digests a training table, so that `find_learned_ends` recognises any stretch of it."""
    digests, rows = digest_runs(panel)
    is_last = np.diff(panel.offsets.searchsorted(rows, "right"), append=len(panel) + 1) > 0
    return np.asarray(digests[is_last | (digests % (len(rows) // MOST_DIGESTS + 1) == 0)])


def keep_unlearned_steps(backtest: Backtest, model: Pipeline, learned: Array | None) -> Backtest:
    """Narrows a backtest to the steps after those that a model, or `learned`, recognises."""
    panel, spans, seen = backtest.panel, backtest.spans, cast(ForecastTask, model.task).spec.seen
    ends = find_learned_ends(panel, read_learned(model.bundle), seen)
    starts = np.max([spans.starts, ends, find_learned_ends(panel, learned, None)], 0)
    return replace(backtest, spans=replace(spans, starts=np.minimum(starts, spans.stops)))


def read_shared_backtest(
    models: Mapping[str, Pipeline], source: Source, reading: Reading, asked: Backtesting
) -> SharedRows:
    """Reads a backtest with the same origins, targets and MASE denominators for each forecaster.

    The first trained model says what the columns are for. Each reads its own covariates.
    """
    specs = {name: cast(ForecastTask, model.task).spec for name, model in models.items()}
    trained = [spec for spec in specs.values() if spec.columns] or list(specs.values())
    dataset = read_test_data(source, reading, asked, trained[0])
    progress.print(dataset.describe())
    panel, panels, ends = dataset.panel, {}, {}
    for name, spec in specs.items():
        panels[name] = read_own_panel(dataset, source, reading, asked, spec, trained[0])
        check_same_targets(name, panels[name], panel)
        ends[name] = find_learned_ends(panel, read_learned(models[name].bundle), spec.seen)

    shortest, notes = min(spec.horizon for spec in trained), []
    spans, horizon = choose_unlearned_spans(panel, asked, shortest, np.max([*ends.values()], 0))
    if asked.test is None and horizon < shortest:
        notes.append(f"Only {horizon} step(s) are new to every model, so that is the horizon.")
        shortest = horizon
    shared = replace(
        trained[0],
        context=min(spec.context for spec in specs.values()),
        horizon=shortest,
        backtest_forecasts=min(spec.backtest_forecasts for spec in specs.values()),
    )
    common = plan_backtest(dataset, reading, asked, shared, spans)
    series, origins = common.windows.series, common.windows.origins
    used = [name for name, rows in ends.items() if (origins < rows[series]).any()]
    unknown = [name for name, rows in ends.items() if (rows == panel.starts).all()]
    if clean := [name for name in ends if name not in (*used, *unknown)]:
        notes.append(f"The rows come after those that {', '.join(clean)} trained on.")
    if used:
        advice = "Train with --split, or compare on newer rows."
        notes.append(OVERLAP.format(", ".join(used), advice))
    if unknown:
        notes.append(UNKNOWN.format(", ".join(unknown)))
    backtests = [common.for_model(panels[name], spec.context) for name, spec in specs.items()]
    return SharedRows(backtests, [*common.notes, *notes], used)


def read_own_panel(
    lead: Dataset,
    source: Source,
    reading: Reading,
    asked: Backtesting,
    spec: ForecasterSpec,
    lead_spec: ForecasterSpec,
) -> Panel:
    """Reads the lead model's series and targets, with the covariates that `spec` names."""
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
            f"{name} forecasts {quote_value(panel.names)} in steps of {panel.frequency}, and "
            f"another model {quote_value(lead.names)} in steps of {lead.frequency}. "
            "Compare models that forecast the same columns."
        )


def choose_unlearned_spans(
    panel: Panel, asked: Backtesting, horizon: int, ends: Array
) -> tuple[Spans, int]:
    """Chooses the rows after the learned `ends`, and a horizon that fits in them.

    With a split, or with no such rows, it takes those that `evaluate` would.
    """
    usual = choose_test_spans(panel, asked.split, asked.horizon or horizon, panel.starts)
    starts = np.minimum(np.where(ends > panel.starts, ends, usual.starts), usual.stops)
    longest = int((usual.stops - starts).max())
    if asked.split or (ends == panel.starts).all() or longest < (asked.horizon or 1):
        return usual, horizon
    return Spans(starts, starts, usual.stops), asked.horizon or min(horizon, longest)
