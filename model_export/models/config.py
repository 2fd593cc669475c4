"""The typed settings of the one encoder."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from seqserve.record import Record

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]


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
    relative_buckets: PositiveInt = 32
    relative_distance: PositiveInt = 128

    # One entry a layer, from the first. A token sees window / 2 tokens on each side; 0 is dense.
    windows: tuple[NonNegativeInt, ...] = ()
    global_tokens: NonNegativeInt = 0  # the first tokens see, and are seen by, every token
    channel_attention: bool = False  # each layer also attends across the rows of one series

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.head_width is None and self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads {self.heads}")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head width, not {self.head_size}")
        if len(self.windows) > self.layers:
            raise ValueError(f"{len(self.windows)} windows were given for {self.layers} layers")
        return self

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    def window(self, layer: int) -> int:
        return self.windows[layer] if layer < len(self.windows) else 0
