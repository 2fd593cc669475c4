"""The settings of the encoder, and of its attention variants."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from seqserve.core.record import Record

from ..graph.graph import Activation

MOST_NEIGHBOURS = 256

Size = Annotated[int, Field(ge=2, le=4096)]


class VariantSettings(Record):
    """The `[encoder.attention]` table. `AnyAttention` lists each kind."""

    scores_positions: ClassVar[bool] = False  # it works with rotary and relative positions


class BigBird(VariantSettings):
    kind: Literal["bigbird"]
    block: Size = 16
    random_blocks: int = Field(2, ge=0, le=32)


class Swin(VariantSettings):
    scores_positions = True
    kind: Literal["swin"]
    window: Size = 32


class Linformer(VariantSettings):
    kind: Literal["linformer"]
    rank: Size = 32


class Performer(VariantSettings):
    kind: Literal["performer"]
    features: Size = 32


class Reformer(VariantSettings):
    kind: Literal["reformer"]
    buckets: int = Field(16, ge=2, le=4096, multiple_of=2)
    chunk: Size = 32


class Adjacency(VariantSettings):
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


class EncoderConfig(Record):
    width: PositiveInt = 64
    heads: PositiveInt = 4
    head_width: PositiveInt | None = None  # width / heads unless set
    ff_width: PositiveInt = 256
    layers: PositiveInt = 2
    activation: Activation = "gelu"
    bias: bool = True
    score_scale: PositiveFloat | None = None  # 1 / sqrt(head width) unless set
    dropout: float = Field(0.1, ge=0, lt=1)

    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["pre", "post"] = "pre"
    norm_eps: PositiveFloat = 1e-5

    positions: Literal["sinusoidal", "learned", "rotary", "relative", "none"] = "sinusoidal"
    max_tokens: PositiveInt = 512  # rows of the position table
    rotary_base: PositiveFloat = 10_000.0
    relative_bias: bool = (
        False  # adds the score bias of "relative" to other positions, as MPNet does
    )
    relative_buckets: PositiveInt = 32
    relative_distance: PositiveInt = 128

    # One entry a layer, from the first. A token sees window / 2 tokens on each side; 0 is dense.
    windows: tuple[NonNegativeInt, ...] = ()
    global_tokens: NonNegativeInt = 0  # the first tokens see, and are seen by, every token
    channel_attention: bool = False  # each layer also attends across the rows of one series

    attention: AnyAttention | None = None  # replaces dense attention in layers with no window
    # One entry a layer, from the first: so many tokens become one before it. 1 leaves them be.
    merges: tuple[Annotated[int, Field(ge=1, le=64)], ...] = ()
    conformer_taps: int = Field(0, ge=0, le=127)  # above 0, every layer is a Conformer block

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head width, not {self.head_size}")
        for name, entries in {"windows": self.windows, "merges": self.merges}.items():
            if len(entries) > self.layers:
                raise ValueError(f"{len(entries)} {name} were given for {self.layers} layers")
        return self

    @model_validator(mode="after")
    def _check_variants(self) -> Self:
        in_scores = self.positions == "rotary" or self.biased
        if self.attention and in_scores and not self.attention.scores_positions:
            raise ValueError(
                f'{self.attention.kind} attention needs positions = "sinusoidal", "learned" or '
                f'"none", not "{self.positions}"'
            )
        if self.conformer_taps and self.conformer_taps % 2 == 0:
            raise ValueError(f"conformer_taps must be odd, not {self.conformer_taps}")
        if self.conformer_taps and self.channel_attention:
            raise ValueError("a Conformer block has no channel attention")
        return self

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def biased(self) -> bool:
        return self.relative_bias or self.positions == "relative"

    @property
    def merged(self) -> int:
        """The input tokens that one token of the last layer stands for."""
        return math.prod(self.merges)

    def window(self, layer: int) -> int:
        return self.windows[layer] if layer < len(self.windows) else 0
