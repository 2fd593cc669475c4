"""The record that says all that the service, the commands and `Model` know of a route."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from ..core.items import Inputs
from ..core.record import Record
from ..io.options import Reading
from ..runtime.plan import Plan
from .answers import Answers
from .task import Reader


def as_whole(given: object) -> object:
    """In JSON, 24.0 is a whole number. True is not one."""
    if isinstance(given, bool):
        raise ValueError("it takes a whole number")
    return int(given) if isinstance(given, float) and given.is_integer() else given


Whole = BeforeValidator(as_whole)
Count = Annotated[int, Field(ge=1), Whole]


class Options(Record):
    """The options that every route has. Each field of a subclass is a field of its requests."""

    truncate: bool = Field(True, description="False refuses an item longer than the model reads.")
    on_error: Literal["fail", "skip"] = Field(
        "fail", description="With skip, an item that cannot be answered does not stop the others."
    )

    @property
    def item_limit(self) -> tuple[int, str] | None:
        """Where an option makes each item costly: the most items in a request, and that option."""
        return None

    def share_flags(self, reading: Reading) -> tuple[Self, Reading]:
        """For a table: these options and its reading flags, each with what the other implies."""
        return self, reading


class AnswerSchema(BaseModel):
    """Describes one entry of a reply, for OpenAPI."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, defer_build=True)

    id: str | int | None = None
    warnings: list[str] = Field([], description="What was done to the input, such as truncation.")


@dataclass(frozen=True)
class Route:
    name: str  # its path, and its method of `Model`
    summary: str
    serves: str  # the kind of model that answers it, as a manifest's `task` names it
    item_fields: tuple[str, ...]  # the fields of a request that may hold its items
    reply_field: str
    options: type[Options]
    answer_schema: type[AnswerSchema]
    # Both take a task that it serves, that task's inputs, and this route's options.
    reply_numbers: Callable[[Any, Inputs[Any], Any], int]  # from shapes alone, before any work
    plan: Callable[[Any, Inputs[Any], Any], Plan[Answers]]
    also_serves: tuple[str, ...] = ()  # other kinds, whose main route is another
    reader: Callable[[Any], Reader] = lambda task: task  # what reads its items, given the task
    command: str = "predict"  # the one that has its options as flags
    evaluation: type[Record] = Record  # the flags of `evaluate` that apply
    plotter: str | None = None  # `module:function` under `routes`, that draws answers to a path
    figure: str | None = None  # likewise: from pieces of answers and some ids to a figure
    totaller: str | None = None  # likewise: it answers pieces, then adds a piece of their sums
