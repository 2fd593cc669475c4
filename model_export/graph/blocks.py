"""What an emitter reads from a Transformer's blocks. The modules in `models` provide it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Literal, Protocol, TypeVar

from torch import Tensor, nn

Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Pooling = Literal["mean", "max"]
Norm = nn.LayerNorm | nn.RMSNorm

T = TypeVar("T")


@dataclass(frozen=True)
class Layout(Generic[T]):
    """Which tokens of a padded batch are real, and which rows belong together.

    Holds tensors in `forward`, and the names of graph values in `emit`.
    """

    lengths: T | None = None  # int32 [batch]; padding is on the right. None: there is none
    key_mask: T | None = None  # bool [batch, tokens]; False hides a token from attention
    groups: T | None = None  # int32 [batch]; neighbouring rows with one id are one series


class BlockConfig(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def heads(self) -> int: ...
    @property
    def head_size(self) -> int: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def norm(self) -> Literal["layer", "rms"]: ...
    @property
    def norm_position(self) -> Literal["pre", "post"]: ...
    @property
    def rotary_base(self) -> float: ...
    @property
    def global_tokens(self) -> int: ...


class Block(Protocol):
    """A residual block with one norm."""

    norm: Norm

    @property
    def config(self) -> BlockConfig: ...
    def named_children(self) -> Iterator[tuple[str, nn.Module]]: ...


class FeedForward(Block, Protocol):
    up: nn.Linear
    down: nn.Linear


class Attention(Block, Protocol):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    out: nn.Linear
    scale: float
    window: int  # 0 is dense
    causal: bool
    rotary: bool


class RelativeBias(Protocol):
    reach: int

    def by_distance(self) -> Tensor:
        """[heads, 2 * reach + 1], indexed by key - query + reach."""
