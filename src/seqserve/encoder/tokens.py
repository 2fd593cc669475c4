"""From texts to the rows of a graph: their tokens, their checks, and the windows of long ones."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from ..core.arrays import Array, Tensors
from ..core.errors import InputError, quote_value
from ..core.items import Texts
from ..core.panel import offsets_of, ranges
from ..task import Facts, ItemField, list_names
from .explain import occlude_words
from .input import Encoded, Encoder, EncoderContract, Occlusion, gather_ranges
from .windows import Cuts, WindowOptions

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_CHARACTERS = 2_000_000  # of an item that is read whole: about a thousand pages
CHUNK_CHARACTERS = 20_000  # tokenized at once, since the tokenizer takes 100s of bytes for each
USUAL_CHARACTERS, MOST_CHARACTERS = 4, 16  # in a token
MIN_WINDOW = 8  # tokens
STRIDE_SHARE = 0.75  # of a window, by default
WINDOW_ADVICE = " With `window`, it reads them all."
INVISIBLE_CATEGORIES = {"Cc", "Cf", "Mn", "Me", "Zs", "Zl", "Zp"}
BLANK_GLYPHS = "\u115f\u1160\u2800\u3164\uffa0"  # Hangul fillers, and Braille with no dots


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


@dataclass(frozen=True, slots=True)
class Passage:
    """Where an item's texts lie among its tokens. Windows slide over one and repeat the rest."""

    firsts: list[int]  # this and the next: for the text, and for the pair if it has one
    places: list[Array]  # [tokens, 3]: each one's first character, its end, and its word's number
    sliding: int  # 1 for the pair
    shortened: bool  # the other text of a pair did not fit in half a window


@dataclass(frozen=True, slots=True)
class Tokens:
    """The tokens of a group's items, end to end, special ones included."""

    columns: Tensors  # `ids`, and `types` if the graph takes them
    starts: Array  # [items]
    lengths: Array  # int32 [items]
    passages: dict[int, Passage]  # by index, of the items that may need windows


class TextEncoder(Encoder):
    """Tokenizes texts, and cuts those that the model cannot read at once."""

    field: ClassVar[ItemField] = "texts"
    truncates = unit_vectors = True
    contract: TextContract

    def __init__(self, contract: TextContract, tokenizer: "Tokenizer") -> None:
        self.contract = contract
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer = tokenizer
        self.templates = read_template(tokenizer, None), read_template(tokenizer, "a")
        self.unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")
        # Tokens that say nothing of whether the vocabulary knows a text.
        specials = {id for id, _, part in self.templates[1] if part is None}
        self.fillers = [id for id in (*specials, tokenizer.token_to_id("▁")) if id is not None]

    def count_extra_rows(self, texts: Texts, options: WindowOptions) -> int:
        if options.window is False:
            return 0
        size = self.choose_window(options.window)
        cells = texts.texts if texts.pairs is None else chain(texts.texts, texts.pairs)
        beyond = sum(max(0, len(cell) // USUAL_CHARACTERS - size) for cell in cells)
        return beyond // min(options.stride or int(size * STRIDE_SHARE), size)

    def choose_window(self, window: bool | int | None) -> int:
        """Gives the tokens in a row, special ones included."""
        most = self.contract.max_tokens
        if window is None or isinstance(window, bool):
            return most
        if not MIN_WINDOW <= window <= most:
            raise InputError(f"`window` is {window:,}. It takes {MIN_WINDOW} to {most:,} tokens.")
        return window

    def encode(self, texts: Texts, options: WindowOptions) -> Encoded:
        """Reads a long text in windows, or only its start if `options.window` is false."""
        prompt = self.contract.find_prompt(options.prompt_name)
        limit, whole = self.choose_window(options.window), options.window is not False
        items, clipped = list_items(texts), np.zeros(len(texts), bool)
        if not whole:  # so that a huge text costs no more than one that fits
            most = limit * MOST_CHARACTERS
            clipped[:] = [max(map(len, item)) > most for item in items]
            items = [tuple(text[:most] for text in item) for item in items]
        elif max(sizes := count_characters(items), default=0) > MAX_CHARACTERS:
            return self.encode(refuse_huge(texts, np.array(sizes)), options)
        tokens = self.tokenize(items, prompt, limit, with_places=options.needs_places)
        too_long = (tokens.lengths > limit) | clipped
        if not options.truncate and not options.in_windows and too_long.any():
            message = f"the text is longer than the {limit} tokens that the model reads at once."
            texts = texts.refuse(too_long, f"{message} Shorten it, or leave `truncate` on.")
            return self.encode(texts, options)
        blank = self.check_content(texts, items, tokens)
        if not whole:
            message = f"The text was truncated: the model reads {limit} tokens."
            texts.warn("truncated", too_long, message + WINDOW_ADVICE)
        elif shortened := [index for index, each in tokens.passages.items() if each.shortened]:
            message = f"Both texts are long, so the shorter was truncated to {limit // 2} tokens."
            texts.warn("truncated", np.isin(range(len(items)), shortened), message)
        if items and (tokens.passages or options.in_windows):
            return encode_windows(texts, items, tokens, blank, limit, options)
        inputs = gather_ranges(tokens.columns, tokens.starts, tokens.lengths)
        return Encoded(texts, tokens.lengths, inputs, blank=blank)

    def encode_usual(self, text: object) -> Tensors | None:
        contract = self.contract
        if type(text) is not str or not contract.labels or contract.default_prompt:
            return None
        is_long = len(text) > contract.max_tokens * USUAL_CHARACTERS
        if is_long or not text.isprintable() or is_invisible(text):
            return None
        (found,) = self.tokenizer.encode_batch_fast([text])
        ids = found.ids
        if not len(self.templates[0]) <= len(ids) <= contract.max_tokens or self.unknown in ids:
            return None
        row = {"ids": np.array([ids], np.int32), "lengths": np.array([len(ids)], np.int32)}
        if contract.types:
            row["types"] = np.array([found.type_ids], np.int32)
        return row

    def tokenize(
        self, items: list[tuple[str, ...]], prompt: str, limit: int, *, with_places: bool
    ) -> Tokens:
        """Tokenizes the items, each after the prompt.

        Short items are tokenized together, without the places of their tokens, which is faster.
        """
        items = [(prompt + text, *pair) for text, *pair in items] if prompt else items
        short = -1 if with_places else limit * USUAL_CHARACTERS
        fits = [size <= short for size in count_characters(items)]
        batch = [
            "" if not fit else item if len(item) > 1 else item[0]
            for item, fit in zip(items, fits, strict=True)
        ]
        # Unlike `encode`, the batch methods let other threads run meanwhile.
        encodings = self.tokenizer.encode_batch_fast(batch)
        # A row needs a token.
        columns: dict[str, list[Any]] = {"ids": [each.ids or [0] for each in encodings]}
        if self.contract.types:
            columns["types"] = [each.type_ids or [0] for each in encodings]
        passages = {}
        for index, ids in enumerate(columns["ids"]):
            if len(ids) > limit or not fits[index]:
                own, passages[index] = self.read_passage(items[index], len(prompt), limit)
                for name, column in columns.items():
                    column[index] = own[name]
        lengths = np.fromiter(map(len, columns["ids"]), np.int32)
        join = np.concatenate if passages else join_lists
        joined = {name: join(each).astype(np.int32) for name, each in columns.items()}
        return Tokens(joined, offsets_of(lengths)[:-1], lengths, passages)

    def read_passage(
        self, item: tuple[str, ...], prompt_length: int, limit: int
    ) -> tuple[Tensors, Passage]:
        """Tokenizes one item with the places of its tokens.

        Of a pair, the longer text slides, and the other keeps up to half of each window. A prompt's
        tokens, up to a quarter of a window, count as special ones: each window repeats them.
        """
        template, texts = self.templates[len(item) - 1], [self.read_tokens(text) for text in item]
        sliding = int(len(item) > 1 and len(texts[1]) >= len(texts[0]))
        half = (limit - len(template) + len(item)) // 2
        if shortened := len(item) > 1 and len(texts[1 - sliding]) > half:
            texts[1 - sliding] = texts[1 - sliding][:half]
        special_ids, types, parts = zip(*template, strict=True)
        runs = [
            [id] if n is None else texts[n][:, 0] for id, n in zip(special_ids, parts, strict=True)
        ]
        counts = list(map(len, runs))
        columns = {"ids": np.concatenate(runs), "types": np.repeat(types, counts)}
        if not sum(counts):
            columns = dict.fromkeys(columns, np.zeros(1))
        firsts = [sum(counts[: parts.index(part)]) for part in range(len(item))]
        places = [each[:, 1:] for each in texts]
        if prompt_length:
            prompted = min(int((places[0][:, 1] <= prompt_length).sum()), limit // 4)
            firsts[0] += prompted
            places[0] = (places[0][prompted:] - [prompt_length, prompt_length, 0]).clip(0)
        columns = {name: each.astype(np.int32) for name, each in columns.items()}
        return columns, Passage(firsts, places, sliding, shortened)

    def read_tokens(self, text: str) -> Array:
        """Gives the id, first character, end and word number of a text's tokens: [tokens, 4]."""
        chunks = [np.empty((0, 4), np.int32)]
        for start, stop in split_at_spaces(text):
            (found,) = self.tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)
            places = np.reshape(found.offsets, (-1, 2))
            words = np.array(found.word_ids)
            chunk = np.column_stack([np.array(found.ids), places, words]).astype(np.int32)
            chunk[:, 1:] += start
            chunks.append(chunk)
        return np.concatenate(chunks)

    def check_content(self, texts: Texts, items: list[tuple[str, ...]], tokens: Tokens) -> Array:
        """Warns of texts that the model cannot read, and marks those with nothing to read."""
        specials = [len(template) - count for count, template in enumerate(self.templates, 1)]
        blank = np.array(
            [
                length <= specials[len(item) - 1] or all(map(is_invisible, item))
                for item, length in zip(items, tokens.lengths.tolist(), strict=True)
            ],
            bool,
        )
        texts.warn("empty", blank, "The text is empty, or has nothing that the model can read.")
        ids = tokens.columns["ids"]
        if self.unknown is not None and (is_unknown := ids == self.unknown).any():
            unknown, counted = (
                np.add.reduceat(mask, tokens.starts, dtype=np.int64)
                for mask in (is_unknown, ~np.isin(ids, self.fillers))
            )
            texts.warn(
                "unknown",
                (2 * unknown > counted) & ~blank,
                lambda n: (
                    f"{unknown[n]:,} of its {counted[n]:,} tokens are unknown to the model, so its "
                    "answer may be wrong. Is it in a language that the model has learned?"
                ),
            )
        return blank


def encode_windows(
    texts: Texts,
    items: list[tuple[str, ...]],
    tokens: Tokens,
    blank: Array,
    limit: int,
    options: WindowOptions,
) -> Encoded:
    """Encodes texts of which some take several rows. A row is gathered only when it runs."""
    passages, lengths = tokens.passages, tokens.lengths.astype(np.int64)
    heads, sliding = np.zeros_like(lengths), lengths.copy()  # tokens before those that slide; those
    for index, each in passages.items():
        heads[index], sliding[index] = each.firsts[each.sliding], len(each.places[each.sliding])
    beyond = (lengths - limit).clip(0)  # the tokens that each row leaves out
    sizes = sliding - beyond
    strides = (sizes * STRIDE_SHARE).astype(np.int64)
    if options.stride:  # past a window's length, it would leave tokens unread
        strides = sizes.clip(max=min(options.stride, limit))

    def locate(index: int, edges: Array) -> dict[str, list[Any]]:
        part = passages[index].sliding if index in passages else 0
        inner = passages[index].places[part][edges[1:-1], 0].tolist() if len(edges) > 2 else []
        found = {"start": [0, *inner], "end": [*inner, len(items[index][part])]}
        return found | ({"field": ["pair"] * (len(inner) + 1)} if part else {})

    whole = options.window is not False
    cuts = Cuts(
        sliding if whole else sizes,
        sizes,
        strides.clip(1),
        windowed=((beyond > 0) | bool(options.window)) & ~blank,
        locate=locate,
        unit="character",
        tabulated=bool(options.window),
    )
    owners, widths = cuts.owners, (lengths - beyond).astype(np.int32)[cuts.owners]

    def gather(indices: Array) -> Tensors:
        own, steps = owners[indices, None], np.arange(widths[indices].max())
        skipped = np.where(steps < heads[own], 0, cuts.starts[indices, None])
        skipped = np.where(steps < heads[own] + sizes[own], skipped, beyond[own])
        places = tokens.starts[own] + steps + skipped
        rows = {name: each.take(places, mode="clip") for name, each in tokens.columns.items()}
        return rows | {"lengths": widths[indices]}

    def occlude(row: int) -> Occlusion:
        """Hides the words of the `text`, even where the `pair` slides."""
        passage, start = passages[owners[row]], cuts.starts[row]
        read = slice(None) if passage.sliding else slice(start, start + cuts.sizes[row])
        return occlude_words(gather(np.array([row])), passage.places[0][read], passage.firsts[0])

    def locate_tokens() -> tuple[Array, Array, Array]:
        firsts = np.roll(cuts.borders, 1)
        firsts[cuts.offsets[:-1]] = 0
        own = ranges(firsts, cuts.borders)
        rows = np.arange(len(owners)).repeat(cuts.borders - firsts)
        origins = offsets_of(widths)[:-1] + heads[owners] - cuts.starts
        places = np.concatenate([each.places[0][:, :2] for each in passages.values()])
        return owners[rows], origins[rows] + own, places[offsets_of(sliding)[owners[rows]] + own]

    return Encoded(texts, widths, gather, occlude, cuts if whole else None, blank, locate_tokens)


def read_template(tokenizer: "Tokenizer", pair: str | None) -> list[tuple[int, int, int | None]]:
    """Lists the id and type of each special token, with an entry where each text goes."""
    found = tokenizer.encode("a", pair)
    # Some post-processors mark the special tokens between two texts as part of the second.
    kinds = zip(found.sequence_ids, found.special_tokens_mask, strict=True)
    parts = [None if special else part for part, special in kinds]
    tokens = enumerate(zip(found.ids, found.type_ids, parts, strict=True))
    return [token for n, token in tokens if token[2] is None or token[2] not in parts[:n]]


def refuse_huge(texts: Texts, sizes: Array) -> Texts:
    return texts.refuse(
        sizes > MAX_CHARACTERS,
        lambda n: (
            f"it has {sizes[n]:,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Split it into several texts."
        ),
    )


def list_items(texts: Texts) -> list[tuple[str, ...]]:
    """Lists each item's one or two texts."""
    pairs = [""] * len(texts) if texts.pairs is None else texts.pairs
    return [
        (text, pair) if pair else (text,) for text, pair in zip(texts.texts, pairs, strict=True)
    ]


def count_characters(items: list[tuple[str, ...]]) -> list[int]:
    return [sum(map(len, item)) for item in items]


def join_lists(lists: Iterable[list[int]]) -> Array:
    return np.fromiter(chain.from_iterable(lists), np.int32)


def is_invisible(text: str) -> bool:
    """Whether a text has only spaces, control characters, zero-width ones and lone accents."""
    if text[:1].isascii() and text[:1].isalnum():  # as nearly every text begins
        return False
    return all(
        unicodedata.category(each) in INVISIBLE_CATEGORIES or each in BLANK_GLYPHS
        for each in set(text)
    )


def split_at_spaces(text: str) -> Iterator[tuple[int, int]]:
    """Yields ranges of up to `CHUNK_CHARACTERS`. Each starts with a space, if there is one near."""
    start = 0
    while start < len(text):
        stop = start + CHUNK_CHARACTERS
        if stop < len(text):
            space = text.rfind(" ", stop - CHUNK_CHARACTERS // 2, stop)
            stop = stop if space < 0 else space
        yield start, stop
        start = stop
