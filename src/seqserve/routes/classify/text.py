"""The task of a text classifier: tokenizing, truncating, and the spans of an explanation."""

import os
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from tokenizers import Encoding, Tokenizer

from ...data.console import progress
from ...data.errors import InputError, brief
from ...data.record import Record
from ...runtime.plan import Plan, Rows
from ...tables.options import Reading, Source
from ...tables.sequences import parse_id
from ..task import Holdout, Options, Task
from .holdout import LabelledHoldout
from .plan import Classes, ClassPlan, ExplainPlan, Occlusion
from .text_probes import PROBES

TOKENIZER = "tokenizer.json"
# Only this many characters for each token that fits are tokenized, so a huge text costs no more.
CHARACTERS_A_TOKEN = 16
MAX_SPANS = 64  # an explanation of a longer text hides several words at a time

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # texts come one at a time


class TextContract(Record):
    labels: tuple[str, ...]
    max_tokens: PositiveInt
    types: bool = False  # the graph takes `types`: the sentence that each token is from
    numbered: bool = False  # a data file may give a label as its place in `labels`
    temperature: PositiveFloat = 1.0


class TextTask(Task):
    kind = "text_classifier"
    route = "classify"
    field = "texts"
    Contract = TextContract
    contract: TextContract

    def __init__(
        self, contract: TextContract, folder: Path | None = None, tokenizer: Tokenizer | None = None
    ) -> None:
        super().__init__(contract)
        self.classes = Classes(contract.labels, contract.temperature)
        self.tokenizer = tokenizer or Tokenizer.from_file(str(Path(folder or "", TOKENIZER)))
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(contract.max_tokens)

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / TOKENIZER), pretty=False)

    def prepare(self, item: object, options: Options) -> Plan:
        texts, id = parse_text(item)
        limit = self.contract.max_tokens
        parts = tuple(text[: limit * CHARACTERS_A_TOKEN] for text in texts)
        try:  # unlike `encode`, this lets other threads run meanwhile
            (encoding,) = self.tokenizer.encode_batch([parts if parts[1:] else parts[0]])
        except (TypeError, UnicodeError):
            raise InputError(
                "the text holds half of a surrogate pair. Send valid Unicode."
            ) from None
        if not len(encoding):
            raise InputError("the text has no tokens. It takes at least one.")
        warnings = []
        if encoding.overflowing or parts != texts:
            if not options.truncate:
                raise InputError(
                    f"the text is longer than the {limit} tokens that the model reads. "
                    "Shorten it, or leave `truncate` on."
                )
            warnings.append(f"The text was truncated: the model reads {limit} tokens.")
        rows = self.rows(encoding)
        if options.explain:
            return ExplainPlan(self.classes, rows, options, occlusion(encoding, rows), id, warnings)
        return ClassPlan(self.classes, rows, options, id, warnings)

    def rows(self, encoding: Encoding) -> Rows:
        inputs = {"ids": [encoding.ids], "lengths": [len(encoding)]}
        if self.contract.types:
            inputs["types"] = [encoding.type_ids]
        arrays = {name: np.array(values, np.int32) for name, values in inputs.items()}
        return Rows(arrays, 1, len(encoding))

    def probes(self) -> list[object]:
        return list(PROBES)

    def read_items(self, source: Source, reading: Reading) -> Iterator[object]:
        from ...tables.texts import read_texts

        return read_texts(source, reading)

    def read_holdout(self, path: Path, reading: Reading) -> Holdout:
        from ...tables.texts import read_labelled_texts

        texts = read_labelled_texts(path, reading)
        progress.print("\n".join(texts.notes))
        labels, known = texts.labels, self.contract.labels
        by_number = {str(place): label for place, label in enumerate(known)}
        if self.contract.numbered and set(labels) <= by_number.keys() - set(known):
            progress.print(f"The labels count from 0 through {brief(list(known))}.")
            labels = [by_number[label] for label in labels]
        return LabelledHoldout(texts.items, labels)


def parse_text(item: object) -> tuple[tuple[str, ...], str | int | None]:
    """One text or the two of a pair, and the item's id."""
    if isinstance(item, str):
        return (item,), None
    if isinstance(item, Mapping) and item.keys() <= {"text", "pair", "id"}:
        text, pair = item.get("text"), item.get("pair")
        if isinstance(text, str) and isinstance(pair, str | None):
            return (text, pair) if pair else (text,), parse_id(item.get("id"))
    raise InputError(
        f'the item is {brief(item)}. It takes a string, or {{"text": ..., "pair": ..., "id": ...}}.'
    )


def occlusion(encoding: Encoding, rows: Rows) -> Occlusion:
    """Leaves out each word of `text` in turn. The `pair` always stays whole."""
    word_ids, sentences, offsets = encoding.word_ids, encoding.sequence_ids, encoding.offsets
    places = (place for place, sentence in enumerate(sentences) if sentence == 0)
    words = [list(tokens) for _, tokens in groupby(places, word_ids.__getitem__)]
    size = max(1, -(-len(words) // MAX_SPANS))
    runs = [words[start : start + size] for start in range(0, len(words), size)]
    tokens = [slice(run[0][0], run[-1][-1] + 1) for run in runs]

    def hide(span: int, _: int) -> Rows:
        whole = {name: array for name, array in rows.inputs.items() if name != "lengths"}
        inputs = {name: np.delete(array, tokens[span], axis=1) for name, array in whole.items()}
        width = inputs["ids"].shape[1]
        return Rows(inputs | {"lengths": np.array([width], np.int32)}, 1, width)

    return Occlusion([(offsets[span.start][0], offsets[span.stop - 1][1]) for span in tokens], hide)
