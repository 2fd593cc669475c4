"""Fits early exits to a finished text classifier, and keeps them if validation shows no loss.

Each exit learns the whole network's probabilities and its novelty distance. A text leaves only if
the exit is sure of its label and expects it to be familiar, so strange texts go on to the end.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import product
from operator import attrgetter
from typing import NamedTuple, cast

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from seqserve.core.arrays import Array
from seqserve.core.console import format_score, progress
from seqserve.core.items import Corpus
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import NOVEL_DISTANCE
from seqserve.encoder.text import TextInput
from seqserve.evaluate.items import LabelledItems, respell
from seqserve.evaluate.metrics import LabelRows, score_classifier
from seqserve.evaluate.scoring import Holdout
from seqserve.task import Scores, Task

from ...graph.builder import Values, concat
from ...graph.graph import Graph
from ...models.encoder import Span
from ...models.network import Network
from ...models.text import Exit, ExitConfig, TextClassifier, Verdict
from ..job import override
from ..loop import EncodedSet
from ..splits import group_texts, stratified_sample, stratified_split
from ..targets import find_scale, sum_log_loss
from .objective import FALSE_ALARMS, FIRST, embed_in_int8, encode_texts, fit_text_novelty

TAUGHT_TOKENS = 200_000  # of the texts that exits learn from
UNITS, BATCH, MOST_UPDATES, MOST_EPOCHS = 256, 128, 800, 40
NOISE = 0.5  # on an exit's inputs in training, in their standard deviations
SOFTENING = 2  # of the probabilities that it learns, so that their tails teach it too

MARGINS = (1.5, 2, 2.5, 3, 3.5, 4, 5, 6, 8)  # between the logs of the two best probabilities
FAMILIAR_SHARES = (0.8, 0.7, 0.5)  # of all texts: those that may leave at one exit
# What validation must show. One more text than was seen counts as spoiled.
SPOILED_SHARE = 0.005  # of the texts: right in the whole network, and wrong at their exit
FEWEST_HELD, MOST_HELD = round(1 / SPOILED_SHARE), 1000
ALLOWED_FALLS = {"accuracy": 0.0, "macro_f1": 0.005}
ALLOWED_RISES = {"log_loss": 0.02, "calibration_error": 0.01}
MISSED_SHARE = 1 / 3  # of the strangest texts, which may leave early
LEAST_SAVING, LEAST_SAVING_AN_EXIT = 0.2, 0.02  # shares of the whole network's work
CAUTION = 1.2  # times the least work that passes: spent on a wider margin, for harder texts to come
FP32_COST = 3  # of an exit's weight, beside an INT8 one in a layer


class Trial(NamedTuple):
    """What one choice of thresholds does to the validation texts."""

    margin: float
    distances: list[float]  # for each exit
    taken: Array  # [texts]: the number of each one's exit; one past the last is the whole network
    work: float  # as a share of the whole network's


class Judge:
    """The whole network's answers to the validation texts, which exits must match."""

    def __init__(
        self, task: TextInput, logits: Array, distances: Array, truth: Array, lengths: Array
    ) -> None:
        self.contract, self.logits, self.truth, self.lengths = task.contract, logits, truth, lengths
        self.strange = distances > np.quantile(distances, 1 - FALSE_ALARMS)
        self.whole = self.score(logits)

    def score(self, logits: Array) -> Scores:
        shares = softmax(logits.astype(np.float64) / self.contract.temperature, axis=1)
        return score_classifier(
            LabelRows(self.contract.labels, self.truth, shares.argmax(1), shares)
        )

    def answer(self, verdicts: Sequence[Verdict], trial: Trial) -> Array:
        logits = np.stack([*(each.logits.numpy() for each in verdicts), self.logits])
        return np.asarray(logits[trial.taken, np.arange(len(self.truth))])

    def accepts(self, verdicts: Sequence[Verdict], trial: Trial) -> bool:
        logits = self.answer(verdicts, trial)
        spoiled = (self.logits.argmax(1) == self.truth) & (logits.argmax(1) != self.truth)
        missed = self.strange & (trial.taken < len(verdicts))
        old, new = self.whole, self.score(logits)
        return bool(
            spoiled.sum() + 1 <= round(SPOILED_SHARE * len(spoiled))
            and missed.sum() <= MISSED_SHARE * self.strange.sum()
            and all(old[name] - new[name] <= most for name, most in ALLOWED_FALLS.items())
            and all(new[name] - old[name] <= most for name, most in ALLOWED_RISES.items())
        )

    def choose_thresholds(self, verdicts: Sequence[Verdict], costs: Array) -> Trial | None:
        """Finds thresholds that lose nothing for little work, given `estimate_costs`."""
        best = np.stack([each.logits.topk(2).values.numpy() for each in verdicts])
        distances = np.stack([each.distance[:, 0].numpy() for each in verdicts])
        trials = []
        for log_odds, share in product(reversed(MARGINS), reversed(FAMILIAR_SHARES)):
            margin = log_odds * self.contract.temperature
            limits = np.quantile(distances, share, axis=1).clip(max=NOVEL_DISTANCE)
            sure = (best[..., 0] - best[..., 1] > margin) & (distances < limits[:, None])
            taken = np.where(sure.any(0), sure.argmax(0), len(verdicts))
            work = float(costs[taken, np.arange(len(taken))].sum())
            trials.append(Trial(margin, limits.tolist(), taken, work))
        accepts = partial(self.accepts, verdicts)
        if not (least := next(filter(accepts, sorted(trials, key=attrgetter("work"))), None)):
            return None
        near = (trial for trial in trials if trial.work <= CAUTION * least.work)
        return next(filter(accepts, near))  # the strictest come first


def add_exits(
    network: TextClassifier,
    task: TextInput,
    items: EncodedSet,
    training: Array,
    validation: Array,
    held_logits: Array | None = None,
) -> TextInput:
    """Gives a single-label classifier its exits, and returns its task with what was chosen.

    `held_logits` are for a network that has since learned the `validation` texts: its answers to
    them from before. The labels of the `training` texts are not read.
    """

    def conclude(reason: str) -> TextInput:
        progress.print(f"Early exits: {reason}.")
        facts = {"exits": [each.layers for each in network.config.exits], "exits_reason": reason}
        return TextInput(override(task.contract, facts), CLASSIFY, task.tokenizer)

    network.eval().set_exits([])
    encoder, contract = network.config.encoder, task.contract
    short = items.lengths < contract.max_tokens  # so no window of a long text ever leaves
    training, held = training[short[training]], validation[short[validation]]
    if encoder.merges:
        return conclude("none, since the encoder merges tokens")
    if min(len(held), len(training)) < FEWEST_HELD:
        return conclude(f"none, since it takes {FEWEST_HELD} short validation texts to judge them")

    progress.print("Fitting early exits")
    share = TAUGHT_TOKENS / items.lengths[training].sum()
    training = stratified_sample(training, items.targets.clip(0), share)
    stops = sorted({third * encoder.layers // 3 for third in range(3)})
    both, count = np.concatenate([training, held]), len(training)
    *summaries, embeddings = read_summaries(network, items, both, stops)
    with torch.no_grad():
        logits, detector, quantiles = network.head(embeddings), network.detector, contract.novelty
        if detector is None:  # a checkpoint has none, yet its exits must pass strange texts on
            strata, fold = logits.argmax(1).numpy(), np.arange(count, len(both))
            detector, quantiles = fit_text_novelty(embeddings, strata, [fold])
        distances = detector(embeddings)[:, 0]
    whole = logits[count:].numpy() if held_logits is None else held_logits[short[validation]]
    judge = Judge(task, whole, distances[count:].numpy(), items.targets[held], items.lengths[held])

    shares = (logits[:count] / (SOFTENING * contract.temperature)).softmax(1)
    exits: list[Exit] = []
    verdicts: list[Verdict] = []
    chosen, earlier = None, torch.zeros_like(logits)
    for layers, summary in zip(stops, summaries, strict=True):
        torch.manual_seed(layers)
        config = ExitConfig(layers=layers, units=UNITS, tokens=int(judge.lengths.max()))
        exit = Exit(config, encoder.width, len(contract.labels))
        teach_exit(exit, summary[:count], shares)
        votes = calibrate_exit(exit, summary, earlier, distances[:count], quantiles, judge)
        verdict = exit(summary[count:], torch.tensor(judge.lengths), earlier[count:])
        costs = estimate_costs(network, [*exits, exit], judge.lengths)
        trial = judge.choose_thresholds([*verdicts, verdict], costs)
        if trial and trial.work <= (chosen.work if chosen else 1) - LEAST_SAVING_AN_EXIT:
            exits, verdicts, chosen, earlier = [*exits, exit], [*verdicts, verdict], trial, votes
    if not chosen or chosen.work > 1 - LEAST_SAVING:
        return conclude(f"none, since on {len(held):,} validation texts they saved little safely")
    for exit, distance in zip(exits, chosen.distances, strict=True):
        exit.config = override(exit.config, {"margin": chosen.margin, "distance": distance})
    network.set_exits(exits)
    return conclude(describe_exits(network, judge, verdicts, chosen))


def drop_exits(network: TextClassifier, task: TextInput) -> TextInput:
    network.set_exits([])
    task = copy(task)
    task.contract = override(task.contract, {"exits": (), "exits_reason": ""})
    return task


def add_exits_from_data(network: Network, task: Task, data: Holdout) -> Task:
    """Tries exits on an import that can have any, with a part of `data` as validation."""
    if task.kind != "text_classifier" or task.contract.thresholds:
        return task
    assert isinstance(network, TextClassifier) and isinstance(task, TextInput)
    assert isinstance(data, LabelledItems)
    places = {label: place for place, label in enumerate(task.contract.labels)}
    labels = np.array([places.get(each, -1) for each in respell(data.labels, list(places))])
    if not len(known := np.flatnonzero(labels >= 0)):
        return task  # export says what is wrong with the labels
    texts, labels = cast(Corpus, data.items).take(known), labels[known]
    groups = group_texts(texts, labels)
    split = stratified_split(labels, min(1 / 3, MOST_HELD / len(labels)), 0, groups)
    return add_exits(network, task, encode_texts(task, texts, labels), *split)


def read_summaries(
    network: TextClassifier, items: EncodedSet, indices: Array, stops: Sequence[int]
) -> Sequence[Tensor]:
    """Gives what an exit after each of so many layers reads of these texts, then their vectors."""

    def emit(graph: Graph, inputs: Values) -> Values:
        rows, start, parts = inputs | {"x": graph.embedding(network.words, inputs["ids"])}, 0, []
        for stop in stops:
            if stop:
                rows["x"], start = network.emit_layers(graph, rows, Span(start, stop)), stop
            parts.append(graph.pool(rows["x"], rows["lengths"], "mean_max"))
        parts.append(network.emit_heads(graph, rows, start)["embedding"])
        return {"embedding": concat(parts)}

    found = embed_in_int8(network, items, indices, emit)[:, FIRST]
    widths = [2 * network.config.encoder.width] * len(stops)
    return found.split_with_sizes([*widths, network.width], 1)


@torch.enable_grad()
def teach_exit(exit: Exit, summaries: Tensor, shares: Tensor) -> None:
    """Trains an exit's votes towards the whole network's probabilities."""
    centre, spread = summaries.mean(0), summaries.std(0)
    spread = spread + 0.1 * spread.mean() + 1e-6
    inputs, noise = (summaries - centre) / spread, NOISE * torch.randn(4096, len(centre))
    layers = nn.Sequential(exit.hidden, nn.ReLU(), exit.vote)
    optimizer = torch.optim.AdamW(layers.parameters(), weight_decay=0.05, fused=True)
    updates = min(MOST_UPDATES, MOST_EPOCHS * len(inputs) // BATCH)
    order = torch.randperm(updates * BATCH) % len(inputs)
    for update, batch in enumerate(order.split_with_sizes([BATCH] * updates)):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - update / updates)
        optimizer.zero_grad()
        votes = layers(inputs[batch] + noise[torch.randint(len(noise), [BATCH])])
        torch.autograd.backward(nn.functional.cross_entropy(votes, shares[batch]))
        optimizer.step()
    exit.requires_grad_(False)
    exit.hidden.weight.div_(spread)
    exit.hidden.bias.sub_(exit.hidden.weight @ centre)


def calibrate_exit(
    exit: Exit,
    summaries: Tensor,
    earlier: Tensor,
    distances: Tensor,
    quantiles: Sequence[float],
    judge: Judge,
) -> Tensor:
    """Fits an exit's scale and its gauge of novelty, and gives its votes.

    The texts that have `distances` come first, and the judge's follow. On those, the gauge gets the
    mean and the spread of the `quantiles`, so that a `novelty` means the same at every exit.
    """
    count, units = len(distances), exit.hidden(summaries).relu()
    votes: Tensor = exit.vote(units) + earlier
    scale = find_scale(lambda factor: sum_log_loss(factor * votes[count:].numpy(), judge.truth))
    exit.config = override(exit.config, {"scale": scale * judge.contract.temperature})
    read = torch.cat([units, (votes * exit.config.scale).topk(2).values], 1).double()
    known = read[:count] - read[:count].mean(0)
    products = known.T @ known
    products.diagonal().add_(products.diagonal().mean() * len(products) / count / 10 + 1e-9)
    weights = torch.linalg.solve(products, known.T @ distances.double())
    estimates, usual = read[count:] @ weights, np.array(quantiles[1:-1])
    stretch = usual.std() / (estimates.std().item() + 1e-9)
    exit.gauge.weight.copy_(stretch * weights)
    exit.gauge.bias.fill_(usual.mean() - stretch * estimates.mean().item())
    return votes


def estimate_costs(network: TextClassifier, exits: Sequence[Exit], lengths: Array) -> Array:
    """Estimates each text's work at each exit and at the end: [exits + 1, texts].

    The unit is the work of all these texts in the network without exits.
    """
    total = network.config.encoder.layers
    layer, exit = (
        sum(each.numel() for each in part.parameters())
        for part in (network.encoder.layers[0], exits[0])
    )
    layers = np.outer([*(each.config.layers for each in exits), total], lengths)
    asked = np.arange(1, len(exits) + 2).clip(max=len(exits))[:, None]
    return np.asarray((layers + asked * FP32_COST * exit / layer) / (total * lengths.sum()))


def describe_exits(
    network: TextClassifier, judge: Judge, verdicts: Sequence[Verdict], trial: Trial
) -> str:
    stops, total = [each.layers for each in network.config.exits], network.config.encoder.layers
    places = ", ".join(
        f"{np.mean(trial.taken == n):.0%} "
        + (f"after layer {stop}" if stop else "at the word table")
        for n, stop in enumerate(stops)
    )
    mean = np.take([*stops, total], trial.taken).mean()
    old, new = judge.whole, judge.score(judge.answer(verdicts, trial))
    return (
        f"{places}, so a text passes {mean:.1f} of {total} layers on average. On "
        f"{len(trial.taken):,} validation texts, the accuracy is {format_score(new['accuracy'])} "
        f"with them and {format_score(old['accuracy'])} without"
    )
