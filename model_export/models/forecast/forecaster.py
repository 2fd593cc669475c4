"""The forecaster: patches of the history, the encoder, and a head that makes future patches."""

from typing import Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.record import Record

from ...graph.blocks import Layout
from ...graph.framing.forecast.operators import HISTORY_FEATURES
from ...graph.graph import Graph
from ..config import EncoderConfig
from ..encoder import Encoder
from ..network import Network
from .decoder import DecoderHead
from .heads import Head, LastHead, LinearHead, Readout, linear_layer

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
    dropout: float = Field(0.0, ge=0, lt=1)  # of whole patches, and in the head

    @property
    def tokens(self) -> int:
        return -(-self.context // self.patch)

    @property
    def patches(self) -> int:
        """Of the horizon."""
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
        for quiet in filter(
            None, (self.covariates, self.channels, self.static)
        ):  # until they prove useful
            nn.init.zeros_(quiet.get_parameter("weight"))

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
        if teacher is not None:
            teacher = functional.pad(teacher, (0, extra)).unflatten(1, shape)
        forecast = cast(Tensor, self.head(memory, known, future, teacher))
        return {"forecast": forecast.flatten(1, 2)[:, : config.horizon]}

    def emit(self, graph: Graph) -> None:
        config = self.config
        x = graph.input("history", np.float32, ["batch", config.context, HISTORY_FEATURES])
        if self.covariates:
            shape: list[int | str] = ["batch", config.context, config.covariate_features]
            side = graph.input("covariates", np.float32, shape)
            x = graph.op("Concat", x, graph.linear(self.covariates, side, exact=True), axis=2)
        features = self.stem.in_features // config.patch
        size, before = config.context * features, -config.context % config.patch * features
        # INT8 would blur the raw values.
        x = graph.patch_linear(self.stem, x, size, before=before, exact=True)
        if self.channels:
            ids = graph.input("channels", np.int32, ["batch", 1])
            x = graph.op("Add", x, graph.op("Gather", self.channels.weight, ids))
        if self.static:
            fixed = graph.input("static", np.float32, ["batch", 1, config.static_features])
            x = graph.op("Add", x, graph.linear(self.static, fixed, exact=True))
        mixed = config.encoder.channel_attention
        groups = graph.input("groups", np.int32, ["batch"]) if mixed else None
        queries = self.head.emit_queries(graph, x)
        memory = self.encoder.emit(graph, x, Layout(groups=groups), queries)

        future = graph.input(
            "future", np.float32, ["batch", config.horizon, config.future_features]
        )
        size = config.horizon * config.future_features
        known = graph.patch_linear(self.future_embedding(), future, size, exact=True)
        forecast = self.head.emit(graph, memory, known, future)
        graph.output("forecast", forecast, ["batch", config.horizon, 3])

    def future_embedding(self) -> nn.Linear:
        """`future`, then `future_stem`, as one layer on a patch's features."""
        by_step = self.future_stem.weight.unflatten(1, (self.config.patch, STEP_WIDTH))
        bias = self.future_stem.bias + (by_step @ self.future.bias).sum(1)
        return linear_layer((by_step @ self.future.weight).flatten(1), bias)
