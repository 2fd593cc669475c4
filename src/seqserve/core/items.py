"""The items of one request, or of one piece of a file, held as columns."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from typing import Any, ClassVar, Generic, Self, TypeVar, cast
from uuid import UUID

import numpy as np

from .arrays import Array
from .errors import InputError, quote_value, stop_if_abandoned

MAX_ID_NUMBER = 10**40  # a UUID as a number has 39 digits

Id = str | int | None
Message = str | Callable[[int], str]  # the same for every item, or made from an item's index
Columnar = TypeVar("Columnar")


@dataclass(frozen=True, slots=True)
class Notice:
    """One kind of warning, and the items that have it."""

    kind: str
    places: Array
    texts: Sequence[str]  # one for each place


@dataclass(frozen=True, slots=True)
class PassthroughColumns:
    """Columns of the caller's table that go back with the answers: Arrow arrays, a cell an item."""

    kept: dict[str, Any]
    id_parts: dict[str, Any]  # where several columns make the id
    id_type: Any = None  # the Arrow type that a lone id column was stored in


@dataclass(slots=True)
class Roster:
    """Every item's id, warnings and error, by its place in the request."""

    count: int
    ids: Sequence[Id] | None = None
    list_name: str | None = None  # the request's field; None for a table
    first: int = 0  # items in earlier pieces of the same table
    notices: list[Notice] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)  # each names its item
    layout: str = ""  # which column of a table was taken for what, for a person to check
    carried: PassthroughColumns | None = None

    def name(self, place: int, noun: str = "Item") -> str:
        """Names an item for a message."""
        id = None if self.ids is None else self.ids[place]
        if self.list_name:
            named = "" if id is None else f" ({quote_value(id)})"
            return f"{self.list_name}[{self.first + place}]{named}"
        return f"{noun} {self.first + place + 1 if id is None else quote_value(id)}"

    def refuse(self, place: int, message: str, noun: str = "Item") -> None:
        """Gives an item an error, unless it has one."""
        self.errors.setdefault(place, f"{self.name(place, noun)}: {message}")

    def cut(self, part: slice) -> "Roster":
        """Gives the ids and warnings of a range of the items, with their places counted from 0."""
        if (count := part.stop - part.start) == self.count:
            return self
        own = Roster(count, self.ids and self.ids[part], self.list_name)
        for notice in self.notices:
            if len(places := notice.places[rows := find_rows(notice.places, part)]):
                own.notices.append(Notice(notice.kind, places - part.start, notice.texts[rows]))
        return own

    def raise_first(self, advice: str = "") -> None:
        if self.errors:
            raise InputError(f"{self.errors[min(self.errors)]} {advice}".rstrip())


def find_rows(places: Array, part: slice) -> slice:
    """Finds which of these rising places lie in a range of their roster."""
    return slice(*places.searchsorted([part.start, part.stop]).tolist())


def take_columns(record: Columnar, indices: Array | slice) -> Columnar:
    """Copies a dataclass, with every field that is an array cut to these indices."""
    given: Any = record
    named = ((each.name, getattr(record, each.name)) for each in fields(given))
    columns = {name: each[indices] for name, each in named if isinstance(each, np.ndarray)}
    return cast(Columnar, replace(given, **columns))


@dataclass(slots=True, kw_only=True)
class Items:
    """Some of a roster's items, all of one shape. Checks are masks over them."""

    noun: ClassVar[str] = "Item"

    roster: Roster
    places: Array  # int64 [items], rising: each one's place in the roster

    def __len__(self) -> int:
        return len(self.places)

    @property
    def shape(self) -> tuple[int, ...]:
        """The steps of all items and their channels, for a kind of item that has steps."""
        return 0, 0

    def id(self, index: int) -> Id:
        return None if self.roster.ids is None else self.roster.ids[self.places[index]]

    def take(self, indices: Array) -> Self:
        return take_columns(self, indices)

    def count_bytes(self) -> int:
        """Estimates the memory that the items hold."""
        return self.places.nbytes

    def to_json(self, index: int) -> object:
        """Gives an item of a table as a request would hold it."""
        raise NotImplementedError

    def warn(self, kind: str, mask: Array | bool, message: Message) -> None:
        """Gives a warning to the items where `mask` is true."""
        if indices := self._where(mask):
            texts = [message] * len(indices) if isinstance(message, str) else map(message, indices)
            self.roster.notices.append(Notice(kind, self.places[indices], list(texts)))

    def refuse(self, mask: Array | bool, message: Message) -> Self:
        """Gives an error to the items where `mask` is true, and returns the others."""
        if not (indices := self._where(mask)):
            return self
        for index in indices:
            text = message if isinstance(message, str) else message(index)
            self.roster.refuse(int(self.places[index]), text, self.noun)
        return self.take(np.delete(np.arange(len(self)), indices))

    def _where(self, mask: Array | bool) -> list[int]:
        if isinstance(mask, np.ndarray):
            return list(mask.nonzero()[0].tolist())
        return list(range(len(self))) if mask else []


@dataclass(slots=True, kw_only=True)
class Texts(Items):
    noun: ClassVar[str] = "Text"

    texts: Array  # [items] of str
    pairs: Array | None = None  # [items] of str; empty where an item has no second text

    @classmethod
    def from_columns(cls, roster: Roster, texts: Array, pairs: Array | None = None) -> Self:
        return cls(roster=roster, places=np.arange(len(texts)), texts=texts, pairs=pairs)

    def refuse_pairs(self, reason: str) -> Self:
        paired = self.pairs is not None and self.pairs != ""
        return self.refuse(paired, f"{reason}. Leave out its `pair`.")

    def count_bytes(self) -> int:
        return sum(map(len, self.texts)) + 64 * len(self)

    def to_json(self, index: int) -> object:
        pair = None if self.pairs is None else self.pairs[index]
        return {"text": self.texts[index], "pair": pair} if pair else self.texts[index]


class Examples(Sequence[Any]):
    """A whole source's items as columns, to train or score on.

    A task's `parse` takes the columns as they are. An index gives one item as a request
    would hold it, as a report or a timing needs.
    """

    ids: Array  # [items] of `Id`
    labels: Array  # [items]: of str, of a tagger's lists of spans, or of None
    id_type: Any  # the Arrow type that the ids were stored in, or None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        return self.take(index) if isinstance(index, slice) else self.to_item(index)

    @property
    def columns(self) -> dict[str, Array]:
        """The texts that a table of answers repeats, by their columns' names."""
        return {}

    def take(self, indices: Array | slice) -> Self:
        return take_columns(self, indices)

    def split(self, most: int) -> Iterator[tuple[int, Self]]:
        """Yields parts of up to `most` items, each after the number of those before it."""
        for first in range(0, len(self), most):
            yield first, self.take(slice(first, first + most))

    @abstractmethod
    def to_item(self, index: int) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class Corpus(Examples):
    """Texts, or pairs of texts, with their labels."""

    texts: Array
    labels: Array
    ids: Array
    rows: Array  # each text's number in its source
    pairs: Array | None = None
    id_type: Any = None
    notes: Sequence[str] = ()  # the columns chosen, and the rows left out

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> Self:
        """Makes a corpus with no labels or ids."""
        column = np.fromiter(texts, object)
        nothing = np.full(len(column), None)
        return cls(column, nothing, nothing, np.arange(1, len(column) + 1))

    @property
    def columns(self) -> dict[str, Array]:
        """The `text`, and the `pair` if there is one."""
        return {"text": self.texts} | ({} if self.pairs is None else {"pair": self.pairs})

    def to_item(self, index: int) -> dict[str, Any]:
        item = {name: column[index] for name, column in self.columns.items()}
        return item if self.ids[index] is None else item | {"id": self.ids[index]}


def list_ids(ids: Array) -> list[Id] | None:
    """Lists a column of ids for a roster: None if no item has one."""
    listed: list[Id] = ids.tolist()
    return None if listed.count(None) == len(listed) else listed


Group = TypeVar("Group", bound=Items, covariant=True)


@dataclass(frozen=True, slots=True)
class Inputs(Generic[Group]):
    """A roster's usable items. Nearly always they have one shape, and so make one group."""

    roster: Roster
    groups: Sequence[Group]


Parsed = TypeVar("Parsed")


def parse_items(
    items: Sequence[object], roster: Roster, parse: Callable[[object], Parsed]
) -> Iterator[tuple[int, Parsed]]:
    """Yields the place and the result of each item that `parse` accepts. Notes ids and errors."""
    ids: list[Id] = [None] * len(items)
    for place, item in enumerate(items):
        stop_if_abandoned()  # an image takes long to decode
        try:
            if type(item) is not list and isinstance(item, (dict, Mapping)) and "id" in item:
                ids[place] = parse_id(item["id"])
                roster.ids = ids
            parsed = parse(item)
        except InputError as error:
            roster.refuse(place, str(error))
        else:
            yield place, parsed


def parse_id(given: object) -> Id:
    if type(given) is str:
        return given
    given = given.item() if isinstance(given, np.generic) else given
    if isinstance(given, UUID | Decimal):
        return str(given)
    if given is None or type(given) is str or (type(given) is int and abs(given) < MAX_ID_NUMBER):
        return given
    raise InputError(f"`id` is {quote_value(given)}. It takes a string or a whole number.")


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise InputError("the text holds half of a surrogate pair. Send valid Unicode.") from None
