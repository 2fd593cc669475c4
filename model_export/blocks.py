"""The settings of the encoder, and its blocks in torch. A `Graph` writes the same as nodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar, cast

import torch
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.record import Record

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Pooling = Literal["mean", "max", "mean_max"]
Norm = nn.LayerNorm | nn.RMSNorm

T = TypeVar("T")

# Finite, so that a query with no visible key gets a finite answer. No real token reads that answer.
HIDDEN_SCORE = -1e30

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
    relative_bias: bool = False  # adds "relative"'s score bias to other positions, as in MPNet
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


@dataclass(frozen=True)
class Layout(Generic[T]):
    """Which tokens of a padded batch are real, and which rows belong together.

    Holds tensors in `forward`, and a graph's values in `emit`.
    """

    lengths: T | None = None  # int32 [batch]; padding is on the right. None: there is none
    key_mask: T | None = None  # bool [batch, tokens]; False hides a token from attention
    groups: T | None = None  # int32 [batch]; neighbouring rows with one id are one series


class Heads(NamedTuple):
    number: int
    width: int
    scale: float  # of the scores


def real_tokens(lengths: Tensor, tokens: int) -> Tensor:
    """Marks the tokens that are not padding: bool [batch, tokens]."""
    return torch.arange(tokens, device=lengths.device) < lengths[:, None]


def take_tokens(x: Tensor, positions: Tensor) -> Tensor:
    """Takes the tokens at `positions` [batch, n] from [batch, tokens, ...]."""
    return x[torch.arange(len(x), device=x.device)[:, None], positions.long()]


def pool(x: Tensor, lengths: Tensor, mode: Pooling) -> Tensor:
    """Pools the real tokens of [batch, tokens, width] into [batch, width].

    "mean_max" gives the two side by side.
    """
    if mode == "mean_max":
        return torch.cat([pool(x, lengths, "mean"), pool(x, lengths, "max")], 1)
    padding = ~real_tokens(lengths, x.shape[1])[..., None]
    if mode == "max":
        return x.masked_fill(padding, -torch.inf).amax(1)
    return x.masked_fill(padding, 0.0).sum(1) / lengths[:, None]


def shorten_lengths(lengths: Any, size: int) -> Any:
    """Counts each row's runs of `size` tokens, from a tensor or a graph's value."""
    return (lengths + (size - 1)) // size if size > 1 else lengths


def mark_padding(x: Tensor, lengths: Tensor) -> Tensor | None:
    """Marks the padding as bool [batch, steps], or gives None where there is none."""
    return ~real_tokens(lengths, x.shape[1]) if bool((lengths < x.shape[1]).any()) else None


def fill_padding(x: Tensor, padding: Tensor | None, value: float = 0.0) -> Tensor:
    return x if padding is None else x.masked_fill(padding[..., None], value)


def as_image(x: Tensor) -> Tensor:
    """Views x as [batch, channels, 1, steps] with channels last, which is fastest on a CPU."""
    return x.unsqueeze(1).permute(0, 3, 1, 2)


def from_image(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)  # indexing would copy the gradient


def pool_segments(x: Tensor, lengths: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Pools each run of `size` real tokens into its mean, then its maximum, and counts the runs.

    A size of 1 changes nothing.
    """
    if size == 1:
        return x, lengths
    padding = mark_padding(x, lengths)
    image = as_image(fill_padding(x, padding))
    sums = from_image(functional.avg_pool2d(image, (1, size), ceil_mode=True, divisor_override=1))
    image = as_image(fill_padding(x, padding, -1e30))
    peaks = from_image(functional.max_pool2d(image, (1, size), ceil_mode=True))
    counts = (lengths[:, None] - size * torch.arange(sums.shape[1], device=x.device)).clamp(0, size)
    peaks = fill_padding(peaks, None if padding is None else counts == 0)
    means = sums / counts.clamp(min=1)[..., None]
    return torch.cat([means, peaks], -1), shorten_lengths(lengths, size)


def convolve(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """Convolves [batch, steps, in], with zeros beyond the ends and no transposing."""
    (taps,), (dilation,) = layer.kernel_size, layer.dilation
    padding, spread = (0, taps // 2 * dilation), (1, dilation)
    weight = layer.weight.unsqueeze(2)
    return from_image(functional.conv2d(as_image(x), weight, layer.bias, 1, padding, spread))


def make_rotary_angles(tokens: int, width: int, base: float) -> Tensor:
    """Makes each position's angles: float64 [tokens, width / 2]."""
    rates = base ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.arange(tokens, dtype=torch.float64)[:, None] * rates


def rotate(x: Tensor, base: float) -> Tensor:
    """Turns [batch, heads, tokens, head] by position; feature i pairs with i + head / 2."""
    angles = make_rotary_angles(x.shape[-2], x.shape[-1], base)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def split_heads(x: Tensor, count: int) -> Tensor:
    """Reshapes [batch, tokens, inner] to [batch, heads, tokens, head]."""
    return torch.unflatten(x, -1, (count, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def mix_heads(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor | None, scale: float) -> Tensor:
    """Attends within each head, with `offsets` added to the scores, and joins the heads."""
    return join_heads(functional.scaled_dot_product_attention(q, k, v, offsets, scale=scale))


class PositionTable(nn.Module):
    """A sinusoidal or learned vector added to each token."""

    table: Tensor  # [max_tokens, width]

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        if config.positions == "learned":
            self.table = nn.Parameter(0.02 * torch.randn(config.max_tokens, config.width))
        else:
            angles = make_rotary_angles(config.max_tokens, config.width, 10_000.0)
            waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
            self.register_buffer("table", waves[:, : config.width].float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.table[: x.shape[1]]


class RelativeBias(nn.Module):
    """T5's learned score bias: near distances have a bucket each, far ones share them."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.reach = config.relative_distance
        self.weight = nn.Parameter(torch.zeros(config.relative_buckets, config.heads))

    def by_distance(self) -> Tensor:
        """Tabulates the bias as [heads, 2 * reach + 1], indexed by key - query + reach.

        Farther keys use the ends.
        """
        offsets = torch.arange(-self.reach, self.reach + 1, device=self.weight.device)
        side = len(self.weight) // 2
        exact = side // 2
        distance = offsets.abs()
        growth = torch.log(distance.clamp(min=1) / exact) / math.log(self.reach / exact)
        shared = (exact + (growth * (side - exact)).long()).clamp(max=side - 1)
        return self.weight[torch.where(distance < exact, distance, shared) + side * (offsets > 0)].T

    def forward(self, offsets: Tensor) -> Tensor:
        """Looks up the bias [heads, queries, keys] for key - query [queries, keys]."""
        return self.by_distance()[:, offsets.clamp(-self.reach, self.reach) + self.reach]


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}


def make_norm(config: EncoderConfig) -> Norm:
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.width, eps=config.norm_eps)


class Block(nn.Module):
    """A residual block: x + f(norm(x)) with pre-norm, and norm(x + f(x)) with post-norm."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.norm = make_norm(config)
        self.dropout = nn.Dropout(config.dropout)

    def enter(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.config.norm_position == "pre" else x

    def leave(self, x: Tensor, update: Tensor) -> Tensor:
        x = x + self.dropout(update)
        return cast(Tensor, x if self.config.norm_position == "pre" else self.norm(x))


class FeedForward(Block):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.up = nn.Linear(config.width, config.ff_width, config.bias)
        self.down = nn.Linear(config.ff_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(x, self.down(ACTIVATIONS[self.config.activation](self.up(self.enter(x)))))


class Attention(Block):
    """Self-attention along each row, or cross attention when `memory` is given."""

    def __init__(
        self, config: EncoderConfig, *, window: int = 0, causal: bool = False, rotary: bool = False
    ) -> None:
        super().__init__(config)
        self.window, self.causal, self.rotary = window, causal, rotary
        self.scale: float = config.score_scale or config.head_size**-0.5
        self.heads = Heads(config.heads, config.head_size, self.scale)
        inner = config.heads * config.head_size
        self.query = nn.Linear(config.width, inner, config.bias)
        self.key = nn.Linear(config.width, inner, config.bias)
        self.value = nn.Linear(config.width, inner, config.bias)
        self.out = nn.Linear(inner, config.width, config.bias)

    def forward(
        self,
        x: Tensor,
        layout: Layout[Tensor],
        bias: RelativeBias | None = None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """Attends from x [batch, tokens, width]. `layout` describes the keys: `memory`, or x."""
        q, k, v = self.project(x, memory)
        mixed = mix_heads(q, k, v, self.score_offsets(q, k, layout, bias), self.scale)
        return self.leave(x, self.out(mixed))

    def project(self, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Makes the queries, keys and values, each [batch, heads, tokens, head]."""
        x = self.enter(x)
        source = x if memory is None else memory
        parts = self.query(x), self.key(source), self.value(source)
        q, k, v = (split_heads(each, self.heads.number) for each in parts)
        if self.rotary:
            q, k = rotate(q, self.config.rotary_base), rotate(k, self.config.rotary_base)
        return q, k, v

    def score_offsets(
        self, q: Tensor, k: Tensor, layout: Layout[Tensor], bias: RelativeBias | None
    ) -> Tensor | None:
        """Makes what is added to the scores. It broadcasts to [batch, heads, queries, keys]."""
        keys = torch.arange(k.shape[2], device=q.device)
        queries = torch.arange(q.shape[2], device=q.device)[:, None]
        rules = []
        if layout.lengths is not None and bool((layout.lengths < k.shape[2]).any()):
            rules.append(real_tokens(layout.lengths, k.shape[2])[:, None, None])
        if layout.key_mask is not None:
            rules.append(layout.key_mask[:, None, None])
        if self.causal:
            rules.append(keys <= queries)
        if self.window:
            first = self.config.global_tokens
            near = (keys - queries).abs() <= self.window // 2
            rules.append(near | (keys < first) | (queries < first))
        offsets: Tensor | None = None if bias is None else bias(keys - queries)
        for visible in rules:
            offsets = torch.where(visible, 0.0 if offsets is None else offsets, HIDDEN_SCORE)
        return offsets


class ChannelAttention(Attention):
    """At each position, the rows of one series attend to each other."""

    def attend_across(self, x: Tensor, layout: Layout[Tensor]) -> Tensor:
        assert layout.groups is not None
        visible = (layout.groups[:, None] == layout.groups)[None, None]  # [1, 1, batch, batch]
        if layout.key_mask is not None:
            visible = visible & layout.key_mask.T[:, None, None]
        q, k, v = self.project(x.transpose(0, 1))  # [tokens, heads, batch, head]
        mixed = mix_heads(q, k, v, torch.where(visible, 0.0, HIDDEN_SCORE), self.scale)
        return self.leave(x, self.out(mixed.transpose(0, 1).contiguous()))
