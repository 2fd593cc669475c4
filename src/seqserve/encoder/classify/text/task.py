"""The task of a text classifier: its contract, its tokenizer, and how it reads items."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import PositiveInt
from tokenizers import Tokenizer

from ....core.errors import InputError, brief
from ....core.items import Inputs, Roster, Texts
from ....io.options import Reading, Source
from ....io.request_items import parse_items
from ..head import HeadContract
from ..options import ClassifyOptions, WindowOptions
from ..task import ClassifierTask, Encoded
from .encoding import STRIDE_SHARE, USUAL_CHARACTERS, TextEncoder
from .probes import PROBES

TOKENIZER = "tokenizer.json"
ITEM_KEYS = {"text", "pair", "id"}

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
    first_row_options = ClassifyOptions(window=False)

    def __init__(
        self, contract: TextContract, folder: Path | None = None, tokenizer: Tokenizer | None = None
    ) -> None:
        super().__init__(contract)
        self.tokenizer = tokenizer or Tokenizer.from_file(str(Path(folder or "", TOKENIZER)))
        self.encoder = TextEncoder(self.tokenizer, contract.max_tokens, contract.types)

    def save(self, folder: Path) -> None:
        """The stored tokenizer truncates, for whoever runs the graph without seqserve."""
        stored = Tokenizer.from_str(self.tokenizer.to_str())
        stored.enable_truncation(self.contract.max_tokens)
        stored.save(str(folder / TOKENIZER), pretty=False)

    def parse(self, items: Sequence[object], first: int = 0) -> Inputs[Texts]:
        roster = Roster(len(items), list_name="texts", first=first)
        if not (parsed := dict(parse_items(items, roster, parse_text))):
            return Inputs(roster, [])
        texts, pairs = np.array(list(parsed.values()), object).T
        places = np.array(list(parsed))
        return Inputs(roster, [Texts(roster=roster, places=places, texts=texts, pairs=pairs)])

    def encode(self, texts: Texts, options: ClassifyOptions) -> Encoded:
        return self.encoder.encode(texts, options, explain=options.explain)

    def estimate_windows(self, texts: Texts, options: WindowOptions) -> int:
        if options.window is False:
            return len(texts)
        size = self.encoder.choose_window(options.window)
        cells = texts.texts if texts.pairs is None else chain(texts.texts, texts.pairs)
        beyond = sum(max(0, len(cell) // USUAL_CHARACTERS - size) for cell in cells)
        return len(texts) + beyond // min(options.stride or int(size * STRIDE_SHARE), size)

    def probes(self) -> list[object]:
        return list(PROBES)

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Texts]]:
        from ....io.texts import read_texts  # Arrow loads only when a table is read

        return (Inputs(texts.roster, [texts]) for texts in read_texts(source, reading))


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
