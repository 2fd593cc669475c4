"""A route's answers as arrays, and how they leave: as JSON, as a table or as a data frame."""

import json
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.arrays import Array
from ..core.errors import TooLargeError
from ..core.items import Roster, find_rows
from .options import is_table
from .table import (
    as_arrow,
    cell_bytes,
    mask_nulls,
    restore_type,
    simplify_type,
    table_of,
    text_array,
)

Answer = dict[str, Any]  # one entry of a reply's list, ready for JSON

SKIP_ADVICE = "To answer the other items, set `on_error` to skip (--on-error skip)."
SAMPLED_ITEMS = 4  # of one request, for confidence and drift
SLICE_BYTES = 16 << 20  # of ids, kept cells and warnings in one slice of a table
PIECES_AHEAD = 3  # of a file, that are searched for warnings before its header is written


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
        """Makes JSON for a range of this group's items, without their ids and warnings."""

    @abstractmethod
    def columns(self, *, spelled: bool) -> tuple[int | Array, dict[str, Any]]:
        """Gives the rows that each item has in a table, and the NumPy or Arrow columns.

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
        """Makes JSON for the items [start, stop). A skipped item has an `error` for its answer."""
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
            kept = zip(list_kept_cells(roster.carried.kept, start, stop), records, strict=True)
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
        return find_rows(places, slice(start, stop))

    @property
    def has_warnings(self) -> bool:
        skipped = list(self.roster.errors)
        return any(not np.isin(notice.places, skipped).all() for notice in self.roster.notices)

    def table(self, *, spelled: bool = False) -> pa.Table:
        """Lays out the answered items in order, with a column `warnings` if any has one.

        `spelled` is for text files: times are then the strings that a JSON reply has.
        """
        return pa.concat_tables(self.table_slices(spelled, self.has_warnings))

    def table_slices(
        self, spelled: bool, with_warnings: bool, max_bytes: float = math.inf
    ) -> Iterator[pa.Table]:
        """Yields the table in slices, since each row repeats its item's id and kept cells.

        `max_bytes` is the most that those may come to. The id and the kept columns come before the
        answers, and the id's parts and the warnings after them.
        """
        (body, items), carried = self._answer_rows(spelled), self.roster.carried
        kept, id_parts = (carried.kept, carried.id_parts) if carried else ({}, {})
        repeated = {"id": id_column(self.roster)}
        for name, cells in (kept | id_parts).items():
            while name in (*repeated, *body.column_names) or (with_warnings and name == "warnings"):
                name = f"input_{name}"
            repeated[name] = cells
        sizes = sum(map(cell_bytes, repeated.values()), np.zeros(len(self), np.int64))
        if (size := int(sizes @ np.bincount(items, minlength=len(self)))) > max_bytes:
            raise TooLargeError(
                f"Each row of a table repeats its item's id and kept cells, which would take "
                f"{size:,} bytes. Shorten them, or ask for JSON."
            )
        if with_warnings:
            repeated["warnings"] = self._warning_cells()
            sizes += cell_bytes(repeated["warnings"])
        step = max(1, SLICE_BYTES // (int(sizes.max(initial=0)) + 32))
        for start in range(0, max(1, len(items)), step):
            places = as_arrow(items[start : start + step])
            table = body.slice(start, len(places))
            for number, (name, cells) in enumerate(repeated.items()):
                position = number if number <= len(kept) else table.num_columns
                table = table.add_column(position, name, cells.take(places))
            yield table

    def _answer_rows(self, spelled: bool) -> tuple[pa.Table, Array]:
        """Joins the groups' columns in the items' order. Also gives each row's item."""
        parts = [group.columns(spelled=spelled) for group in self.groups]
        if not parts:
            return table_of({}), np.zeros(0, np.int64)
        kinds = {columns["time"].type for _, columns in parts if "time" in columns}
        if len(kinds) > 1 and all(getattr(kind, "tz", None) for kind in kinds):
            for _, columns in parts:  # a column has one zone
                columns["time"] = columns["time"].cast(pa.timestamp("us", "UTC"))
        elif len(kinds) > 1:
            parts = [group.columns(spelled=True) for group in self.groups]  # times of mixed kinds
        places = [
            group.places.repeat(rows) for group, (rows, _) in zip(self.groups, parts, strict=True)
        ]
        tables = [table_of(columns) for _, columns in parts]
        if len(tables) == 1:
            return tables[0], places[0]
        order = np.argsort(items := np.concatenate(places), kind="stable")
        table = pa.concat_tables(tables, promote_options="default")
        return table.take(as_arrow(order)), items[order]

    def _warning_cells(self) -> pa.Array:
        """Joins each item's warnings as one text, or null."""
        texts = np.full(len(self), "", object)
        for notice in self.roster.notices:
            texts[notice.places] += " " + np.array(notice.texts, object)
        return mask_nulls(text_array(list(map(str.lstrip, texts))), texts != "")

    def observations(self) -> Observations:
        seen = Observations()
        for group in self.groups:
            group.observe(seen)
        return seen


def answer_tables(
    pieces: Iterable[Answers], spelled: bool, max_bytes: float = math.inf
) -> Iterator[pa.Table]:
    """Yields slices of one table for all the pieces.

    A stream that is too long to look through always has the column `warnings`.
    """
    ahead = len(pieces) + 1 if isinstance(pieces, list) else PIECES_AHEAD
    pieces = iter(pieces)
    first = deque(islice(pieces, ahead))
    with_warnings = len(first) == ahead or any(each.has_warnings for each in first)
    for answers in chain((first.popleft() for _ in range(len(first))), pieces):
        yield from answers.table_slices(spelled, with_warnings, max_bytes)


def id_column(roster: Roster) -> pa.Array:
    """Gives the ids in the type that they came in. If there are none, it numbers from 1."""
    kinds = set(map(type, roster.ids or ())) - {type(None)}
    if roster.ids is None or (roster.list_name and not kinds):
        return as_arrow(np.arange(roster.first + 1, roster.first + roster.count + 1))
    ids = np.array(roster.ids, object)
    given = np.not_equal(ids, np.array(None))
    if kinds == {int} and np.abs(ids[given]).max() < 2**63:
        column = as_arrow(np.where(given, ids, 0).astype(np.int64))
    else:
        column = text_array(list(map(str, roster.ids)))
    return restore_type(mask_nulls(column, given), roster.carried and roster.carried.id_type)


def list_kept_cells(kept: dict[str, pa.Array], start: int, stop: int) -> list[dict[str, object]]:
    """Lists the kept cells of the items [start, stop), for JSON."""
    columns = (simplify_type(each[start:stop]) for each in kept.values())
    cells = (
        each.cast(pa.string()) if pa.types.is_temporal(each.type) else each for each in columns
    )
    return list(table_of(dict(zip(kept, cells, strict=True))).to_pylist())


def join_as_frame(tables: Iterable[pa.Table], given: Any) -> Any:
    """Joins the tables, in the library that `given` is from, or in pandas if it is no table."""
    import narwhals

    joined = pa.concat_tables(skip_empty(tables), promote_options="permissive")
    if isinstance(given, pa.Table | pa.RecordBatch):
        return joined
    if is_table(given) and not hasattr(given, "index"):
        library = narwhals.get_native_namespace(narwhals.from_native(given, allow_series=True))
        return narwhals.from_arrow(joined, backend=library).to_native()
    import pandas

    frame = joined.to_pandas()
    for name, column in zip(joined.column_names, joined.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type):  # as floats they lose digits
            frame[name] = pandas.array(column.to_pylist())
    return frame


def skip_empty(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Leaves out the pieces whose items were all skipped. If all are, one empty table is left."""
    filled = filter(len, tables)
    first = next(filled, pa.Table.from_arrays([text_array([])], ["id"]))
    return chain([first], filled)


class WarningSummary:
    """Counts warnings by kind, and skipped items, to be shown beside a table of answers."""

    NAMED = 5  # skipped items that a summary names
    KEY = b"seqserve-warnings"  # in the metadata of an Arrow reply, for `merge`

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

    def encode(self) -> str:
        return json.dumps([self._first, self._counts, self._skipped, self._skipped_count])

    def merge(self, encoded: bytes, reword: Callable[[str], str]) -> None:
        """Adds the summary of a later part of the same table."""
        first, counts, skipped, skipped_count = json.loads(encoded)
        for kind, example in first.items():
            self._first.setdefault(kind, reword(example))
            self._counts[kind] = self._counts.get(kind, 0) + counts[kind]
        self._skipped += map(reword, skipped[: self.NAMED - len(self._skipped)])
        self._skipped_count += skipped_count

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
