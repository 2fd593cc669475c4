"""What a user may say about a data file."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

from pydantic import PositiveInt

from ..data.record import Record

if TYPE_CHECKING:
    from pandas import DataFrame

Source: TypeAlias = Union[Path, bytes, "DataFrame"]


class Reading(Record):
    """Flags of `train`, `evaluate` and `predict`, or the query string of a `text/csv` request.

    What is left out is inferred, or taken from the model.
    """

    # Columns
    id: str | None = None
    time: str | None = None
    target: tuple[str, ...] = ()
    future: tuple[str, ...] = ()
    label: str | None = None
    text: str | None = None
    pair: str | None = None

    # Time
    frequency: str | None = None  # a pandas alias, such as "h", "B" or "ME"
    date_format: str | None = None  # as for strptime
    time_zone: str | None = None  # of times that state no offset
    season: PositiveInt | None = None  # steps in one cycle

    # Cutting the file into items
    horizon: PositiveInt | None = None
    window: PositiveInt | None = None  # steps in each piece of a recording, for a classifier
    stride: PositiveInt | None = None
    split: str | None = None
    scaled: bool = False
