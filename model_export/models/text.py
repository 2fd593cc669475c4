"""Token ids -> encoder -> pooling -> class scores. BERT and its relatives map onto this."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, cast

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqserve.core.record import Record
from seqserve.encoder.input import ANY_EXIT

from ..blocks import (
    ACTIVATIONS,
    Activation,
    Attention,
    Block,
    EncoderConfig,
    Layout,
    RelativeBias,
    make_norm,
    pool,
    real_tokens,
)
from ..graph.builder import Value, Values, concat
from ..graph.graph import DISTANCE_MARGIN, Bias, Graph
from .encoder import Encoder, Layer, Span
from .filters import NoveltyDetector
from .network import Network
from .variants import get_lengths


class ExitConfig(Record):
    layers: NonNegativeInt  # before it; 0 reads the word table
    units: PositiveInt
    scale: PositiveFloat = 1.0  # turns the sum of the votes so far into logits
    # A row leaves if its two best logits lie so far apart, and it is no stranger and no longer.
    margin: float = 0.0
    distance: float = 1.0
    tokens: PositiveInt = 1


class Verdict(NamedTuple):
    votes: Tensor  # [batch, classes]: the sum over this exit and the earlier ones
    logits: Tensor
    distance: Tensor  # [batch, 1]: an estimate of the whole network's
    sure: Tensor  # bool [batch, 1]


class Exit(nn.Module):
    """A small head before the last layer, which answers the texts that it is sure of.

    It reads the mean of the real tokens, and then their maximum. `training/text/exits.py` fits it
    to a finished network, which it never changes.
    """

    def __init__(self, config: ExitConfig, width: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.hidden = nn.Linear(2 * width, config.units)
        self.vote = nn.Linear(config.units, classes)
        self.gauge = nn.Linear(config.units + 2, 1)  # reads the units and the two best logits

    def forward(self, summary: Tensor, lengths: Tensor, earlier: Tensor | None) -> Verdict:
        config, units = self.config, self.hidden(summary).relu()
        votes = self.vote(units) if earlier is None else self.vote(units) + earlier
        best = (logits := votes * config.scale).topk(2).values
        distance = self.gauge(torch.cat([units, best], 1)).relu()
        sure = (best[:, :1] - best[:, 1:] > config.margin) & (distance < config.distance)
        return Verdict(votes, logits, distance, sure & (lengths[:, None] <= config.tokens))

    def emit(self, graph: Graph, x: Value, lengths: Value, earlier: Value | None) -> list[Value]:
        """Gives the values of a `Verdict`. None of their bits depends on the batch."""
        config, summary = self.config, graph.pool(x, lengths, "mean_max")
        units = graph.linear(self.hidden, summary, activation="relu", exact=True)
        votes = graph.linear(self.vote, units, exact=True)
        votes = votes + earlier if earlier else votes
        best, _ = (logits := votes * config.scale).top(2)
        distance = graph.linear(self.gauge, concat([units, best]), activation="relu", exact=True)
        first, second = best.split(2, 1)
        sure = (first - second > config.margin) & (distance < config.distance)
        return [votes, logits, distance, sure & (lengths[:, None] <= config.tokens)]


# ModernBERT's first attention block has no norm, and the fused block always has one. An RMS norm
# with this gain, and its square as epsilon, changes nothing in float32.
IDENTITY_GAIN = 2.0**13


class GatedFeedForward(Block):
    """x + down(activation(gate(y)) * up(y)), for y = norm(x)."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.gate = nn.Linear(config.width, config.ff_width, config.bias)
        self.up = nn.Linear(config.width, config.ff_width, config.bias)
        self.down = nn.Linear(config.ff_width, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.enter(x)
        gates = ACTIVATIONS[self.config.activation](self.gate(y))
        return self.leave(x, self.down(gates * self.up(y)))

    def emit(self, graph: Graph, x: Value, lengths: Value | None) -> Value:
        y = graph.norm(self.norm, x, lengths)
        gates = graph.linear(self.gate, y, lengths, activation=self.config.activation)
        return x + graph.linear(self.down, gates * graph.linear(self.up, y, lengths), lengths)


class ModernLayer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int, local_rotary_base: float) -> None:
        super().__init__()
        window = config.window(index)
        changes: dict[str, object] = {"rotary_base": local_rotary_base} if window else {}
        if index == 0:
            changes |= {"norm": "rms", "norm_eps": IDENTITY_GAIN**2}
        self.attention = Attention(config.model_copy(update=changes), window=window, rotary=True)
        if index == 0:
            nn.init.constant_(self.attention.norm.weight, IDENTITY_GAIN).requires_grad_(False)
        self.feed_forward = GatedFeedForward(config)

    def forward(self, x: Tensor, layout: Layout[Tensor], bias: RelativeBias | None) -> Tensor:
        return cast(Tensor, self.feed_forward(self.attention(x, layout)))

    def emit(
        self, graph: Graph, x: Value, layout: Layout[Value], bias: Bias, queries: Value | None
    ) -> Value:
        x = graph.attention_block(self.attention, x, layout, queries=queries)
        return self.feed_forward.emit(graph, x, None if queries else layout.lengths)


class ModernEncoder(Encoder):
    """A norm on the embeddings, gated feed-forward blocks, and a rotary base for the windows."""

    def __init__(self, config: EncoderConfig, local_rotary_base: float) -> None:
        super().__init__(config.model_copy(update={"layers": 0}))
        self.config = config
        self.entry = make_norm(config)
        self.layers.extend(ModernLayer(config, n, local_rotary_base) for n in range(config.layers))


class DebertaConfig(Record):
    """What DeBERTa-v2 (He et al. 2021) adds to BERT."""

    distance_keys: bool  # each query also scores the distance to each key
    distance_queries: bool  # and the reverse
    shared_layers: bool  # distances go through the tokens' own query and key layers
    farthest: PositiveInt  # longer distances count as this one
    buckets: NonNegativeInt  # on each side; the far half is spaced by logarithm. 0 is no buckets
    distance_norm: bool
    taps: NonNegativeInt  # of a convolution beside the first layer; 0 for none
    convolution_activation: Activation | None  # None is tanh

    @property
    def span(self) -> int:
        return self.buckets or self.farthest

    def find_rows(self, reach: int) -> Tensor:
        """Gives the row of the distances' table for each query - key from -reach to reach."""
        offsets = torch.arange(-reach, reach + 1)
        if exact := self.buckets // 2:
            sizes = offsets.abs().clamp(min=exact)
            growth = (sizes / exact).log() / torch.tensor((self.farthest - 1) / exact).log()
            far = ((growth * (exact - 1)).ceil().long() + exact) * offsets.sign()
            offsets = torch.where(sizes > exact, far, offsets)
        return (offsets + self.span).clamp(0, 2 * self.span - 1)


class DisentangledAttention(Attention):
    """Adds to each score the products of its query and its key with their distance's vectors."""

    def __init__(self, config: EncoderConfig, deberta: DebertaConfig) -> None:
        super().__init__(config)
        self.deberta, inner = deberta, config.heads * config.head_size
        if deberta.distance_keys and not deberta.shared_layers:
            self.distance_key = nn.Linear(config.width, inner)
        if deberta.distance_queries and not deberta.shared_layers:
            self.distance_query = nn.Linear(config.width, inner)

    def project_distances(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        """Projects [distances, width] to keys and queries, each [heads, head, distances]."""

        def project(name: str, used: bool) -> Tensor:
            layer = getattr(self, f"distance_{name}", getattr(self, name))
            # Not by a call, which would count among the inputs that INT8 is calibrated on.
            found: Tensor = nn.functional.linear(distances, layer.weight, layer.bias) * used
            return found.T.reshape(self.config.heads, -1, len(distances))

        used = self.deberta
        return project("key", used.distance_keys), project("query", used.distance_queries)

    def score_offsets(self, q: Tensor, k: Tensor, layout: Layout[Tensor], bias: Any) -> Tensor:
        """Makes DeBERTa's terms of the scores. `bias` has each distance's vector.

        It is [2 * tokens - 1, width].
        """
        steps = torch.arange(k.shape[2], device=k.device)
        places = (steps[:, None] - steps + len(steps) - 1).expand(*q.shape[:2], -1, -1)
        keys, queries = self.project_distances(bias)
        by_query, by_key = (
            torch.einsum("bhtd,hdn->bhtn", *pair) for pair in ((q, keys), (k, queries))
        )
        offsets = (by_query.gather(3, places) + by_key.mT.gather(2, places)) * self.scale
        hidden = super().score_offsets(q, k, layout, None)
        return offsets if hidden is None else offsets + hidden


class DebertaEncoder(Encoder):
    """Every layer reads one table of distances. The largest models also have a convolution."""

    def __init__(self, config: EncoderConfig, deberta: DebertaConfig) -> None:
        super().__init__(config)
        self.deberta, width, taps = deberta, config.width, deberta.taps
        for layer in self.layers:
            layer.attention = DisentangledAttention(config, deberta)
        self.distances = nn.Parameter(0.02 * torch.randn(2 * deberta.span, width))
        self.distance_norm = make_norm(config) if deberta.distance_norm else nn.Identity()
        if taps:
            self.convolution = nn.Conv1d(width, width, taps, padding=taps // 2)
            self.convolution_norm = make_norm(config)

    def embed_distances(self, reach: int) -> Tensor:
        return cast(Tensor, self.distance_norm(self.distances[self.deberta.find_rows(reach)]))

    def apply_layer(self, index: int, x: Tensor, layout: Layout[Tensor]) -> Tensor:
        y: Tensor = self.layers[index](x, layout, self.embed_distances(x.shape[1] - 1))
        if index or not self.deberta.taps:
            return y
        kind = self.deberta.convolution_activation
        real = real_tokens(get_lengths(x, layout), x.shape[1])
        z = self.convolution(x.mT * real[:, None]).mT
        return cast(Tensor, self.convolution_norm(y + (ACTIVATIONS[kind](z) if kind else z.tanh())))

    def emit_layer(
        self, graph: Graph, index: int, x: Value, layout: Layout[Value], queries: Value | None
    ) -> Value:
        layer, kind = cast(Layer, self.layers[index]), self.deberta.convolution_activation
        distances = self.embed_distances(self.config.max_tokens + DISTANCE_MARGIN)
        tables = cast(DisentangledAttention, layer.attention).project_distances(distances)
        y = layer.emit(graph, x, layout, tables, queries)
        if index or not self.deberta.taps:
            return y
        z = graph.linear(self.convolution, x, layout.lengths, activation=kind)
        z = z if kind else z.op("Tanh")
        if queries:  # only the first token is ever read
            return graph.norm(self.convolution_norm, y + z[:, :1])
        return graph.norm(self.convolution_norm, y + z, layout.lengths)


TextPooling = Literal["first", "mean", "max"]


class TextConfig(Record):
    encoder: EncoderConfig
    vocabulary: PositiveInt
    classes: NonNegativeInt  # 0 for a model that only embeds
    token_types: int = 0  # rows of the table that tells the two sentences of a pair apart
    pooling: TextPooling | None = "mean"  # None gives logits for each token
    pooler: Literal["tanh", "linear"] | Activation | None = None  # a layer after the pooling
    pooler_width: PositiveInt | None = None  # the encoder's unless set
    pooler_norm: bool = False  # a layer norm follows that layer
    normalize: bool = False  # the embedding has length 1
    local_rotary_base: PositiveFloat | None = None  # when set, the encoder is ModernBERT's
    deberta: DebertaConfig | None = None
    prototypes: NonNegativeInt = 0  # of the novelty detector; 0 for none
    exits: tuple[ExitConfig, ...] = ()  # by rising `layers`


def make_unit_norm(width: int) -> nn.RMSNorm:
    """Makes a norm that divides a vector by its length, in a form that the kernels have."""
    norm = nn.RMSNorm(width, eps=1e-24)
    nn.init.constant_(norm.weight, width**-0.5)
    return norm.requires_grad_(False)


def make_encoder(config: TextConfig) -> Encoder:
    if config.local_rotary_base:
        return ModernEncoder(config.encoder, config.local_rotary_base)
    if config.deberta:
        return DebertaEncoder(config.encoder, config.deberta)
    return Encoder(config.encoder)


class TextClassifier(Network):
    kind = "text_classifier"
    Config = TextConfig
    config: TextConfig

    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder.width
        self.words = nn.Parameter(0.02 * torch.randn(config.vocabulary, width))
        types = config.token_types
        self.types = nn.Parameter(torch.zeros(types, width)) if types else None
        self.encoder = make_encoder(config)
        self.width = width = config.pooler_width or width  # of the embedding
        self.pooler = nn.Linear(config.encoder.width, width) if config.pooler else None
        self.norm = nn.LayerNorm(width, config.encoder.norm_eps) if config.pooler_norm else None
        self.unit = make_unit_norm(width) if config.normalize else None
        self.dropout = nn.Dropout(config.encoder.dropout)
        if config.classes:
            self.head = nn.Linear(width, config.classes)
        self.detector = NoveltyDetector(width, config.prototypes) if config.prototypes else None
        self.set_exits([Exit(each, config.encoder.width, config.classes) for each in config.exits])

    def set_exits(self, exits: Sequence[Exit]) -> None:
        self.exits = nn.ModuleList(exits).requires_grad_(False)
        self.config = self.config.model_copy(update={"exits": tuple(x.config for x in exits)})

    def set_detector(self, detector: NoveltyDetector | None) -> None:
        self.detector = detector
        size = detector.size if detector else 0
        self.config = self.config.model_copy(update={"prototypes": size})

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """Computes what the head reads: [batch, width], or unpooled [batch, tokens, width]."""
        return self.finish(nn.functional.embedding(inputs["ids"], self.words), inputs, 0)

    def encode(self, x: Tensor, inputs: dict[str, Tensor], span: Span) -> Tensor:
        if self.types is not None and not span.start:
            x = x + nn.functional.embedding(inputs["types"], self.types)
        return cast(Tensor, self.encoder(x, Layout(inputs["lengths"]), span=span))

    def finish(self, x: Tensor, inputs: dict[str, Tensor], start: int) -> Tensor:
        """Computes `features` from the tokens after `start` layers. For 0, those are the words."""
        x = self.encode(x, inputs, Span(start))
        if mode := self.config.pooling:
            x = x[:, 0] if mode == "first" else pool(x, inputs["lengths"], mode)
        layers: list[Callable[[Tensor], Tensor] | None]
        layers = [self.pooler, self.activate, self.norm, self.unit]
        for layer in filter(None, layers):
            x = layer(x)
        return x

    def activate(self, x: Tensor) -> Tensor:
        kind = self.config.pooler
        if kind is None or kind == "linear":
            return x
        return x.tanh() if kind == "tanh" else ACTIVATIONS[kind](x)

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Runs every row through every layer, and then gives each the answer of its exit."""
        x, lengths = nn.functional.embedding(inputs["ids"], self.words), inputs["lengths"]
        start, votes, verdicts = 0, None, {}
        for exit in cast(list[Exit], self.exits):
            if stop := exit.config.layers:
                x, start = self.encode(x, inputs, Span(start, stop)), stop
            verdicts[stop] = exit(pool(x, lengths, "mean_max"), lengths, votes)
            votes = verdicts[stop].votes
        outputs = self.apply_heads(self.finish(x, inputs, start))
        if not verdicts:
            return outputs
        depth = inputs.get("depth", torch.tensor([ANY_EXIT]))[:, None]
        outputs["layers"] = torch.full_like(lengths[:, None], self.config.encoder.layers)
        for layers, verdict in reversed(verdicts.items()):
            leaves = verdict.sure.where(depth == ANY_EXIT, depth <= layers)
            own = verdict._asdict() | {"embedding": 0.0, "layers": layers}
            outputs = {
                name: torch.where(leaves, own[name], later) for name, later in outputs.items()
            }
        return outputs

    def apply_heads(self, embedding: Tensor) -> dict[str, Tensor]:
        if not self.config.classes:
            return {"embedding": embedding}
        if not self.config.pooling:
            return {"logits": self.head(self.dropout(embedding))}
        outputs = {"logits": self.head(self.dropout(embedding)), "embedding": embedding}
        if self.detector and not self.training:
            outputs["distance"] = self.detector(embedding)
        return outputs

    def emit(self, graph: Graph, inputs: Values) -> Values:
        rows = inputs | {"x": graph.embedding(self.words, inputs["ids"])}
        if not self.exits:
            return self.emit_heads(graph, rows, 0)
        depth = inputs.get("depth") or rows["lengths"].like([ANY_EXIT])
        rows["depth"] = depth.expand(rows["lengths"].size(0))[:, None]
        answers = self.emit_exits(graph, rows, 0, cast(list[Exit], list(self.exits)))
        logits, distance, layers, embedding = answers.split(
            [self.config.classes, 1, 1, self.width], 1
        )
        outputs = {"logits": logits, "layers": layers.cast(np.int32), "embedding": embedding}
        return outputs | ({"distance": distance} if self.detector else {})

    def emit_layers(
        self, graph: Graph, rows: Values, span: Span, queries: Value | None = None
    ) -> Value:
        """Writes `encode`. `rows` has the inputs, and the tokens as "x"."""
        x = rows["x"]
        if self.types is not None and not span.start:
            x = x + graph.value(self.types)[rows["types"]]
        return self.encoder.emit(graph, x, Layout(rows["lengths"]), queries, span)

    def emit_exits(self, graph: Graph, rows: Values, start: int, exits: list[Exit]) -> Value:
        """Answers rows that have passed `start` layers, at one of these exits or at the end.

        The outputs lie side by side: the logits, the distance, the layers and the embedding.
        """

        def join(logits: Value, distance: Value | None, layers: int) -> Value:
            known = concat([logits, distance]) if distance else logits.pad(0, 1)
            return known.pad(0, 1, value=layers)

        if not exits:
            last = self.emit_heads(graph, rows, start)
            answer = join(last["logits"], last.get("distance"), self.config.encoder.layers)
            return concat([answer, last["embedding"]])
        stop, depth = exits[0].config.layers, rows["depth"]
        x = self.emit_layers(graph, rows, Span(start, stop)) if stop else rows["x"]
        votes, logits, distance, sure = exits[0].emit(graph, x, rows["lengths"], rows.get("votes"))
        return graph.replace_rows(
            join(logits, distance, stop).pad(0, self.width),
            (depth.equals(ANY_EXIT) & ~sure) | (depth > stop),
            rows | {"x": x, "votes": votes},
            lambda staying: self.emit_exits(graph, staying, stop, exits[1:]),
        )

    def emit_heads(self, graph: Graph, rows: Values, start: int) -> Values:
        """Gives the whole network's outputs, for rows that have passed `start` layers."""
        lengths, mode, kind = rows["lengths"], self.config.pooling, self.config.pooler
        if mode == "first":
            x = self.emit_layers(graph, rows, Span(start), (lengths - lengths)[:, None]).squeeze(1)
        else:
            x = self.emit_layers(graph, rows, Span(start))
            x = graph.pool(x, lengths, mode) if mode else x
        if self.pooler:
            fused = None if kind == "tanh" or kind == "linear" else kind
            own = None if mode else lengths
            x = graph.linear(self.pooler, x, own, activation=fused, exact=bool(mode))
            x = x.op("Tanh") if kind == "tanh" else x
        if not mode:
            x = graph.norm(self.norm, x, lengths) if self.norm else x
            return {"logits": graph.linear(self.head, x, lengths, exact=True)}
        for norm in (self.norm, self.unit):
            x = graph.norm(norm, x[:, None]).squeeze(1) if norm else x
        outputs = {"logits": graph.linear(self.head, x, exact=True)} if self.config.classes else {}
        outputs["embedding"] = x
        return outputs | ({"distance": self.detector.emit(graph, x)} if self.detector else {})
