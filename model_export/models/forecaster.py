"""The forecaster: a linear model, a network on single steps, and a Transformer on patches."""

from abc import ABC, abstractmethod
from typing import Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.record import Record

from ..blocks import Attention, EncoderConfig, FeedForward, Layout
from ..graph.builder import Value, Values, concat
from ..graph.forecaster import HISTORY_FEATURES
from ..graph.graph import Graph
from .encoder import Encoder
from .network import Network

FIRST_DISTANCE = 0.3  # the log distances of an untrained band


def make_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
    return layer


class Readout(nn.Module):
    """One token for each future patch -> the median and the log distances of its steps.

    The median is a linear model of the step's future features, with `fixed` weights, plus a
    correction: the token chooses a change to those weights, and an offset.
    """

    fixed: Tensor

    def __init__(
        self, config: EncoderConfig, horizon: int, patch: int, features: int, dropout: float
    ) -> None:
        super().__init__()
        self.horizon, self.patch, self.features = horizon, patch, features
        self.patches = -(-horizon // patch)
        self.feed_forward = FeedForward(config)
        self.dropout = nn.Dropout(dropout)
        self.steps = nn.Linear(config.width, 3 * patch)
        self.choice = nn.Linear(config.width, features, bias=False)
        self.register_buffer("fixed", torch.zeros(self.patches, patch, features))
        for each in (self.steps.weight, self.steps.bias, self.choice.weight):
            nn.init.zeros_(each)  # training starts from the linear model
        with torch.no_grad():
            self.steps.bias.view(patch, 3)[:, 1:] = FIRST_DISTANCE

    @torch.no_grad()
    def scale_correction(self, share: float) -> None:
        for each in (self.steps.weight[::3], self.steps.bias[::3], self.choice.weight):
            each *= share

    def forward(self, tokens: Tensor, future: Tensor) -> Tensor:
        """Reads [batch, n, width] and [batch, n, patch, features] out as [batch, n, patch, 3]."""
        tokens = self.dropout(self.feed_forward(tokens))
        weights = self.choice(tokens)[:, :, None] + self.fixed[: tokens.shape[1]]
        guided = nn.functional.pad((weights * future).sum(3, keepdim=True), (0, 2))
        return cast(Tensor, self.steps(tokens).unflatten(2, (self.patch, 3)) + guided)

    def join_layers(self) -> nn.Linear:
        """Makes one layer of `steps` and `choice`."""
        weight = torch.cat([self.steps.weight, self.choice.weight])
        return make_linear(weight, nn.functional.pad(self.steps.bias, (0, self.features)))

    def emit(
        self, graph: Graph, joined: nn.Linear, tokens: Value, future: Value, steps: range
    ) -> Value:
        """Writes `forward` for the patches that hold `steps`, but by step: [batch, steps, 3]."""
        tokens = graph.feed_forward(self.feed_forward, tokens)
        fixed = self.fixed.flatten(0, 1)[steps.start : steps.stop]
        return graph.readout(joined, tokens, fixed, future, len(steps), self.patch)


def make_curves(horizon: int) -> Tensor:
    """Makes four curves [horizon, 4]. Each weight changes along the horizon as a sum of them."""
    steps = torch.arange(horizon)
    shapes = torch.ones(horizon), (-steps / 2).exp(), (-steps / 12).exp(), steps / horizon
    return torch.stack(shapes, 1)


ALL = slice(None)
STEP_CHOICE = 0.3  # slows its changes to the weights, which have more effect than an offset


class StepNetwork(nn.Module):
    """Corrects the linear model at each step, from that step's own features and its distance.

    Like `Readout`, it gives a change to the features' weights, an offset and two log distances.
    """

    curves: Tensor

    def __init__(self, horizon: int, features: int, width: int) -> None:
        super().__init__()
        self.register_buffer("curves", make_curves(horizon))
        self.positions = nn.Linear(self.curves.shape[1], width, bias=False)
        self.first, self.second = nn.Linear(features, width), nn.Linear(width, width)
        self.last = nn.Linear(width, 3 + features)
        self.scale_outputs(ALL, 0)

    @torch.no_grad()
    def scale_outputs(self, outputs: slice, share: float) -> None:
        self.last.weight[outputs] *= share
        self.last.bias[outputs] *= share

    def scale_correction(self, share: float) -> None:
        for outputs in (slice(1), slice(3, None)):
            self.scale_outputs(outputs, share)

    def forward(self, future: Tensor, steps: Tensor | slice = ALL) -> Tensor:
        """Reads [..., features] out as [..., 3]. By default `future` holds whole horizons."""
        x = (self.first(future) + self.positions(self.curves[steps])).relu()
        x = self.last(self.second(x).relu())
        guided = STEP_CHOICE * (x[..., 3:] * future).sum(-1, keepdim=True)
        return cast(Tensor, x[..., :3] + functional.pad(guided, (0, 2)))

    def emit(self, graph: Graph, future: Value) -> Value:
        x = graph.linear(self.first, future, exact=True)
        x = graph.add_positions(self.positions(self.curves), x).op("Relu")
        x = graph.linear(self.second, x, activation="relu", exact=True)
        scales = torch.tensor([1] * 3 + [STEP_CHOICE] * self.first.in_features)
        last = make_linear(scales[:, None] * self.last.weight, scales * self.last.bias)
        unchanged = torch.zeros(len(self.curves), self.first.in_features)
        return graph.readout(last, x, unchanged, future, len(self.curves), 1)


class Head(nn.Module, ABC):
    """Turns the encoded history into one token for each future patch, and reads those out."""

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__()
        self.width, self.tokens, self.readout = config.width, tokens, readout

    @abstractmethod
    def forward(
        self, memory: Tensor, known: Tensor, future: Tensor, teacher: Tensor | None
    ) -> Tensor:
        """Forecasts as `Readout` does. `known` [batch, patches, width] embeds `future`."""

    @abstractmethod
    def emit(self, graph: Graph, memory: Value, known: Value, future: Value) -> Value:
        """Writes the head, from `future` [batch, horizon, features] to [batch, horizon, 3]."""


class LinearHead(Head):
    """A linear projection over all tokens."""

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__(config, tokens, readout)
        self.project = nn.Linear(tokens * config.width, readout.patches * config.width)

    def forward(
        self, memory: Tensor, known: Tensor, future: Tensor, teacher: Tensor | None
    ) -> Tensor:
        tokens = self.project(self.readout.dropout(memory[:, -self.tokens :].flatten(1)))
        return cast(Tensor, self.readout(tokens.view_as(known) + known, future))

    def emit(self, graph: Graph, memory: Value, known: Value, future: Value) -> Value:
        size, readout = self.project.in_features, self.readout
        projected = graph.patch_linear(self.project, memory, size, width=self.width)
        tokens = graph.add_residual(known, projected)
        return readout.emit(graph, readout.join_layers(), tokens, future, range(readout.horizon))


class LastHead(LinearHead):
    """Projects from the last token, which is then all that the last layer computes."""

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__(config, 1, readout)


class DecoderHead(Head):
    """The autoregressive head: each future patch attends to the history and to those before it.

    Training feeds it the true patch before each one. The graph feeds it its own medians: the
    patches are unrolled there, each adding one key and value to those cached.
    """

    def __init__(self, config: EncoderConfig, tokens: int, readout: Readout) -> None:
        super().__init__(config, tokens, readout)
        self.previous = nn.Linear(readout.patch, config.width, bias=False)
        self.positions = nn.Parameter(0.1 * torch.randn(readout.patches, config.width))
        self.attention = Attention(config, causal=True)
        self.cross = Attention(config)

    def decode(self, memory: Tensor, known: Tensor, future: Tensor, before: Tensor) -> Tensor:
        """Forecasts the first n + 1 patches, given the values of the first n: [batch, n, patch]."""
        count = before.shape[1] + 1
        x = self.previous(nn.functional.pad(before, (0, 0, 1, 0)))
        x = self.attention(x + known[:, :count] + self.positions[:count], Layout())
        return cast(Tensor, self.readout(self.cross(x, Layout(), None, memory), future[:, :count]))

    def forward(
        self, memory: Tensor, known: Tensor, future: Tensor, teacher: Tensor | None
    ) -> Tensor:
        if teacher is not None:
            return self.decode(memory, known, future, teacher[:, :-1])
        forecast = self.decode(memory, known, future, future[:, :0, :, 0])
        while forecast.shape[1] < self.readout.patches:  # no cache: the graph's plain twin
            forecast = self.decode(memory, known, future, forecast[..., 0])
        return forecast

    def emit(self, graph: Graph, memory: Value, known: Value, future: Value) -> Value:
        own, cross, readout = self.attention, self.cross, self.readout
        history = graph.linear(cross.key, memory), graph.linear(cross.value, memory)
        known, joined = known + self.positions, readout.join_layers()
        cache: list[Value] = []
        patches: list[Value] = []
        for place in range(readout.patches):
            steps = range(readout.horizon)[place * readout.patch : (place + 1) * readout.patch]
            x = known[:, place : place + 1]
            if patches:
                median = patches[-1][:, :, [0]].reshape(0, 1, readout.patch)
                x = x + graph.linear(self.previous, median, exact=True)
            normed = graph.norm(own.norm, x)
            new = [graph.linear(layer, normed) for layer in (own.key, own.value)]
            cache = [concat(pair, 1) for pair in zip(cache, new, strict=False)] or new
            x = x + attend(graph, own, normed, *cache)
            x = x + attend(graph, cross, graph.norm(cross.norm, x), *history)
            ahead = future[:, steps.start : steps.stop]
            patches.append(readout.emit(graph, joined, x, ahead, steps))
        return concat(patches, 1)


def attend(graph: Graph, block: Attention, normed: Value, k: Value, v: Value) -> Value:
    """Gives a block's update, from keys and values that are projected already."""
    q = graph.linear(block.query, normed)
    return graph.linear(block.out, graph.attention(q, k, v, Layout(), block.heads))


HeadName = Literal["linear", "last", "decoder"]
HEADS: dict[HeadName, type[Head]] = {"linear": LinearHead, "last": LastHead, "decoder": DecoderHead}

STEP_WIDTH = 4  # each step's side features shrink to this many before they join a patch


class ForecasterConfig(Record):
    encoder: EncoderConfig
    context: PositiveInt
    horizon: PositiveInt
    patch: PositiveInt
    head: HeadName = "linear"
    channels: PositiveInt = 1  # with several, each has a learned vector
    covariate_features: NonNegativeInt = 0
    static_features: NonNegativeInt = 0
    future_features: PositiveInt
    step_network: NonNegativeInt = 0  # its width, or 0 for none
    dropout: float = Field(0.0, ge=0, lt=1)  # of whole patches, and in the head

    @property
    def tokens(self) -> int:
        return -(-self.context // self.patch)

    @property
    def patches(self) -> int:
        """The patches in the horizon."""
        return -(-self.horizon // self.patch)


class Forecaster(Network):
    """Gives `forecast` [batch, horizon, 3]: the median, and the log distances below and above it.

    `ForecasterFraming` makes the inputs, each [batch, steps, features]. In training,
    `teacher` [batch, horizon] holds the true values, which only the decoder reads.
    """

    kind = "forecaster"
    Config = ForecasterConfig
    config: ForecasterConfig

    def __init__(self, config: ForecasterConfig) -> None:
        super().__init__()
        self.config = config
        width, side = config.encoder.width, config.covariate_features
        self.covariates = nn.Linear(side, STEP_WIDTH) if side else None
        self.stem = nn.Linear(config.patch * (HISTORY_FEATURES + STEP_WIDTH * bool(side)), width)
        self.channels = nn.Embedding(config.channels, width) if config.channels > 1 else None
        fixed = config.static_features
        self.static = nn.Linear(fixed, width, bias=False) if fixed else None
        self.encoder = Encoder(config.encoder)
        self.future = nn.Linear(config.future_features, STEP_WIDTH)
        self.future_stem = nn.Linear(config.patch * STEP_WIDTH, width)
        blocks = config.encoder.model_copy(update={"norm_position": "pre"})
        readout = Readout(
            blocks, config.horizon, config.patch, config.future_features, config.dropout
        )
        self.head = HEADS[config.head](blocks, config.tokens, readout)
        for quiet in filter(None, (self.covariates, self.channels, self.static)):
            nn.init.zeros_(quiet.get_parameter("weight"))  # until they prove useful
        sizes = config.horizon, config.future_features, config.step_network
        self.steps = StepNetwork(*sizes) if config.step_network else None

    def apply_linear_model(self, future: Tensor, steps: Tensor | slice = ALL) -> Tensor:
        """Computes the median with no correction, from [..., features]."""
        weights = self.head.readout.fixed.flatten(0, 1)[: self.config.horizon]
        return (weights[steps] * future).sum(-1)

    def apply_step_models(self, future: Tensor) -> Tensor:
        """Computes the median without the Transformer's correction."""
        return self.apply_linear_model(future) + (self.steps(future)[..., 0] if self.steps else 0)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        config, x = self.config, inputs["history"]
        if self.covariates:
            x = torch.cat([x, self.covariates(inputs["covariates"])], 2)
        x = functional.pad(x, (0, 0, -config.context % config.patch, 0))
        x = self.stem(x.reshape(len(x), config.tokens, -1))
        x = functional.dropout1d(x, config.dropout * 2 / 3, self.training)
        if self.channels:
            x = x + self.channels(inputs["channels"])
        if self.static:
            x = x + self.static(inputs["static"])
        memory = self.encoder(x, Layout(groups=inputs.get("groups")))

        extra, shape = -config.horizon % config.patch, (config.patches, config.patch)
        future = functional.pad(inputs["future"], (0, 0, 0, extra)).unflatten(1, shape)
        known = self.future_stem(self.future(future).flatten(2))
        teacher = inputs.get("teacher")
        added = self.steps(inputs["future"]) if self.steps else known.new_zeros(3)
        if teacher is not None:
            teacher = teacher - added[..., 0]  # the decoder reads back only the head's part
            teacher = functional.pad(teacher, (0, extra)).unflatten(1, shape)
        forecast = cast(Tensor, self.head(memory, known, future, teacher))
        return {"forecast": forecast.flatten(1, 2)[:, : config.horizon] + added}

    def emit(self, graph: Graph, inputs: Values) -> Values:
        config, x, future = self.config, inputs["history"], inputs["future"]
        if self.covariates:
            x = concat([x, graph.linear(self.covariates, inputs["covariates"], exact=True)])
        features = self.stem.in_features // config.patch
        before = -config.context % config.patch * features
        x = graph.patch_linear(self.stem, x, config.context * features, before)
        if self.channels:
            x = x + graph.value(self.channels.weight)[inputs["channels"]]
        if self.static:
            x = x + graph.linear(self.static, inputs["static"], exact=True)
        last = graph.value(np.int32(config.tokens - 1)).expand(x.size(0), 1)
        queries = last if isinstance(self.head, LastHead) else None
        memory = self.encoder.emit(graph, x, Layout(groups=inputs.get("groups")), queries)

        size = config.horizon * config.future_features
        known = graph.patch_linear(self.join_future_layers(), future, size)
        forecast = self.head.emit(graph, memory, known, future)
        return {"forecast": forecast + self.steps.emit(graph, future) if self.steps else forecast}

    def join_future_layers(self) -> nn.Linear:
        """Makes one layer on a patch's features of `future`, then `future_stem`."""
        by_step = self.future_stem.weight.unflatten(1, (self.config.patch, STEP_WIDTH))
        bias = self.future_stem.bias + (by_step @ self.future.bias).sum(1)
        used = by_step[:, : self.config.horizon]  # a longer patch would only read zeros
        return make_linear((used @ self.future.weight).flatten(1), bias)
