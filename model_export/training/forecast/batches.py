"""Batches of windows from a user's series, framed by the graph's own operators."""

import math
from dataclasses import replace

import numpy as np

from seqserve.core.arrays import Array, Floats, Tensors
from seqserve.core.panel import Panel
from seqserve.core.windows import Windows
from seqserve.forecaster.covariates import panel_days, step_gaps
from seqserve.forecaster.split import Cuts
from seqserve.forecaster.trained import ForecasterContract, static_inputs

from ...graph.framing.forecaster import ForecasterFraming
from ..batching import as_batch, in_groups
from .objective import ForecastObjective, in_graph_units, labelled
from .windows import Part, TrainingWindows, error_scales, with_blank

VALIDATION_VALUES = 2_000_000  # steps of all validation windows together
VALIDATION_ROWS = 4000
FEWEST_BATCHES, MOST_WINDOWS = 10, 16_000  # in an epoch; a larger file is sampled
SHORTENED = 0.1  # the share of windows that lose their start, their end, or their calendar
MAX_WEIGHT = 2.0  # a short window has a large unit, and would drown the others


class FileObjective(ForecastObjective):
    """Windows of a user's series. A row is one channel; mixed channels stay together."""

    def __init__(
        self, contract: ForecasterContract, panel: Panel, cuts: Cuts, batch_size: int
    ) -> None:
        assert contract.season
        self.contract, self.season = contract, contract.season
        self.framing = ForecasterFraming(contract)
        context, horizon = contract.context, contract.horizon
        self.windows = windows = TrainingWindows(panel, cuts, context, horizon)
        scaled = replace(panel, values=contract.scaled(panel.values))
        self.scales = error_scales(scaled, cuts.train, self.season)
        self.covariates = with_blank(covariate_columns(contract, panel))
        self.days = with_blank(panel_days(panel))
        if contract.static:
            self.static = static_inputs(
                contract, Windows.newest(panel, cuts.validation, len(panel.values))
            )
        self.chances = origin_chances(windows).cumsum()
        self.channels = windows.channels
        self.values = len(windows.training.origins) * self.channels
        self.together = self.channels if contract.mixed else 1
        self.size = math.ceil(batch_size / self.together)  # windows in a batch
        self.batch_rows = self.size * self.together
        drawn = min(self.count(windows.training), MOST_WINDOWS / self.together)
        self.steps_per_epoch = max(FEWEST_BATCHES, math.ceil(drawn / self.size))

        rows = min(VALIDATION_ROWS, VALIDATION_VALUES // (context + horizon) + 1)
        count = self.count(windows.validation)
        wanted = min(count, rows // self.together + 1)
        chosen = np.random.default_rng(0).choice(count, wanted, replace=False)
        groups = in_groups(chosen, 2 * self.size)
        self.validation = [as_batch(self.arrays(windows.validation, group)) for group in groups]

    def count(self, part: Part) -> int:
        return int(len(part.origins) * self.channels // self.together)

    def draw(self, rng: np.random.Generator) -> Tensors:
        part = self.windows.training
        origins = self.chances.searchsorted(self.chances[-1] * rng.random(self.size))
        each = self.channels // self.together
        arrays = self.arrays(part, origins * each + rng.integers(each, size=self.size), rng)
        return arrays | {"weight": arrays["weight"].clip(max=MAX_WEIGHT)}

    def arrays(self, part: Part, chosen: Array, rng: np.random.Generator | None = None) -> Tensors:
        """With `rng`, some windows are cut down to what a sparing request would hold."""
        contract, windows, context = self.contract, self.windows, self.contract.context
        places = chosen[:, None] * self.together + np.arange(self.together)
        origins, channels = part.origins[places[:, 0] // self.channels], places % self.channels
        rows, series = windows.rows(part, origins), windows.series_of(origins)
        dated = np.ones((len(rows), 1), bool)
        if rng:
            start, end, calendar = rng.random((3, len(rows), 1)) / SHORTENED
            steps = np.arange(-context, windows.horizon)
            rows[steps < -(context ** start.clip(max=1)) - 1] = -1
            if contract.future:
                rows[steps > end * windows.horizon] = -1
            dated = calendar > 1
        past, ahead = rows[:, :context], rows[:, context:]
        values = windows.values[rows[:, :, None], channels[:, None]]
        raw = {"values": values[:, :context], "lengths": np.full(len(rows), context, np.int32)}
        if self.covariates.shape[1]:
            raw["covariates"] = self.covariates[past]
        if contract.static:
            raw["static"] = self.static[series]
        if contract.known:
            raw["future"] = self.covariates[ahead, -len(contract.known) :]
        if contract.calendar:
            raw["days"] = self.days[np.where(dated, ahead, -1)]
        inputs, scaling = self.framing.frame(raw)
        if len(contract.mean) > 1:
            inputs["channels"] = channels.reshape(-1, 1).astype(np.int32)
        if contract.mixed:
            inputs["groups"] = np.arange(len(rows), dtype=np.int32).repeat(self.together)
        actual = contract.scaled(values[:, context:]).mT.reshape(-1, windows.horizon)
        if contract.sparse:
            negative = (values[:, :context] < 0).any(1).reshape(-1, 1)
            inputs["floor"] = in_graph_units(np.where(negative, -np.inf, 0), scaling)
            inputs["unit"] = scaling.unit.astype(np.float32)
        scale = self.scales[series[:, None], channels].reshape(-1, 1)
        return labelled(inputs, actual, scaling, scale)


def origin_chances(windows: TrainingWindows) -> Floats:
    """How often to draw each training origin: later ones more, and each series alike.

    Early origins have less history than any request will, and a long series would drown the rest.
    """
    part = windows.training
    series = windows.series_of(part.origins)
    starts, lengths = windows.starts[series], (part.stops - windows.starts)[series]
    return np.asarray((part.origins - starts) / lengths**2)


def covariate_columns(contract: ForecasterContract, panel: Panel) -> Floats:
    """[rows, columns] of the graph's input `covariates`."""
    columns = [each.numbers(panel.past[each.name]) for each in contract.past]
    if contract.gap:
        columns.append(step_gaps(panel))
    columns += [each.numbers(panel.future[each.name]) for each in contract.future]
    if contract.holidays:
        columns.append(contract.holidays.columns(panel_days(panel)))
    return np.column_stack([np.empty((len(panel.values), 0)), *columns])
