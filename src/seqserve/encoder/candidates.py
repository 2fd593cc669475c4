"""Labels that come with a request, scored with no training by an NLI model or an embedder.

Either one is made to look like a classifier of those labels: a copy of its encoder gets their
contract, and gives their logits. So windows, segments and explanations need no code here.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from ..core.arrays import Array, Floats, Tensors
from ..core.errors import InputError, quote_value
from ..core.items import Roster, Texts
from ..core.panel import offsets_of, pad_rows
from ..runtime.plan import Runs, blocks
from .input import NO_EXIT, Encoded, Encoder, Gather
from .tokens import TextEncoder, join_lists
from .windows import WindowOptions

HYPOTHESIS = "This example is {}."  # as in transformers' pipeline
PHRASINGS = ("{}", "Topic: {}", "{}?")  # an embedder reads a label in each, and takes the mean
SHARPNESS = 20  # cosines times this are logits, as in sentence-transformers' training
NEIGHBOURS, CROWDING = 5, 0.2  # a label loses this share of its mean cosine with its nearest ones
CACHED_SETS = 8  # of labels, whose vectors each model keeps

_vectors: WeakKeyDictionary[Encoder, dict[tuple[str, ...], tuple[Floats, Floats]]]
_vectors = WeakKeyDictionary()


def find_entailment(labels: Sequence[str]) -> int | None:
    """Gives the place of the label that makes a classifier an NLI model, if it has one."""
    return next((n for n, name in enumerate(labels) if name.lower().startswith("entail")), None)


class Candidates(TextEncoder):
    """A model's encoder for one request, as a classifier of that request's labels."""

    def __init__(self, model: TextEncoder, labels: Sequence[str], independent: bool) -> None:
        vars(self).update(vars(model))  # it shares the tokenizer
        self.model, self.block_tokens = model, model.block_tokens
        changes = {"labels": tuple(labels), "thresholds": (0.5,) * len(labels) * independent}
        self.contract = model.contract.model_copy(update=changes | {"temperature": 1.0})

    @abstractmethod
    def find_logits(self, encoded: Encoded) -> Runs[Floats]:
        """Runs the texts' rows, and gives [rows, labels]."""

    def run_rows(
        self, encoded: Encoded, names: Collection[str], depth: int = NO_EXIT
    ) -> Runs[Tensors]:
        logits = yield from self.find_logits(encoded)
        shares = sigmoid(logits) if self.contract.thresholds else softmax(logits)
        return {"logits": logits, "probabilities": shares}


class Hypotheses(Candidates):
    """An NLI model reads each text with each label's hypothesis, and says whether that follows."""

    def __init__(
        self, model: TextEncoder, labels: Sequence[str], template: str, independent: bool
    ) -> None:
        super().__init__(model, labels, independent)
        # A pair's tokens are those of its first text alone, and then an ending.
        pairs = [("", each) for each in phrase_labels(labels, template)]
        found, start = self.tokenizer.encode_batch_fast(pairs), len(self.tokenizer.encode(""))
        self.lengths = np.array([len(each) - start for each in found], np.int32)
        longest, most = int(self.lengths.max()), self.contract.max_tokens
        if longest > most // 2:
            label = quote_value(labels[int(self.lengths.argmax())])
            raise InputError(
                f"The label {label} takes {longest:,} tokens in its hypothesis. It may take "
                f"{most // 2:,}, half of what the model reads."
            )
        self.contract = self.contract.model_copy(update={"max_tokens": most - longest})
        columns = {"ids": join_lists(each.ids[start:] for each in found)}
        if self.contract.types:
            columns["types"] = join_lists(each.type_ids[start:] for each in found)
        firsts = offsets_of(self.lengths)[:-1]
        self.endings = {name: pad_rows(each, firsts, longest) for name, each in columns.items()}

    def encode(self, texts: Texts, options: WindowOptions) -> Encoded:
        texts = texts.refuse_pairs("an NLI model pairs each text with a label")
        return super().encode(texts, options)

    def count_tokens(self, widths: Array) -> int:
        return int(widths.sum()) * len(self.lengths) + len(widths) * int(self.lengths.sum())

    def find_logits(self, encoded: Encoded) -> Runs[Floats]:
        widths = np.add.outer(encoded.widths, self.lengths).ravel()
        pairs = Encoded(encoded.items, widths, partial(self.join_pairs, encoded.inputs))
        logits = (yield from self.model.run_rows(pairs, ["logits"]))["logits"].astype(np.float64)
        names = self.model.contract.labels
        yes = cast(int, find_entailment(names))
        denials = (n for n, name in enumerate(names) if name.lower().startswith("contradict"))
        no = next(denials, -1 if yes == 0 else 0)
        scores = logits[:, yes] - logits[:, no] if self.contract.thresholds else logits[:, yes]
        return np.asarray(scores / self.model.contract.temperature).reshape(-1, len(self.lengths))

    def join_pairs(self, gather: Gather, pairs: Array) -> Tensors:
        """Makes the graph's inputs for these pairs, which are numbered text by text."""
        text, label = np.divmod(pairs, len(self.lengths))
        texts = gather(text)
        own = texts["lengths"]
        inputs = {"lengths": own + self.lengths[label]}
        steps = np.arange(inputs["lengths"].max())
        for name, endings in self.endings.items():
            first = texts[name].take(steps, axis=1, mode="clip")
            second = endings[label[:, None], (steps - own[:, None]).clip(0, endings.shape[1] - 1)]
            inputs[name] = np.where(steps < own[:, None], first, second)
        return inputs


class LabelVectors(Candidates):
    """An embedder gives each text the label whose vector is nearest to its own."""

    def __init__(self, model: TextEncoder, labels: Sequence[str], templates: Sequence[str]) -> None:
        super().__init__(model, labels, independent=False)
        self.key = (*labels, "", *templates)  # no label is empty
        self.known = _vectors.setdefault(model, {}).get(self.key)
        if self.known is None:
            phrases = [each for template in templates for each in phrase_labels(labels, template)]
            texts = Texts.from_columns(Roster(len(phrases)), np.array(phrases, object))
            self.phrases = model.encode(texts, WindowOptions(window=False))

    def count_tokens(self, widths: Array) -> int:
        return int(widths.sum() + (0 if self.known else self.phrases.widths.sum()))

    def find_logits(self, encoded: Encoded) -> Runs[Floats]:
        if self.known is None:
            self.known = yield from self.embed_labels()
            if len(cache := _vectors[self.model]) >= CACHED_SETS:
                cache.clear()
            cache[self.key] = self.known
        vectors, crowding = self.known
        cosines = np.empty((len(encoded.widths), len(vectors)))
        for block, width in blocks(encoded.widths, self.block_tokens):
            texts = normalize((yield encoded.rows(block, width))["embedding"])
            # Unlike a matrix product, einsum gives a row the same bits in any batch.
            cosines[block] = np.einsum("tw,lw->tl", texts, vectors)
        return SHARPNESS * (cosines - crowding)

    def embed_labels(self) -> Runs[tuple[Floats, Floats]]:
        """Gives each label's vector, and what it loses for lying among similar labels.

        Such a label is near to many texts, and would otherwise take those of its neighbours.
        """
        found = (yield from self.model.run_rows(self.phrases, ["embedding"]))["embedding"]
        count = len(self.contract.labels)
        vectors = normalize(normalize(found).reshape(-1, count, found.shape[1]).sum(0))
        nearest = np.sort(vectors @ vectors.T)[:, -1 - NEIGHBOURS : -1]
        return vectors, CROWDING * nearest.mean(1)


def make_candidates(
    task: Encoder, labels: Sequence[str], template: str | None, multi_label: bool
) -> Candidates:
    if isinstance(task, TextEncoder) and find_entailment(task.contract.labels) is not None:
        return Hypotheses(task, labels, template or HYPOTHESIS, multi_label or len(labels) == 1)
    if task.contract.labels or not isinstance(task, TextEncoder):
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


def phrase_labels(labels: Sequence[str], template: str) -> list[str]:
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
