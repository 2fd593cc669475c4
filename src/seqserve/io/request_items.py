"""The one loop over a request's list, which reads each item's id and notes its error."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import TypeVar
from uuid import UUID

import numpy as np

from ..core.errors import InputError, brief, stop_if_abandoned
from ..core.items import Id, Roster

MAX_ID_NUMBER = 10**40  # a UUID as a number has 39 digits

Parsed = TypeVar("Parsed")


def parse_items(
    items: Sequence[object], roster: Roster, parse: Callable[[object], Parsed]
) -> Iterator[tuple[int, Parsed]]:
    """The place and the result of each item that `parse` accepts."""
    ids: list[Id] = [None] * len(items)
    for place, item in enumerate(items):
        stop_if_abandoned()  # an image takes long to decode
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
    if isinstance(given, UUID | Decimal):
        return str(given)
    if given is None or type(given) is str or (type(given) is int and abs(given) < MAX_ID_NUMBER):
        return given
    raise InputError(f"`id` is {brief(given)}. It takes a string or a whole number.")
