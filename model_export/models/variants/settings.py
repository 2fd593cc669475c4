"""The `[encoder.attention]` table. A new variant is a module here and an entry in this file."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, field_validator

from seqserve.data.record import Record

MOST_NEIGHBOURS = 256

Size = Annotated[int, Field(ge=2, le=4096)]


class Settings(Record):
    module: ClassVar[str]  # the `Variant` that these settings shape
    scores_positions: ClassVar[bool] = False  # it works with rotary and relative positions


class BigBird(Settings):
    module = "bigbird:BigBirdAttention"
    kind: Literal["bigbird"]
    block: Size = 16
    random_blocks: int = Field(2, ge=0, le=32)


class Swin(Settings):
    module = "swin:SwinAttention"
    scores_positions = True
    kind: Literal["swin"]
    window: Size = 32


class Linformer(Settings):
    module = "linformer:LinformerAttention"
    kind: Literal["linformer"]
    rank: Size = 32


class Performer(Settings):
    module = "performer:PerformerAttention"
    kind: Literal["performer"]
    features: Size = 32


class Reformer(Settings):
    module = "reformer:ReformerAttention"
    kind: Literal["reformer"]
    buckets: int = Field(16, ge=2, le=4096, multiple_of=2)
    chunk: Size = 32


class Adjacency(Settings):
    module = "adjacency:AdjacencyAttention"
    kind: Literal["graph"]
    neighbours: tuple[tuple[NonNegativeInt, ...], ...] = Field(min_length=1)

    @field_validator("neighbours")
    @classmethod
    def _check_nodes(cls, lists: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        for node, others in enumerate(lists):
            if max(others, default=0) >= len(lists):
                raise ValueError(
                    f"node {node} lists {max(others)}, and the nodes are 0 to {len(lists) - 1}"
                )
            if len(others) > MOST_NEIGHBOURS:
                raise ValueError(f"node {node} has more than {MOST_NEIGHBOURS} neighbours")
        return lists


AnyAttention = Annotated[
    BigBird | Swin | Linformer | Performer | Reformer | Adjacency, Field(discriminator="kind")
]
