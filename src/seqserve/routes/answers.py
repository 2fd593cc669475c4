"""A route's answers as arrays, and the two forms in which they leave: JSON and a table."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.arrays import Array
from ..core.items import Roster

if TYPE_CHECKING:
    import pyarrow as pa

Answer = dict[str, Any]  # one entry of a reply's list, ready for JSON

SKIP_ADVICE = "To answer the other items, set `on_error` to skip (--on-error skip)."
SAMPLED_ITEMS = 4  # of one request, for confidence and drift


@dataclass(slots=True)
class Observations:
    """What a request's inputs and answers say about the model's health."""

    classes: dict[str, int] = field(default_factory=dict)  # items by predicted label
    judged: int = 0  # items with a novelty score
    novel: int = 0  # those of them that are unlike the training data
    confidence: Sequence[float] = ()  # this and the next: of a few items
    drift: Sequence[float] = ()  # the furthest channel's mean, in training standard deviations


class AnswerGroup(ABC):
    """The answers to one group of items."""

    __slots__ = ()

    @property
    @abstractmethod
    def places(self) -> Array:
        """int64 [items], rising: each one's place in the roster."""

    @abstractmethod
    def records(self, part: slice) -> list[Answer]:
        """JSON for a range of this group's items, without their ids and warnings."""

    @abstractmethod
    def columns(self, *, spelled: bool) -> tuple[int | Array, dict[str, Any]]:
        """The rows that each item has in a table, and the NumPy or Arrow columns after `id`.

        With `spelled`, times are the strings that a JSON reply has.
        """

    def observe(self, seen: Observations) -> None:  # noqa: B027
        """Adds what the metrics count of this group."""


@dataclass(frozen=True, slots=True)
class Answers:
    """The answers to a roster's items. Those with an error are in no group."""

    roster: Roster
    groups: Sequence[AnswerGroup]

    def __len__(self) -> int:
        return self.roster.count

    def records(self, start: int = 0, stop: int | None = None) -> list[Answer]:
        """JSON for the items [start, stop). A skipped item has an `error` for its answer."""
        roster = self.roster
        stop = roster.count if stop is None else min(stop, roster.count)
        if len(self.groups) == 1 and not roster.errors:
            records = self.groups[0].records(slice(start, stop))
        else:
            records = [{}] * (stop - start)
            for group in self.groups:
                part = self._within(group.places, start, stop)
                for place, record in zip(group.places[part], group.records(part), strict=True):
                    records[place - start] = record
        for place, warning in self._warnings(start, stop):
            if place not in roster.errors:
                records[place - start].setdefault("warnings", []).append(warning)
        for place in roster.errors.keys() & range(start, stop) if roster.errors else ():
            records[place - start] = {"error": roster.errors[place]}
        if roster.carried and roster.carried.kept:
            from ..io.writing.carried import kept_records

            kept = zip(kept_records(roster.carried, start, stop), records, strict=True)
            records = [{"kept": cells, **record} for cells, record in kept]
        if roster.ids is None:
            return records
        named = zip(roster.ids[start:stop], records, strict=True)
        return [record if id is None else {"id": id, **record} for id, record in named]

    def _warnings(self, start: int, stop: int) -> Iterator[tuple[int, str]]:
        for notice in self.roster.notices:
            part = self._within(notice.places, start, stop)
            yield from zip(notice.places[part].tolist(), notice.texts[part], strict=True)

    def _within(self, places: Array, start: int, stop: int) -> slice:
        if stop - start == self.roster.count:
            return slice(None)
        return slice(*places.searchsorted([start, stop]).tolist())

    def table(self, *, spelled: bool = False) -> "pa.Table":
        """The rows of the answered items, in order. An item with no id has its number, from 1.

        `spelled` is for text files: times are then the strings that a JSON reply has.
        """
        import pyarrow as pa

        from ..io.arrow import as_arrow, table_of
        from ..io.writing.carried import with_carried

        def rows_of(places: Array, columns: dict[str, Any]) -> pa.Table:
            return table_of({"id": ids.take(as_arrow(places)), **columns})

        ids = id_column(self.roster)
        parts = [group.columns(spelled=spelled) for group in self.groups]
        if len({columns["time"].type for _, columns in parts if "time" in columns}) > 1:
            parts = [group.columns(spelled=True) for group in self.groups]  # times of mixed kinds
        places = [
            group.places.repeat(rows) for group, (rows, _) in zip(self.groups, parts, strict=True)
        ]
        tables = [rows_of(each, columns) for each, (_, columns) in zip(places, parts, strict=True)]
        if not tables:
            return rows_of(np.zeros(0, np.int64), {})
        table, items = tables[0], places[0]
        if len(tables) > 1:
            order = np.argsort(items := np.concatenate(places), kind="stable")
            table = pa.concat_tables(tables, promote_options="default").take(as_arrow(order))
            items = items[order]
        return with_carried(table, self.roster.carried, items) if self.roster.carried else table

    def observations(self) -> Observations:
        seen = Observations()
        for group in self.groups:
            group.observe(seen)
        return seen


def id_column(roster: Roster) -> "pa.Array":
    """An item with no id has its number, from 1."""
    from ..io.arrow import as_arrow, text_array

    numbers = np.arange(roster.first + 1, roster.first + roster.count + 1)
    if roster.ids is None:
        return as_arrow(numbers)
    if set(map(type, roster.ids)) == {int}:
        return as_arrow(np.array(roster.ids))
    named = zip(roster.ids, numbers, strict=True)
    return text_array([str(number if id is None else id) for id, number in named])


class WarningSummary:
    """Warnings and skipped items by kind, for a table, which has no place for them."""

    NAMED = 5  # skipped items that a summary names

    def __init__(self) -> None:
        self._first: dict[str, str] = {}
        self._counts: dict[str, int] = {}
        self._skipped: list[str] = []
        self._skipped_count = 0

    def add(self, answers: Answers) -> None:
        roster = answers.roster
        for notice in roster.notices:
            answered = np.flatnonzero(~np.isin(notice.places, list(roster.errors)))
            if len(answered):
                name = roster.name(int(notice.places[answered[0]]), "item")
                self._first.setdefault(notice.kind, f"{name}: {notice.texts[answered[0]]}")
                self._counts[notice.kind] = self._counts.get(notice.kind, 0) + len(answered)
        self._skipped_count += len(roster.errors)
        room = self.NAMED - len(self._skipped)
        self._skipped += [roster.errors[place] for place in sorted(roster.errors)[:room]]

    def lines(self) -> list[str]:
        lines = [
            f"For {example}" if count == 1 else f"For {count:,} items, such as {example}"
            for example, count in zip(self._first.values(), self._counts.values(), strict=True)
        ]
        if self._skipped:
            more = self._skipped_count - len(self._skipped)
            rest = f" And {more:,} more, which a JSON reply lists." if more else ""
            lines.append(
                f"Skipped {self._skipped_count:,} item(s). {' '.join(self._skipped)}{rest}"
            )
        return lines
