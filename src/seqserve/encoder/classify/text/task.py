"""The task of a text classifier: tokenizing, truncating, and the spans of an explanation."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from pydantic import PositiveInt
from tokenizers import Encoding, Tokenizer

from ....core.arrays import Array, Tensors
from ....core.console import progress
from ....core.errors import InputError, brief
from ....core.items import Inputs, Roster, Texts
from ....core.panel import offsets_of, padded
from ....io.options import Reading, Source
from ....io.request_items import parse_items
from ....routes.task import Holdout
from ..explain import Occlusion
from ..head import HeadContract
from ..options import ClassifyOptions
from ..task import ClassifierTask, Encoded
from .probes import PROBES

TOKENIZER = "tokenizer.json"
# Only this many characters for each token that fits are tokenized, so a huge text costs no more.
CHARACTERS_A_TOKEN = 16
ITEM_KEYS = {"text", "pair", "id"}
MAX_SPANS = 64  # an explanation of a longer text hides several words at a time

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the models


class TextContract(HeadContract):
    max_tokens: PositiveInt
    types: bool = False  # the graph takes `types`: the sentence that each token is from
    numbered: bool = False  # a data file may give a label as its place in `labels`


class TextTask(ClassifierTask):
    kind = "text_classifier"
    field = "texts"
    Contract = TextContract
    contract: TextContract

    def __init__(
        self, contract: TextContract, folder: Path | None = None, tokenizer: Tokenizer | None = None
    ) -> None:
        super().__init__(contract)
        self.tokenizer = tokenizer or Tokenizer.from_file(str(Path(folder or "", TOKENIZER)))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(contract.max_tokens)

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / TOKENIZER), pretty=False)

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Texts]:
        roster = Roster(len(items), list_name="texts", first=first)
        if not (parsed := dict(parse_items(items, roster, parse_text))):
            return Inputs(roster, [])
        texts, pairs = np.array(list(parsed.values()), object).T
        places = np.array(list(parsed))
        return Inputs(roster, [Texts(roster=roster, places=places, texts=texts, pairs=pairs)])

    def encode(self, texts: Texts, options: ClassifyOptions) -> Encoded:
        limit = self.contract.max_tokens
        encodings, too_long = self.tokenize(texts, with_offsets=options.explain)
        lengths = np.array([len(each) for each in encodings], np.int32)
        blank = np.array([not text.strip() for text in texts.texts])
        texts.warn("empty", blank, "The text is empty, so its answer says nothing about it.")
        texts.refuse(lengths == 0, "the text has no tokens. It takes at least one.")
        if options.truncate:
            message = f"The text was truncated: the model reads {limit} tokens."
            texts.warn("truncated", too_long, message)
        else:
            texts.refuse(
                too_long,
                f"the text is longer than the {limit} tokens that the model reads. "
                "Shorten it, or leave `truncate` on.",
            )
        kept = np.flatnonzero((lengths > 0) & (options.truncate | ~too_long))
        starts, lengths = offsets_of(lengths)[kept], lengths[kept]
        tokens = {"ids": end_to_end(each.ids for each in encodings)}
        if self.contract.types:
            tokens["types"] = end_to_end(each.type_ids for each in encodings)

        def inputs(indices: Array) -> Tensors:
            own = lengths[indices]
            width = max(own.tolist())
            found = {name: padded(each, starts[indices], width) for name, each in tokens.items()}
            return found | {"lengths": own}

        def occlusion(index: int) -> Occlusion:
            return occlude_words(encodings[kept[index]], inputs(np.array([index])))

        return Encoded(texts.take(kept), lengths, inputs, occlusion)

    def tokenize(self, texts: Texts, *, with_offsets: bool) -> tuple[list[Encoding], Array]:
        """Each item's tokens, and whether any of it was left out."""
        most = self.contract.max_tokens * CHARACTERS_A_TOKEN
        pairs = [""] * len(texts) if texts.pairs is None else texts.pairs
        given = list(zip(texts.texts, pairs, strict=True))
        parts = [(text[:most], pair[:most]) if pair else text[:most] for text, pair in given]
        # Unlike `encode`, these let other threads run meanwhile.
        encode = self.tokenizer.encode_batch if with_offsets else self.tokenizer.encode_batch_fast
        encodings = encode(parts)
        cut = [len(text) > most or len(pair) > most for text, pair in given]
        return encodings, np.logical_or(cut, [bool(each.overflowing) for each in encodings])

    def probes(self) -> list[object]:
        return list(PROBES)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Texts]]:
        from ....io.texts import read_texts  # Arrow loads only when a table is read

        return (Inputs(texts.roster, [texts]) for texts in read_texts(source, reading))

    def read_holdout(self, source: Source, reading: Reading, evaluation: object = None) -> Holdout:
        from ....io.label_sets import join_labels, split_labels
        from ....io.texts import read_labelled_texts

        known, multi_label = self.contract.labels, bool(self.contract.thresholds)
        texts = read_labelled_texts(source, reading, multi_label=multi_label, known=known)
        progress.print("\n".join(texts.notes))
        sets = [split_labels(cell) if multi_label else [cell] for cell in texts.labels]
        by_number = {str(place): label for place, label in enumerate(known)}
        numbered = self.contract.numbered and set(chain(*sets)) <= by_number.keys() - set(known)
        if numbered:
            progress.print(f"The labels count from 0 through {brief(list(known))}.")
            sets = [[by_number[label] for label in each] for each in sets]
        return self.holdout(texts.items, list(map(join_labels if multi_label else "".join, sets)))


def end_to_end(lists: Iterable[list[int]]) -> Array:
    return np.fromiter(chain.from_iterable(lists), np.int32)


def parse_text(item: object) -> tuple[str, str]:
    """The text, and the second of a pair or else an empty one."""
    text, pair = item, None
    if not isinstance(item, str) and isinstance(item, Mapping) and item.keys() <= ITEM_KEYS:
        text, pair = item.get("text"), item.get("pair")
    if not isinstance(text, str) or not isinstance(pair, str | None):
        raise InputError(
            f"the item is {brief(item)}. "
            'It takes a string, or {"text": ..., "pair": ..., "id": ...}.'
        )
    try:
        (text + (pair or "")).encode()
    except UnicodeError:
        raise InputError("the text holds half of a surrogate pair. Send valid Unicode.") from None
    return text, pair or ""


def occlude_words(encoding: Encoding, row: Tensors) -> Occlusion:
    """Leaves out each word of `text` in turn. The `pair` always stays whole."""
    word_ids, sentences, offsets = encoding.word_ids, encoding.sequence_ids, encoding.offsets
    places = (place for place, sentence in enumerate(sentences) if sentence == 0)
    words = [list(tokens) for _, tokens in groupby(places, word_ids.__getitem__)]
    size = max(1, -(-len(words) // MAX_SPANS))
    runs = [words[start : start + size] for start in range(0, len(words), size)]
    tokens = [slice(run[0][0], run[-1][-1] + 1) for run in runs]

    def hide(span: int, _: int) -> Tensors:
        whole = {name: array for name, array in row.items() if name != "lengths"}
        inputs = {name: np.delete(array, tokens[span], axis=1) for name, array in whole.items()}
        return inputs | {"lengths": np.array([inputs["ids"].shape[1]], np.int32)}

    return Occlusion([(offsets[span.start][0], offsets[span.stop - 1][1]) for span in tokens], hide)
