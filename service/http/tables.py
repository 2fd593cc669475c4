"""A `text/csv` body: the options that say how to read it, and its items as they were read."""

from itertools import islice
from typing import Any

import numpy as np
from pydantic import Field

from seqserve.routes.forecast.history import History
from seqserve.routes.task import Options, Task
from seqserve.tables.options import Reading

from ..process.settings import MAX_ECHOED_ITEMS
from .schemas import Body

ECHOED_STEPS = 2000  # the newest, of a series to forecast


class TableQuery(Body):
    id: str | None = Field(None, description="The column that tells items apart.")
    time: str | None = Field(None, description="The column of times.")
    target: tuple[str, ...] = Field((), description="The columns to forecast.")
    future: tuple[str, ...] = Field((), description="Covariates that are known in advance.")
    label: str | None = Field(None, description="A column of labels, which is left out.")
    text: str | None = Field(None, description="The column of texts.")
    pair: str | None = Field(None, description="The column of second sentences.")
    frequency: str | None = Field(None, description="A pandas alias, such as h, B or ME.")
    date_format: str | None = Field(None, description="As for strptime, such as %d/%m/%Y.")
    time_zone: str | None = Field(None, description="Of times that state no offset.")
    window: int | None = Field(None, ge=1, description="Steps in each piece of a recording.")
    stride: int | None = Field(None, ge=1, description="Steps from one piece to the next.")
    echo: int = Field(
        0, ge=0, le=MAX_ECHOED_ITEMS, description="Return this many items as they were read."
    )


def read_table(
    body: bytes, task: Task, query: TableQuery, options: Options, most: int
) -> list[object]:
    reading = Reading(**query.model_dump(exclude={"echo"}), horizon=options.horizon)
    return list(islice(task.read_items(body, reading), most))


def as_read(item: object) -> object:
    """An item in the form of a JSON request. The encoder writes NaN as null."""
    if isinstance(item, History):
        recent = item.window(max(0, len(item) - ECHOED_STEPS), len(item), 0)
        shown: dict[str, Any] = {"values": recent.targets.tolist()}
        return shown | ({"timestamps": recent.times.labels(days=True)} if recent.times else {})
    if isinstance(item, dict) and isinstance(item.get("values"), np.ndarray):
        return {"values": item["values"].tolist()}
    return item
