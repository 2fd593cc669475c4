"""The one loop over a request's list, which reads each item's id and notes its error."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ..core.errors import InputError, brief
from ..core.items import Id, Roster

Parsed = TypeVar("Parsed")


def parse_items(
    items: Sequence[object], roster: Roster, parse: Callable[[object], Parsed]
) -> Iterator[tuple[int, Parsed]]:
    """The place and the result of each item that `parse` accepts."""
    ids: list[Id] = [None] * len(items)
    for place, item in enumerate(items):
        try:
            if type(item) is not list and isinstance(item, dict | Mapping) and "id" in item:
                ids[place] = parse_id(item["id"])
                roster.ids = ids
            parsed = parse(item)
        except InputError as error:
            roster.refuse(place, str(error))
        else:
            yield place, parsed


def parse_id(given: object) -> Id:
    given = given.item() if isinstance(given, np.generic) else given
    if given is None or type(given) is str or (type(given) is int and abs(given) < 2**63):
        return given
    raise InputError(f"`id` is {brief(given)}. It takes a string or a whole number.")
