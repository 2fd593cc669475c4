"""The input for texts and pairs of texts: their contract, their tokenizer and their reading."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, PositiveInt

from ..core.arrays import Tensors
from ..core.errors import InputError, quote_value
from ..core.items import Corpus, Inputs, Roster, Texts, check_unicode, parse_items
from ..io.options import Reading, Source
from ..task import Facts, Route, list_names
from .input import Encoded, EncoderContract, Input
from .tokens import STRIDE_SHARE, USUAL_CHARACTERS, TextEncoder
from .windows import WindowOptions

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


class TextContract(EncoderContract):
    max_tokens: PositiveInt
    types: bool = False  # the graph takes `types`: the sentence that each token is from
    numbered: bool = False  # a data file may give a label as its place in `labels`
    prompts: dict[str, str] = Field({})  # by name: what an embedder learned to read before a text
    default_prompt: str | None = None

    def describe(self) -> Facts:
        named = [name + " (the default)" * (name == self.default_prompt) for name in self.prompts]
        facts = {"length": f"it reads up to {self.max_tokens:,} tokens"}
        return facts | ({"prompts": list_names(named)} if any(self.prompts.values()) else {})

    def find_prompt(self, name: str | None) -> str:
        """Gives the prompt of this name. None is the default one, and an empty name is none."""
        name = self.default_prompt if name is None else name
        if name and name not in self.prompts:
            raise InputError(
                f"`prompt` is {quote_value(name)}. Its prompts are: {list_names([*self.prompts])}."
            )
        return self.prompts[name] if name else ""


class TextInput(Input):
    name = "text"
    field = "texts"
    quick_bytes = 4096
    truncates = unit_vectors = True
    Contract = TextContract
    contract: TextContract

    def __init__(self, contract: TextContract, head: Route, tokenizer: "Tokenizer") -> None:
        super().__init__(contract, head)
        self.tokenizer = tokenizer
        self.encoder = TextEncoder(self.tokenizer, contract.max_tokens, contract.types)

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
            given = items.to_texts(first)
            return Inputs(given.roster, [given])
        roster = Roster(len(items), list_name="texts", first=first)
        if not (parsed := dict(parse_items(items, roster, parse_text))):
            return Inputs(roster, [])
        texts, pairs = np.array(list(parsed.values()), object).T
        places = np.array(list(parsed))
        return Inputs(roster, [Texts(roster=roster, places=places, texts=texts, pairs=pairs)])

    def encode(self, texts: Texts, options: WindowOptions) -> Encoded:
        return self.encoder.encode(texts, options, self.contract.find_prompt(options.prompt_name))

    def encode_usual(self, item: object) -> Tensors | None:
        if type(item) is not str or not self.contract.labels or self.contract.default_prompt:
            return None
        return self.encoder.encode_usual(item)

    def estimate_windows(self, texts: Texts, options: WindowOptions) -> int:
        if options.window is False:
            return len(texts)
        size = self.encoder.choose_window(options.window)
        cells = texts.texts if texts.pairs is None else chain(texts.texts, texts.pairs)
        beyond = sum(max(0, len(cell) // USUAL_CHARACTERS - size) for cell in cells)
        return len(texts) + beyond // min(options.stride or int(size * STRIDE_SHARE), size)

    def probes(self) -> list[object]:
        takes_pairs = self.serves != "tagger"
        return [each for each in PROBES if takes_pairs or isinstance(each, str)]

    def read(self, source: Source, reading: Reading) -> Iterator[Inputs[Texts]]:
        from ..io.texts import read_texts  # Arrow loads only when a table is read

        return (Inputs(texts.roster, [texts]) for texts in read_texts(source, reading))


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
