"""Forecasts for each level of the ids: `north/tea` counts in `north/total` and in `total`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from tempfile import SpooledTemporaryFile
from typing import IO, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ..core.arrays import Array, Floats
from ..core.errors import InputError, quote_value
from ..core.items import PassthroughColumns, Roster
from ..core.windows import Windows
from ..io.answers import Answers
from .answers import Forecasts
from .quantiles import pool_errors, sum_over_horizon
from .spec import ForecastOptions

TOTAL = "total"
MAX_LEVELS = 12  # of an id; further slashes are part of the last one's name
CHANGES = 36  # the newest, which show how much the series move together
HELD_BYTES = 32 * 2**20  # of forecasts that wait to be added up; more go to a file

COMPARED_STEPS = 16  # the newest, over which a series must equal the sum of others
TOTAL_WORD = (
    r"(?:sub|sous|grand)?-?tota(?:l|ls|le|li|les|ux|al|lt|is)|(?:zwischen|gesamt)?summe|sum|summa"
    r"|suma|soma|som|all|overall|(?:ins)?gesamt|(?:gesamt)?ergebnis|ensemble|razem|ogółem|celkem"
    r"|spolu|összesen|yhteensä|i alt|toplam|jumlah|tổng|ukupno|σύνολο|итого?|всего|всього|разом"
    r"|المجموع|الإجمالي|סה.?כ|कुल|รวม|[合总總総小][计計]|합계|총계|소계"
)
HAS_TOTAL_WORD = re.compile(rf"\b(?:{TOTAL_WORD})\b|[合总總総小][计計]", re.I)
IS_TOTAL_WORD = re.compile(rf"(?:.*/)?\W*(?:(?:grand|sub) )?(?:{TOTAL_WORD})[\W\d]*", re.I)


class Sum(NamedTuple):
    """What adds up over series whose forecasts start at one time. The last axis is the channels."""

    lines: Floats  # [median + levels + mean + deviation, horizon]
    changes: Floats  # [CHANGES]
    sizes: Floats  # []: the root mean square of each series' own changes
    negatives: Floats  # []: the series with a forecast below zero


def add_totals(
    answer: Callable[[ForecastOptions], Iterator[Answers]], options: ForecastOptions
) -> Iterator[Answers]:
    """Yields the pieces that `answer` gives, with their means, and then a piece of their totals."""
    if options.explain:
        raise InputError("`explain` splits the forecasts of series. Ask for `totals` without it.")
    options = options.model_copy(update={"mean": True})
    with SpooledTemporaryFile(HELD_BYTES) as file:
        totals = Totals(file)
        for answers in answer(options):
            roster = answers.roster
            ids = enumerate(roster.ids or [None] * roster.count, roster.first + 1)
            # Text throughout, so that the column has one type.
            roster.ids = [str(number if id is None else id) for number, id in ids]
            roster.carried = roster.carried and replace(roster.carried, id_type=None)
            totals.skipped += [str(roster.ids[place]) for place in roster.errors]
            for group in cast(list[Forecasts], answers.groups):
                totals.add(group)
            yield answers
        if totals.ids and (last := totals.forecast_totals(options)):
            yield last


def list_totals(id: str) -> list[str]:
    """Names the totals in which a series counts."""
    *levels, _ = id.split("/", MAX_LEVELS)
    return ["/".join([*levels[:depth], TOTAL]) for depth in range(len(levels) + 1)]


def count_totals(roster: Roster) -> int:
    return len({name for id in roster.ids or [None] for name in list_totals(str(id))})


def find_given_totals(ids: list[str], values: Floats) -> Array:
    """Marks the series that add up others, as a spreadsheet's totals and subtotals do.

    `values` is [series, steps], in the table's order. A total is looked for among the series whose
    ids differ at one level only, and then in the whole list, until no more are found.
    """
    naming = np.array([bool(HAS_TOTAL_WORD.search(id)) for id in ids], np.int64)
    for index in np.flatnonzero(naming):
        naming[index] += bool(IS_TOTAL_WORD.fullmatch(ids[index]))
    levels, groupings = [id.split("/", MAX_LEVELS) for id in ids], []
    if (depth := max(map(len, levels))) > 1:
        for level in range(depth):
            keys = ["/".join([*each[:level], *each[level + 1 :]]) for each in levels]
            groupings.append(np.unique(keys, return_inverse=True)[1])
    found, count = np.zeros(len(ids), bool), -1
    while count < (count := int(found.sum())):
        for groups in (*groupings, np.zeros(len(ids), np.int64)):
            left = np.flatnonzero(~found)
            left = left[groups[left].argsort(kind="stable")]
            found[left] = mark_sums_of_neighbours(values[left], naming[left], groups[left])
    # Subtotals that stand apart from their parts add up, together, to all the rest.
    apart = ~found & (naming > 0)
    together, rest = (np.nansum(values[each], 0) for each in (apart, ~found & ~apart))
    times = round(together.sum() / rest.sum()) if rest.sum() else 0
    if times and np.abs(together - times * rest).sum() <= 0.01 * np.abs(together).sum():
        found |= apart
    # A row called just "Total" may also count products that the table leaves out.
    rest = np.nansum(values[~found & (naming < 2)], 0)
    return np.asarray(found | ((naming == 2) & ~(values < 0.95 * rest).any(1) & rest.any()))


def mark_sums_of_neighbours(values: Floats, naming: Array, groups: Array) -> Array:
    """Marks each series that is the sum of a run just before or after it, or of its whole group.

    `groups` rise. `naming` is 2 for an id that is a word for a total, 1 for one that holds such a
    word, and else 0. The less the name says, the closer the numbers must agree.
    """
    own, known, places = np.nan_to_num(values), ~np.isnan(values), np.arange(len(values))
    sums = np.pad(own.cumsum(0), ((1, 0), (0, 0)))
    sizes = np.abs(own).sum(1)
    reach = np.pad(sizes.cumsum(), (1, 0))
    firsts, lasts = groups.searchsorted(groups), groups.searchsorted(groups, "right")
    # Smooth series resemble each other by chance, so the allowance follows the unevenness.
    unevenness = np.abs(np.diff(own, 2)).sum(1) if own.shape[1] > 2 else 0 * sizes
    varied = (np.diff(np.sort(np.abs(own)), prepend=0) > 0).sum(1) >= 3
    unnamed = np.where(varied, np.minimum(0.03 * unevenness, 0.005 * sizes) + 1e-7 * sizes, -1)
    allowance = np.where(sizes > 0, np.choose(naming, [unnamed, 0.01 * sizes, 0.05 * sizes]), -1)

    def find_nearest(wanted: Floats) -> Array:
        above = reach.searchsorted(wanted).clip(1, len(values))
        return np.asarray(above - (wanted - reach[above - 1] < reach[above] - wanted))

    before = find_nearest(reach[:-1] - sizes).clip(firsts, places)
    after = find_nearest(reach[1:] + sizes).clip(places + 1, lasts)
    found = np.zeros(len(values), bool)
    runs = (before, places + 1), (places, after), (firsts, places + 1), (places, lasts)
    for starts, stops in (*runs, (firsts, lasts)):  # each includes the series itself
        misses = (np.abs(sums[stops] - sums[starts] - 2 * own) * known).sum(1)
        for index in np.flatnonzero((misses <= allowance) & ~found):
            parts = np.delete(sizes[starts[index] : stops[index]], index - starts[index])
            # A copy of another series is no total, unless its name says so.
            several = parts.sum() - parts.max(initial=0) > 10 * misses[index] + 1e-7 * sizes[index]
            found[index] = several or (naming[index] and misses[index] <= 1e-7 * sizes[index])
    return found


def take_newest_changes(windows: Windows) -> Floats:
    """Takes [windows, CHANGES, channels] over a season, so that a shared one is not counted."""
    panel, season = windows.panel, windows.panel.season or 1
    lags = np.where(windows.lengths >= 2 * season, season, 1)[:, None]
    rows = windows.origins[:, None] + np.arange(-CHANGES, 0)
    changes = panel.values[rows.clip(0)] - panel.values[(rows - lags).clip(0)]
    return np.nan_to_num(np.where((rows - lags >= windows.starts[:, None])[..., None], changes, 0))


def take_newest_values(windows: Windows) -> tuple[Array, Floats]:
    """Takes the times and the values of the newest steps, both [windows, COMPARED_STEPS]."""
    panel, ages = windows.panel, np.arange(-COMPARED_STEPS, 0)
    wanted = windows.origins[:, None] + ages
    rows = np.maximum(wanted, panel.starts[windows.series, None])
    times = ages + 0 * rows if panel.times is None else panel.times.ticks[rows]
    return times, np.where(rows == wanted, panel.values[rows].sum(2), np.nan)


class Totals:
    """Collects forecasts, and adds them up once it is known which series are totals already."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file  # for each group: its cases, their times, and the fields of `Sum`
        self.ids: list[str] = []
        self.numbers: list[Array] = []  # each group's places in the whole table
        self.histories: list[tuple[Array, Floats]] = []
        self.skipped: list[str] = []
        self.latest: Windows | None = None  # a window whose forecast starts last
        self.latest_times: tuple[float, ...] = ()
        self.id_parts: dict[str, list[object]] = {}  # of one of each total's series

    def add(self, group: Forecasts) -> None:
        windows, horizon = group.windows, group.values.shape[2]
        panels = (self.latest or windows).panel, windows.panel
        if len({(each.frequency, each.names, each.values.shape[1]) for each in panels}) > 1:
            raise InputError(
                f"Series {quote_value(windows.id(0))} has another frequency or other channels than "
                "the first, so they cannot be added up. Leave out --totals, or split the table."
            )
        assert group.moments is not None
        lines, changes = np.hstack([group.values, group.moments]), take_newest_changes(windows)
        negatives = np.asarray((lines < 0).any(axis=(1, 2)), np.float64)
        times, cases = np.arange(horizon)[None], np.zeros(len(windows), np.int64)
        if following := windows.continue_times(horizon):
            times, cases = following.times.ticks.reshape(-1, horizon), following.which
        for each in (cases, times, lines, changes, np.sqrt(np.square(changes).mean(1)), negatives):
            np.save(self.file, each)
        last = int(times[cases, 0].argmax())
        if (steps := tuple(times[cases[last]].tolist())) > self.latest_times:
            self.latest, self.latest_times = windows.take(np.array([last])), steps
        ids = [str(windows.id(index)) for index in range(len(windows))]
        self.ids += ids
        self.numbers.append(windows.roster.first + windows.places)
        self.histories.append(take_newest_values(windows))
        if carried := windows.roster.carried:
            placed = zip(ids, windows.places, strict=True)
            members = {name: place for id, place in placed for name in list_totals(id)}
            for name in members.keys() - self.id_parts.keys():
                self.id_parts[name] = [p[members[name]].as_py() for p in carried.id_parts.values()]

    def mark_given_totals(self) -> Array:
        """Marks the series that add up others, over the newest steps of the table."""
        assert self.latest
        steps = np.unique(take_newest_values(self.latest)[0])
        times, values = map(np.concatenate, zip(*self.histories, strict=True))
        slots = steps.searchsorted(times).clip(max=len(steps) - 1)
        shared = (steps[slots] == times) & ~np.isnan(values)
        aligned = np.full((len(values), len(steps)), np.nan)
        aligned[shared.nonzero()[0], slots[shared]] = values[shared]
        order, found = np.concatenate(self.numbers).argsort(), np.zeros(len(values), bool)
        in_order = aligned[order][:, ~np.isnan(aligned).all(0)]
        found[order] = find_given_totals([self.ids[index] for index in order], in_order)
        return found

    def read_sums(self, counted: Array) -> Iterator[tuple[Array, str, Sum]]:
        """Yields the times, the name and the sum of each part of a total."""
        self.file.seek(first := 0)
        for numbers in self.numbers:
            cases, times, *parts = (np.load(self.file) for _ in range(6))
            members: dict[tuple[int, str], list[int]] = {}
            for index in np.flatnonzero(counted[first : first + len(numbers)]).tolist():
                for name in list_totals(self.ids[first + index]):
                    members.setdefault((cases[index], name), []).append(index)
            for (case, name), indices in members.items():
                yield times[case], name, Sum(*(each[indices].sum(0) for each in parts))
            first += len(numbers)

    def forecast_totals(self, options: ForecastOptions) -> Answers | None:
        """Forecasts the totals, over the steps of the forecasts that start last."""
        assert self.latest
        totals, partial, given = dict[str, Sum](), set[str](), self.mark_given_totals()
        # With `per`, the time of a period that has begun lies before the newest steps.
        lately = min(take_newest_values(self.latest)[0][0, -2], self.latest_times[-1])
        for steps, name, each in self.read_sums(~given):
            if steps[-1] < self.latest_times[-1]:
                partial.add(name)
            if steps[-1] >= lately:  # a series that is only late repeats its last step
                own = steps.searchsorted(self.latest_times).clip(max=len(steps) - 1)
                part = each._replace(lines=each.lines[:, own])
                totals[name] = Sum(*map(np.add, totals[name], part)) if name in totals else part
        left_out = [id for id, is_total in zip(self.ids, given, strict=True) if is_total]
        for id in totals.keys() & set(self.ids) - set(left_out):
            raise InputError(
                f"The series {quote_value(id)} has the name of a total, and is not the sum of the "
                "others. Remove or rename it."
            )
        # A table's own row of that name has been answered already.
        names = sorted(totals.keys() - set(left_out), key=lambda name: (-name.count("/"), name))
        if not names:
            return None
        roster = Roster(len(names), names, carried=self.keep_id_parts(names))
        places = np.arange(len(names))
        windows = replace(self.latest.take(0 * places), roster=roster, places=places)
        message = (
            "Some of its series end earlier. One whose forecast comes within two steps of the "
            "total's repeats its last step, and any other counts as discontinued."
        )
        windows.warn("partial total", np.array([name in partial for name in names]), message)
        for ids, why in ((self.skipped, "could not be forecast"), (left_out, "added up others")):
            concerned = {name for id in ids for name in list_totals(id)}
            message = f"It leaves out {len(ids):,} series that {why}: {quote_value(ids)}."
            windows.warn(why, np.array([name in concerned for name in names]), message)
        lines = forecast_sums([totals[name] for name in names], options)
        return Answers(roster, [Forecasts(windows, lines, options, None)])

    def keep_id_parts(self, names: list[str]) -> PassthroughColumns | None:
        """Gives each total the parts of the id that its series share, and empty cells otherwise."""
        if not (own := self.latest and self.latest.roster.carried):
            return None
        parts = {}
        for level, (column, cells) in enumerate(own.id_parts.items()):
            shared = [self.id_parts[n][level] if level < n.count("/") else None for n in names]
            parts[column] = pa.array(shared, cells.type)
        kept = {column: pa.nulls(len(names), cells.type) for column, cells in own.kept.items()}
        return PassthroughColumns(kept, parts)


def forecast_sums(sums: list[Sum], options: ForecastOptions) -> Floats:
    """Gives each sum's lines, as a task's `forecast` does. Only the means are plain sums."""
    lines, changes, sizes, negatives = map(np.stack, zip(*sums, strict=True))
    together = np.sqrt(np.square(changes).mean(1))
    kept = np.where(sizes > 0, together / np.maximum(sizes, 1e-300), 1).clip(max=1)[:, None, None]
    positive: Array = negatives[:, None, None] == 0
    levels = (0.5, *options.levels)
    found = pool_errors(lines, levels, kept, positive)
    if options.total:
        found = np.concatenate([found, sum_over_horizon(found, levels, positive)], axis=2)
    return found
