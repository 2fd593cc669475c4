"""Forecasts for each level of the ids: `north/tea` counts in `north/total` and in `total`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError, brief
from ..core.items import Carried, Id, Roster
from ..core.seasons import calendar_season
from ..core.windows import Windows
from ..routes.answers import Answers
from .answers import Forecasts
from .options import ForecastOptions
from .quantiles import pool_errors, sum_over_horizon

TOTAL = "total"
CHANGES = 36  # the newest, which show how much the series move together


@dataclass
class Sum:
    """Of some series whose forecasts start at one time. The last axis is the channels."""

    lines: Floats  # [median + levels + mean + deviation, horizon]
    changes: Floats  # [CHANGES]
    sizes: Floats  # []: the root mean square of each series' own changes
    negatives: Floats  # []: the series with a forecast below zero

    def add(self, other: "Sum") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


def with_totals(
    answer: Callable[[ForecastOptions], Iterator[Answers]], options: ForecastOptions
) -> Iterator[Answers]:
    """The pieces that `answer` gives, with their means, and then a piece with their totals."""
    options, totals = options.model_copy(update={"mean": True}), Totals()
    for answers in answer(options):
        roster = answers.roster
        ids = roster.ids or [None] * roster.count
        # Text throughout, so that the column has one type.
        roster.ids = [str(n if id is None else id) for n, id in enumerate(ids, roster.first + 1)]
        for group in cast(list[Forecasts], answers.groups):
            totals.add(group)
        yield answers
    if totals.sums:
        yield totals.answers(options)


def totals_of(id: Id) -> list[str]:
    *levels, last = str(id).split("/")
    if last == TOTAL:
        raise InputError(f"The series {brief(id)} has the name of a total. Remove or rename it.")
    return ["/".join([*levels[:depth], TOTAL]) for depth in range(len(levels) + 1)]


def newest_changes(windows: Windows) -> Floats:
    """[windows, CHANGES, channels]: over a season, which would look like moving together."""
    panel, season = windows.panel, calendar_season(windows.panel) or 1
    lags = np.where(windows.lengths >= 2 * season, season, 1)[:, None]
    rows = windows.origins[:, None] + np.arange(-CHANGES, 0)
    changes = panel.values[rows.clip(0)] - panel.values[(rows - lags).clip(0)]
    return np.nan_to_num(np.where((rows - lags >= windows.starts[:, None])[..., None], changes, 0))


class Totals:
    """Running sums, so that memory grows with the totals and not with the series."""

    def __init__(self) -> None:
        # By the times of the steps, and then by name.
        self.sums: dict[tuple[float, ...], dict[str, Sum]] = {}
        self.latest: Windows | None = None  # a window whose forecast starts last
        self.latest_times: tuple[float, ...] = ()
        self.id_parts: dict[str, list[object]] = {}  # of one of each total's series

    def add(self, group: Forecasts) -> None:
        windows, horizon = group.windows, group.values.shape[2]
        self.check_alike(windows)
        assert group.moments is not None
        lines, changes = np.hstack([group.values, group.moments]), newest_changes(windows)
        negatives = np.asarray((lines < 0).any(axis=(1, 2)), np.float64)
        parts = lines, changes, np.sqrt(np.square(changes).mean(1)), negatives
        times, cases = np.arange(horizon)[None], np.zeros(len(windows), np.int64)
        if following := windows.following(horizon):
            times, cases = following.times.ticks.reshape(-1, horizon), following.which
        members: dict[tuple[int, str], list[int]] = {}
        for index, case in enumerate(cases.tolist()):
            for name in totals_of(windows.id(index)):
                members.setdefault((case, name), []).append(index)
        carried = windows.roster.carried
        for (case, name), indices in members.items():
            if carried and name not in self.id_parts:
                place = windows.places[indices[0]]
                self.id_parts[name] = [part[place].as_py() for part in carried.id_parts.values()]
            steps = tuple(times[case].tolist())
            merge(self.sums.setdefault(steps, {}), name, Sum(*(p[indices].sum(0) for p in parts)))
            if steps > self.latest_times:
                self.latest, self.latest_times = windows.take(np.array(indices[:1])), steps

    def check_alike(self, windows: Windows) -> None:
        first, panel = (self.latest or windows).panel, windows.panel
        kinds = {(p.frequency, p.names, p.values.shape[1]) for p in (first, panel)}
        if len(kinds) > 1:
            raise InputError(
                f"Series {brief(windows.id(0))} has another frequency or other channels than the "
                "first, so they cannot be added up. Leave out --totals, or split the table."
            )

    def answers(self, options: ForecastOptions) -> Answers:
        """The totals cover the steps of the forecasts that start last."""
        assert self.latest
        totals, partial = dict[str, Sum](), set[str]()
        for steps, sums in self.sums.items():
            _, own, shared = np.intersect1d(steps, self.latest_times, return_indices=True)
            if len(shared) < len(steps):
                partial.update(sums)
            for name, each in sums.items() if len(shared) else ():
                lines = np.zeros_like(each.lines)
                lines[:, shared] = each.lines[:, own]
                merge(totals, name, replace(each, lines=lines))
        names = sorted(totals, key=lambda name: (-name.count("/"), name))
        roster, places = (
            Roster(len(names), names, carried=self.carried(names)),
            np.arange(len(names)),
        )
        windows = replace(self.latest.take(0 * places), roster=roster, places=places)
        message = "Some of its series end earlier, and count only as far as their forecasts reach."
        windows.warn("partial total", np.array([name in partial for name in names]), message)
        lines = combined([totals[name] for name in names], options)
        return Answers(roster, [Forecasts.of(windows, lines, options, None)])

    def carried(self, names: list[str]) -> Carried | None:
        """A total has the parts of the id that its series share. Its other cells are empty."""
        import pyarrow as pa

        if not (own := self.latest and self.latest.roster.carried):
            return None
        parts = {}
        for level, (column, cells) in enumerate(own.id_parts.items()):
            shared = [self.id_parts[n][level] if level < n.count("/") else None for n in names]
            parts[column] = pa.array(shared, cells.type)
        kept = {column: pa.nulls(len(names), cells.type) for column, cells in own.kept.items()}
        return Carried(kept, parts)


def merge(sums: dict[str, Sum], name: str, more: Sum) -> None:
    if name in sums:
        sums[name].add(more)
    else:
        sums[name] = more


def combined(sums: list[Sum], options: ForecastOptions) -> Floats:
    """As a task's `quantiles` gives them. The points and the means are plain sums."""
    lines, changes, sizes, negatives = map(
        np.stack, zip(*(vars(s).values() for s in sums), strict=True)
    )
    together = np.sqrt(np.square(changes).mean(1))
    kept = np.where(sizes > 0, together / np.maximum(sizes, 1e-300), 1).clip(max=1)[:, None, None]
    positive: Array = negatives[:, None, None] == 0
    levels = (0.5, *options.levels)
    found = pool_errors(lines, levels, kept, positive)
    if options.total:
        found = np.concatenate([found, sum_over_horizon(found, levels, positive)], axis=2)
    found[:, 0, : lines.shape[2]] = lines[:, 0]
    return found
