"""The input for texts and pairs of texts: a request's items, a table's columns, and probes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..core.console import progress
from ..core.errors import InputError, quote_value
from ..core.items import Corpus, Inputs, Roster, Texts, check_unicode, list_ids, parse_items
from ..io.options import Reading, Source
from ..task import Route
from .input import Input
from .tokens import TextContract, TextEncoder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER = "tokenizer.json"
ITEM_KEYS = {"text", "pair", "id"}
# Made-up texts of many kinds and lengths, for checking a model that comes with no data.
PROBES = (
    "A charming film, with a cast that clearly enjoyed making it.",
    "Dull.",
    "",
    "My card was charged twice on 14 March. How do I get the second $38.20 back?",
    "The parcel arrived late, the box was crushed, and nobody answered the phone.",
    "not bad at all, though the last half hour drags",
    "Shares rose 3% after the central bank left interest rates unchanged on Thursday.",
    "WHY does the app log me out EVERY time I update it?!",
    "Works as described. Would buy again :)",
    "The committee will publish its findings once both laboratories have repeated the test; "
    "until then, the older guidance stays in force, and clinics should keep their records.",
    "Das Essen war kalt, aber der Kellner war freundlich.",
    "送餐很快，味道也不错。",  # noqa: RUF001
    {"text": "Where can I change my address?", "pair": "Open Settings, then choose Profile."},
    "They trailed by two goals at half time and still won, which says more about the visitors' "
    "defence than about any plan. I wanted to love it. I left tired, cold and a little bored, "
    "and yet on the train home I kept thinking about that one perfect pass.",
)


os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores belong to the models


class TextInput(TextEncoder, Input):
    name = "text"
    quick_bytes = 4096
    Contract = TextContract

    def __init__(self, contract: TextContract, head: Route, tokenizer: "Tokenizer") -> None:
        Input.__init__(self, contract, head)
        TextEncoder.__init__(self, contract, tokenizer)

    @classmethod
    def open(cls, contract: Any, route: Route, folder: Path) -> Self:
        from tokenizers import Tokenizer  # only a text model waits for it

        return cls(contract, route, Tokenizer.from_file(str(folder / TOKENIZER)))

    def save(self, folder: Path) -> None:
        """Stores a tokenizer that truncates, for whoever runs the graph without seqserve."""
        stored = self.tokenizer.from_str(self.tokenizer.to_str())
        stored.enable_truncation(self.contract.max_tokens)
        stored.save(str(folder / TOKENIZER), pretty=False)

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Texts]:
        if isinstance(items, Corpus):
            roster = Roster(len(items), list_ids(items.ids), "texts", first)
            return Inputs(roster, [Texts.from_columns(roster, items.texts, items.pairs)])
        roster = Roster(len(items), list_name="texts", first=first)
        if not (parsed := dict(parse_items(items, roster, parse_text))):
            return Inputs(roster, [])
        texts, pairs = np.array(list(parsed.values()), object).T
        places = np.array(list(parsed))
        return Inputs(roster, [Texts(roster=roster, places=places, texts=texts, pairs=pairs)])

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Texts]]:
        from ..io.texts import read_texts  # the readers load only when a table is read

        return (Inputs(texts.roster, [texts]) for texts in read_texts(source, reading))

    def read_labelled(self, source: Source, reading: Reading) -> Corpus:
        from ..io.cells import join_labels, split_labels
        from ..io.texts import read_labelled_texts

        known, multi_label = self.contract.labels, bool(self.contract.thresholds)
        texts = read_labelled_texts(source, reading, multi_label=multi_label, known=known)
        progress.print("\n".join(texts.notes))
        sets = [split_labels(cell) if multi_label else [cell] for cell in texts.labels]
        by_number = {str(place): label for place, label in enumerate(known)}
        if self.contract.numbered and set(chain(*sets)) <= by_number.keys() - set(known):
            progress.print(f"The labels count from 0 through {quote_value(list(known))}.")
            sets = [[by_number[label] for label in each] for each in sets]
        labels = list(map(join_labels if multi_label else "".join, sets))
        return replace(texts, labels=np.array(labels, object))

    def probes(self) -> list[object]:
        return [each for each in PROBES if self.head.takes_pairs or isinstance(each, str)]


def parse_text(item: object) -> tuple[str, str]:
    """Gives an item's text, and the second of a pair or else an empty one."""
    text, pair = item, None
    if not isinstance(item, str) and isinstance(item, Mapping) and item.keys() <= ITEM_KEYS:
        text, pair = item.get("text"), item.get("pair")
    if not isinstance(text, str) or not isinstance(pair, str | None):
        raise InputError(
            f"the item is {quote_value(item)}. "
            'It takes a string, or {"text": ..., "pair": ..., "id": ...}.'
        )
    check_unicode(text + (pair or ""))
    return text, pair or ""
