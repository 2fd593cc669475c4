"""Trains a tagger: a pretrained encoder, with a head that tags each word as part of an entity."""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from seqserve.core.arrays import Array, Tensors
from seqserve.core.console import progress
from seqserve.core.items import Corpus
from seqserve.core.panel import offsets_of
from seqserve.encoder.entities import EntityOptions, find_words, join_entities
from seqserve.encoder.text import TextInput
from seqserve.evaluate.items import EntityHoldout, number_spans
from seqserve.evaluate.learned import digest_items
from seqserve.evaluate.metrics import EntityRows, micro_f1
from seqserve.io.entities import OUTSIDE, list_entity_labels, read_marked_texts
from seqserve.runtime.plan import blocks

from ...models.text import TextClassifier
from ..heads import fit_by_lbfgs
from ..job import Job, TrainingConfig
from ..loop import Batch, ItemObjective, TrainingSet, as_batch, check_device, in_groups, to_device
from ..splits import group_texts, stratified_split
from ..trainer import Trained, Trainer
from .objective import SCORED_TOKENS
from .start import TAGGING, choose_base, start_tagger
from .trainer import GPU_BUDGETS, MOST_EPOCHS, VALIDATION_ITEMS, VALIDATION_SHARE

UNTAGGED = -100  # a token that starts no word, or that another window answers for
TUNING_RATE, SCRATCH_RATE = 1.5e-4, 2e-3
BATCH_TOKENS, TRAINING_TOKENS = 256, 160_000  # a file with more still gets one whole epoch
PLAIN_SHARE = 1 / 3  # an epoch's rows without an entity, for each row with one
FROZEN_SHARE = 1 / 4  # of a pretrained encoder's layers, from the first
HEAD_WORDS = 20_000  # that a new head is first fitted on
HEAD_PENALTY = 30.0  # on its squared weights, beside the loss summed over words
SHIFTS = np.arange(-3, 3.1, 0.25)  # tried on the logit of the tag O
FEWEST_ENTITIES = 50  # among the validation texts, to choose a shift by


class TaggedRows(TrainingSet):
    """Texts in the windows that the served model reads, with a tag for each word's first token."""

    def __init__(self, task: TextInput, items: Corpus) -> None:
        inputs = task.parse(items)
        groups = task.encode_all(inputs, EntityOptions())
        inputs.roster.raise_first()
        (self.encoded,), self.contract = groups, task.contract
        self.tags, self.lengths = task.contract.labels, self.encoded.widths
        self.offsets, self.words = offsets_of(self.lengths), find_words(self.encoded)
        self.labels = list_entity_labels(self.tags)
        self.spans, self.count = number_spans(items.labels.tolist(), self.labels), len(items)
        self.targets = np.full(self.offsets[-1], UNTAGGED)
        self.targets[self.words.tokens] = self.tag_words()

    def tag_words(self) -> Array:
        """Gives each word's place in `tags`. A word belongs to a span that covers any of it."""
        words, (owners, starts, ends, labels) = self.words, self.spans.T
        word_starts, word_ends = (
            (words.owners << 32) + each for each in (words.starts, words.ends)
        )
        firsts = word_ends.searchsorted((owners << 32) + starts, side="right")
        stops = word_starts.searchsorted((owners << 32) + ends)
        tags = np.full(len(word_starts), self.tags.index(OUTSIDE))
        for first, stop, label in zip(firsts, stops, labels, strict=True):
            tags[first:stop] = self.tags.index(f"I-{self.labels[label]}")
            tags[first : min(stop, first + 1)] = self.tags.index(f"B-{self.labels[label]}")
        whole = np.isin((owners << 32) + starts, word_starts)
        whole &= np.isin((owners << 32) + ends, word_ends)
        if (cut := int((~whole).sum())) > 0.05 * len(whole):
            progress.print(
                f"{cut:,} of {len(whole):,} entities start or end inside a word, and a tagger "
                "marks whole words. Check that each `end` is the character after the last one."
            )
        return tags

    def inputs(self, indices: Array) -> Tensors:
        return self.encoded.inputs(indices)

    def batch(self, indices: Array) -> Batch:
        steps = np.arange(self.lengths[indices].max())
        targets = self.targets.take(self.offsets[indices, None] + steps, mode="clip")
        targets[steps >= self.lengths[indices, None]] = UNTAGGED
        return as_batch(self.inputs(indices) | {"targets": targets})

    def has_entity(self) -> Array:
        """Marks the rows that hold an entity."""
        named = (self.targets != UNTAGGED) & (self.targets != self.tags.index(OUTSIDE))
        return np.asarray(np.logical_or.reduceat(named, self.offsets[:-1]))

    @torch.no_grad()
    def predict_words(self, network: TextClassifier) -> Array:
        """Gives the logits [words, tags]."""
        logits = np.zeros((len(self.targets), len(self.tags)), np.float32)
        for block, _ in blocks(self.lengths, SCORED_TOKENS):
            found = network(to_device(self.batch(block), network))["logits"].cpu().numpy()
            for row, own in zip(block, found, strict=True):
                logits[self.offsets[row] : self.offsets[row + 1]] = own[: self.lengths[row]]
        return np.asarray(logits[self.words.tokens])

    def score_words(self, logits: Array) -> float:
        """Gives the entity F1 of these logits."""
        found, _ = join_entities(self.words, logits, self.contract)
        return micro_f1(EntityRows(self.labels, self.count, self.spans, found))


class TaggingObjective(ItemObjective[TextClassifier]):
    """Rows without an entity teach little, so each epoch reads only a fresh sample of them."""

    restore_best = False  # the validation loss rises while the F1 still does

    def __init__(self, training: TaggedRows, validation: TaggedRows | None, size: int) -> None:
        named = training.has_entity()
        super().__init__(training, np.flatnonzero(named), size)
        self.validation, self.plain = validation, np.flatnonzero(~named)
        self.sampled = min(len(self.plain), math.ceil(PLAIN_SHARE * len(self.training)))
        self.steps_per_epoch = math.ceil((len(self.training) + self.sampled) / size)

    def draw_groups(self, rng: np.random.Generator) -> list[Array]:
        rows = np.concatenate([self.training, rng.permutation(self.plain)[: self.sampled]])
        return in_groups(rng.permutation(rows), self.batch_size)

    def loss(self, network: TextClassifier, batch: Batch) -> Tensor:
        logits, targets = network(batch)["logits"].flatten(0, 1), batch["targets"].flatten()
        total = functional.cross_entropy(logits, targets, ignore_index=UNTAGGED, reduction="sum")
        return total / (targets != UNTAGGED).sum().clamp(min=1)

    def validate(self, network: TextClassifier) -> dict[str, float] | None:
        if (held := self.validation) is None:
            return None
        logits, targets = held.predict_words(network), held.targets[held.words.tokens]
        loss = functional.cross_entropy(torch.from_numpy(logits), torch.from_numpy(targets))
        return {"loss": loss.item(), "entity_f1": held.score_words(logits)}


def fit_tags(head: nn.Linear, features: Tensor, tags: Tensor) -> None:
    """Fits `head` to words' tags. With each feature standardized, one penalty suits all."""
    priors = (tags.bincount(minlength=head.out_features) + 1).log().log_softmax(0)

    def compute_loss(logits: Tensor) -> Tensor:
        # A tag that no word has would send its bias to minus infinity.
        penalty = HEAD_PENALTY * head.weight.square().sum() + (head.bias - priors).square().mean()
        return functional.cross_entropy(logits, tags) + penalty / len(tags)

    head.bias.data.copy_(priors)
    spread = features.std(0, correction=0).clamp(min=1e-3)
    fit_by_lbfgs(head, features, spread, compute_loss, max_iter=40)


class TaggerTrainer(Trainer):
    network: TextClassifier
    objective: TaggingObjective

    def __init__(self, job: Job) -> None:
        self.items = read_marked_texts(job.table, job.reading)
        spans, config = self.items.labels, job.configure(TrainingConfig())
        check_device(config)
        # Each text is filed under its rarest label, so that every label keeps a text to learn from.
        counts = Counter(span.label for each in spans for span in each)
        labels = sorted(counts)
        rarity = {each: n for n, each in enumerate(sorted(labels, key=lambda x: -counts[x]), 1)}
        strata = np.array([max((rarity[span.label] for span in each), default=0) for each in spans])
        share = min(VALIDATION_SHARE, VALIDATION_ITEMS / len(spans))
        parts = stratified_split(strata, share, config.seed, group_texts(self.items, strata))
        learned, held = map(self.items.take, parts)
        self.holdout = EntityHoldout(held, held.labels.tolist()) if any(held.labels) else None

        torch.manual_seed(config.seed)
        self.job = job = choose_base(job, self.items, TAGGING)
        start = start_tagger(job, learned, labels)
        self.network, self.task, self.source, new_head = start
        self.check_test(self.task)
        training = TaggedRows(self.task, learned)
        validation = TaggedRows(self.task, held) if self.holdout else None
        if self.source and not self.network.words.requires_grad:  # else every layer is tuned
            self.freeze_lowest_layers()

        tokens = training.lengths.mean()
        recipe = TrainingConfig(
            learning_rate=start.adapt_rate(TUNING_RATE) if self.source else SCRATCH_RATE,
            batch_size=int(np.clip(BATCH_TOKENS / tokens, 4, 16)),
            schedule="linear",
        )
        size = job.configure(recipe).batch_size
        self.objective = TaggingObjective(training, validation, size)
        budget = TRAINING_TOKENS * (GPU_BUDGETS if config.device == "cuda" or not job.base else 1)
        epochs = round(budget / (self.objective.steps_per_epoch * size * tokens))
        self.config = job.configure(recipe, epochs=min(max(1, epochs), MOST_EPOCHS))
        if new_head:
            self.fit_new_head()

    def fit_new_head(self) -> None:
        """Fits a new head on the frozen encoder, which an unfitted one's errors would undo."""
        network, features, tags = self.network.to(self.config.device).eval(), [], []
        with torch.no_grad():
            for batch in self.objective.batches(np.random.default_rng(self.config.seed)):
                tagged = batch["targets"] != UNTAGGED
                features.append(network.features(to_device(batch, network)).cpu()[tagged])
                tags.append(batch["targets"][tagged])
                if sum(map(len, tags)) >= HEAD_WORDS:
                    break
        fit_tags(network.cpu().head, torch.cat(features), torch.cat(tags))

    def freeze_lowest_layers(self) -> None:
        """Freezes them and all below them, so that no gradient is computed there."""
        layers = self.network.encoder.layers
        for name, tensor in self.network.named_parameters():
            tensor.requires_grad_(name.startswith(("head.", "pooler.")))
        layers[int(FROZEN_SHARE * len(layers)) :].requires_grad_(True)

    def train(self) -> Trained:
        log = self.fit(self.objective)
        if (held := self.objective.validation) and len(held.spans) >= FEWEST_ENTITIES:
            self.balance_head(held)
        facts = {"items": len(self.items)}
        return self.conclude(self.task, log, facts, self.holdout, digest_items(self.items))

    @torch.no_grad()
    def balance_head(self, held: TaggedRows) -> None:
        """Shifts the logit of O to where precision and recall give the best validation F1."""
        logits, outside = held.predict_words(self.network), np.equal(held.tags, OUTSIDE)
        scores = [held.score_words(logits + shift * outside) for shift in SHIFTS]
        steadied = np.convolve(scores, np.hanning(9), "same")  # single entities make it jagged
        best = (steadied - 1e-6 * np.abs(SHIFTS)).argmax()
        self.network.head.bias[held.tags.index(OUTSIDE)] += SHIFTS[best]
