"""Labels that come with a request, scored with no training by an NLI model or an embedder.

Either one is made to look like a classifier of those labels: its task gets their contract, and each
run of its graph gives their logits. So windows, segments and explanations need no code here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from ..core.arrays import Array, Floats, Tensors
from ..core.errors import InputError, quote_value
from ..core.items import Inputs, Texts
from ..core.panel import offsets_of, pad_rows
from ..runtime.plan import Rows, Runs
from .input import Encoded, Input
from .tokens import TextEncoder, join_lists
from .windows import WindowOptions

HYPOTHESIS = "This example is {}."  # as in transformers' pipeline
PHRASINGS = ("{}", "Topic: {}", "{}?")  # an embedder reads a label in each, and takes the mean
SHARPNESS = 20  # cosines times this are logits, as in sentence-transformers' training
NEIGHBOURS, CROWDING = 5, 0.2  # a label loses this share of its mean cosine with its nearest ones
CACHED_SETS = 8  # of labels, whose vectors each model keeps

Result = TypeVar("Result")

_vectors: WeakKeyDictionary[Input, dict[tuple[str, ...], tuple[Floats, Floats]]]
_vectors = WeakKeyDictionary()


def find_entailment(labels: Sequence[str]) -> int | None:
    """Gives the place of the label that makes a classifier an NLI model, if it has one."""
    return next((n for n, name in enumerate(labels) if name.lower().startswith("entail")), None)


class Candidates(ABC):
    """One request's labels. `task` is the model's own, as a classifier of them."""

    def __init__(self, task: Input, labels: Sequence[str], independent: bool) -> None:
        self.model, self.task, self.independent = task, copy(task), independent
        changes = {"labels": tuple(labels), "thresholds": (0.5,) * len(labels) * independent}
        self.task.contract = task.contract.model_copy(update=changes | {"temperature": 1.0})

    def select(self, inputs: Inputs[Texts]) -> Inputs[Texts]:
        """Refuses the texts that this model cannot label."""
        return inputs

    @abstractmethod
    def count_tokens(self, rows: int, tokens: int) -> int:
        """Counts the tokens that the model reads for rows that hold `tokens` of their own."""

    @abstractmethod
    def find_logits(self, rows: Rows, items: Texts) -> Runs[Floats]:
        """Runs a block of texts' rows, and gives [rows, labels]."""

    def intercept(
        self, answer: Callable[[Encoded], Runs[Result]], encoded: Encoded
    ) -> Runs[Result]:
        """Follows a head's runs, and gives it the labels' outputs in place of the graph's own."""
        runs, outputs = answer(encoded), cast(Tensors, None)
        while True:
            try:
                rows = runs.send(outputs)
            except StopIteration as done:
                return cast(Result, done.value)
            logits = yield from self.find_logits(rows, cast(Texts, encoded.items))
            shares = sigmoid(logits) if self.independent else softmax(logits)
            outputs = {"logits": logits, "probabilities": shares}


class Hypotheses(Candidates):
    """An NLI model reads each text with each label's hypothesis, and says whether that follows."""

    def __init__(self, task: Any, labels: Sequence[str], template: str, independent: bool) -> None:
        super().__init__(task, labels, independent)
        own: TextEncoder = task.encoder
        # A pair's tokens are those of its first text alone, and then an ending.
        found = own.tokenizer.encode_batch_fast([("", each) for each in phrase(labels, template)])
        start = len(own.tokenizer.encode(""))
        self.lengths = np.array([len(each) - start for each in found], np.int32)
        if (longest := int(self.lengths.max())) > own.max_tokens // 2:
            label = quote_value(labels[int(self.lengths.argmax())])
            raise InputError(
                f"The label {label} takes {longest:,} tokens in its hypothesis. It may take "
                f"{own.max_tokens // 2:,}, half of what the model reads."
            )
        firsts = offsets_of(self.lengths)[:-1]
        self.endings = {
            name: pad_rows(
                join_lists(getattr(each, field)[start:] for each in found), firsts, longest
            )
            for name, field in zip(own.names, ("ids", "type_ids"), strict=False)
        }
        shorter = cast(Any, self.task).encoder = copy(own)
        shorter.max_tokens -= longest

    def select(self, inputs: Inputs[Texts]) -> Inputs[Texts]:
        message = "an NLI model pairs each text with a label. Leave out its `pair`."
        single = (
            texts if texts.pairs is None else texts.refuse(texts.pairs != "", message)
            for texts in inputs.groups
        )
        return replace(inputs, groups=list(filter(len, single)))

    def count_tokens(self, rows: int, tokens: int) -> int:
        return tokens * len(self.lengths) + rows * int(self.lengths.sum())

    def find_logits(self, rows: Rows, items: Texts) -> Runs[Floats]:
        widths = np.add.outer(rows.inputs["lengths"], self.lengths).ravel()
        pairs = Encoded(items, widths, partial(self.join_pairs, rows.inputs))
        logits = (yield from self.model.run_rows(pairs, ["logits"]))["logits"].astype(np.float64)
        names = self.model.contract.labels
        yes = cast(int, find_entailment(names))
        denials = (n for n, name in enumerate(names) if name.lower().startswith("contradict"))
        no = next(denials, -1 if yes == 0 else 0)
        scores = logits[:, yes] - logits[:, no] if self.independent else logits[:, yes]
        return np.asarray(scores / self.model.contract.temperature).reshape(rows.count, -1)

    def join_pairs(self, texts: Tensors, pairs: Array) -> Tensors:
        """Makes the graph's inputs for these pairs, which are numbered text by text."""
        text, label = np.divmod(pairs, len(self.lengths))
        own = texts["lengths"][text]
        inputs = {"lengths": own + self.lengths[label]}
        steps = np.arange(inputs["lengths"].max())
        for name, endings in self.endings.items():
            first = texts[name][text[:, None], steps.clip(max=texts[name].shape[1] - 1)]
            second = endings[label[:, None], (steps - own[:, None]).clip(0, endings.shape[1] - 1)]
            inputs[name] = np.where(steps < own[:, None], first, second)
        return inputs


class LabelVectors(Candidates):
    """An embedder gives each text the label whose vector is nearest to its own."""

    def __init__(self, task: Input, labels: Sequence[str], templates: Sequence[str]) -> None:
        super().__init__(task, labels, independent=False)
        self.key = (*labels, "", *templates)  # no label is empty
        self.known = _vectors.setdefault(task, {}).get(self.key)
        self.encoded: list[Encoded] = []
        if self.known is None:
            phrases = [each for template in templates for each in phrase(labels, template)]
            self.encoded = task.encode_all(task.parse(phrases), WindowOptions(window=False))

    def count_tokens(self, rows: int, tokens: int) -> int:
        return tokens + sum(each.cost for each in self.encoded)

    def find_logits(self, rows: Rows, items: Texts) -> Runs[Floats]:
        if self.known is None:
            self.known = yield from self.embed_labels()
            if len(cache := _vectors[self.model]) >= CACHED_SETS:
                cache.clear()
            cache[self.key] = self.known
        vectors, crowding = self.known
        texts = normalize((yield rows)["embedding"])
        # Unlike a matrix product, einsum gives a row the same bits in any batch.
        return np.asarray(SHARPNESS * (np.einsum("tw,lw->tl", texts, vectors) - crowding))

    def embed_labels(self) -> Runs[tuple[Floats, Floats]]:
        """Gives each label's vector, and what it loses for lying among similar labels.

        Such a label is near to many texts, and would otherwise take those of its neighbours.
        """
        found = (yield from self.model.run_rows(self.encoded[0], ["embedding"]))["embedding"]
        count = len(self.task.contract.labels)
        vectors = normalize(normalize(found).reshape(-1, count, found.shape[1]).sum(0))
        nearest = np.sort(vectors @ vectors.T)[:, -1 - NEIGHBOURS : -1]
        return vectors, CROWDING * nearest.mean(1)


def make_candidates(
    task: Input, labels: Sequence[str], template: str | None, multi_label: bool
) -> Candidates:
    if task.field == "texts" and find_entailment(task.contract.labels) is not None:
        return Hypotheses(task, labels, template or HYPOTHESIS, multi_label or len(labels) == 1)
    if task.contract.labels:
        raise InputError(
            "`candidate_labels` needs an NLI model or an embedder. This model has labels of its "
            f"own: {quote_value(list(task.contract.labels))}."
        )
    if multi_label or len(labels) == 1:
        raise InputError(
            "An embedder chooses one of two or more `candidate_labels`. To judge each label by "
            "itself, as `multi_label` does, use an NLI model."
        )
    return LabelVectors(task, labels, [template] if template else PHRASINGS)


def phrase(labels: Sequence[str], template: str) -> list[str]:
    """Puts each label in the template, with `card_arrival` as "card arrival"."""
    return [template.replace("{}", label.replace("_", " ").strip()) for label in labels]


def normalize(vectors: Array) -> Floats:
    """Scales each row to length 1."""
    rows = vectors.astype(np.float64)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30))


def softmax(logits: Array) -> Floats:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))


def sigmoid(logits: Array) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
