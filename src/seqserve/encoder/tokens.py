"""From a group of texts to the rows of a graph: tokens, checks, and the windows of long ones."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from ..core.arrays import Array, Tensors
from ..core.errors import InputError
from ..core.items import Texts
from ..core.panel import offsets_of, pad_rows, ranges
from .input import Encoded, Occlusion
from .windows import Cuts, Segment, WindowOptions, cut_windows

if TYPE_CHECKING:
    from tokenizers import Tokenizer


MAX_CHARACTERS = 2_000_000  # of an item that is read whole: about a thousand pages
CHUNK_CHARACTERS = 20_000  # tokenized at once, since the tokenizer takes 100s of bytes for each
USUAL_CHARACTERS, MOST_CHARACTERS = 4, 16  # in a token
MIN_WINDOW = 8  # tokens
STRIDE_SHARE = 0.75  # of a window, by default
WINDOW_ADVICE = " With `window`, it reads them all."
MAX_SPANS = 64  # an explanation of a longer text hides several words at a time
INVISIBLE_CATEGORIES = {"Cc", "Cf", "Mn", "Me", "Zs", "Zl", "Zp"}
BLANK_GLYPHS = "\u115f\u1160\u2800\u3164\uffa0"  # Hangul fillers, and Braille with no dots


@dataclass(frozen=True, slots=True)
class Passage:
    """An item's tokens, special ones included. Windows slide over a part and repeat the rest."""

    ids: Array
    types: Array
    first: int  # the sliding part's first token
    places: Array  # [its tokens, 3]: each one's first character, its end, and its word's number
    in_pair: bool  # the part is the `pair`, and not the `text`
    shortened: bool  # the other text of a pair did not fit in half a window
    text_first: int  # this and the next: as above, but always of `text`, which is what is explained
    text_places: Array

    def after_prompt(self, characters: int, limit: int) -> "Passage":
        """Makes the tokens of the text's first characters, up to a quarter of a row, stay put."""
        if self.in_pair:
            return self
        count = min(int((self.places[:, 1] <= characters).sum()), limit // 4)
        places = (self.places[count:] - [characters, characters, 0]).clip(0)
        return replace(self, first=self.first + count, places=places)


class TextEncoder:
    """Tokenizes texts for a model that reads `max_tokens` at once."""

    def __init__(self, tokenizer: "Tokenizer", max_tokens: int, with_types: bool) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.names = ("ids", "types") if with_types else ("ids",)
        self.templates = self.read_template(None), self.read_template("a")
        self.unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")
        # Tokens that say nothing of whether the vocabulary knows a text.
        specials = {id for id, _, part in self.templates[1] if part is None}
        self.fillers = [id for id in (*specials, tokenizer.token_to_id("▁")) if id is not None]

    def read_template(self, pair: str | None) -> list[tuple[int, int, int | None]]:
        """Lists the id and type of each special token, with an entry where each text goes."""
        found = self.tokenizer.encode("a", pair)
        # Some post-processors mark the special tokens between two texts as part of the second.
        kinds = zip(found.sequence_ids, found.special_tokens_mask, strict=True)
        parts = [None if special else part for part, special in kinds]
        tokens = enumerate(zip(found.ids, found.type_ids, parts, strict=True))
        return [token for n, token in tokens if token[2] is None or token[2] not in parts[:n]]

    def encode(self, texts: Texts, options: WindowOptions, prompt: str = "") -> Encoded:
        """Reads a long text in windows, or only its start if `options.window` is false.

        A `prompt` goes before each text, and is repeated in each of its windows.
        """
        limit, whole = self.choose_window(options.window), options.window is not False
        items = list_items(texts)
        if whole and max(sizes := count_characters(items)) > MAX_CHARACTERS:
            texts = texts.refuse(
                np.array(sizes) > MAX_CHARACTERS,
                lambda n: (
                    f"it has {sizes[n]:,} characters, and the limit is {MAX_CHARACTERS:,}. "
                    "Split it into several texts."
                ),
            )
            items = list_items(texts)
        clipped = np.zeros(len(items), bool)
        if not whole:  # so that a huge text costs no more than one that fits
            most = limit * MOST_CHARACTERS
            clipped = np.array([max(map(len, item)) > most for item in items])
            items = [tuple(text[:most] for text in item) for item in items]
        prompted = [(prompt + text, *pair) for text, *pair in items] if prompt else items
        tokens, lengths, passages = self.tokenize(prompted, limit, with_places=options.needs_places)
        if prompt:
            passages = {n: each.after_prompt(len(prompt), limit) for n, each in passages.items()}
        blank = self.check_content(texts, items, tokens["ids"], lengths)
        too_long = (lengths > limit) | clipped
        firsts = offsets_of(lengths)[:-1]
        if not options.truncate and not options.in_windows and too_long.any():
            texts = texts.refuse(
                too_long,
                f"the text is longer than the {limit} tokens that the model reads at once. "
                "Shorten it, or leave `truncate` on.",
            )
            kept = np.flatnonzero(~too_long).tolist()
            items, blank = [items[n] for n in kept], blank[kept]
            firsts, lengths, too_long = firsts[kept], lengths[kept], too_long[kept]
            passages = {new: passages[old] for new, old in enumerate(kept) if old in passages}
        if not whole:
            message = f"The text was truncated: the model reads {limit} tokens."
            texts.warn("truncated", too_long, message + WINDOW_ADVICE)
        elif passages:
            texts.warn(
                "truncated",
                np.isin(range(len(items)), [n for n, each in passages.items() if each.shortened]),
                f"Both texts are long, so the shorter was truncated to {limit // 2} tokens.",
            )
        if not len(texts) or not (passages or options.in_windows):

            def inputs(indices: Array) -> Tensors:
                own = lengths[indices]
                width = max(own.tolist())
                rows = {
                    name: pad_rows(each, firsts[indices], width) for name, each in tokens.items()
                }
                return rows | {"lengths": own}

            return Encoded(texts, lengths, inputs, blank=blank)
        return WindowedTexts(texts, items, tokens, firsts, lengths, passages).encode(
            limit, options, blank
        )

    def encode_usual(self, text: str) -> Tensors | None:
        """Gives the row of one text, or None if `encode` might cut it, refuse it or warn of it."""
        long = len(text) > self.max_tokens * USUAL_CHARACTERS
        if long or not text.isprintable() or is_invisible(text):
            return None
        (found,) = self.tokenizer.encode_batch_fast([text])
        ids = found.ids
        if not len(self.templates[0]) <= len(ids) <= self.max_tokens or self.unknown in ids:
            return None
        row = {"ids": np.array([ids], np.int32), "lengths": np.array([len(ids)], np.int32)}
        if "types" in self.names:
            row["types"] = np.array([found.type_ids], np.int32)
        return row

    def choose_window(self, window: bool | int | None) -> int:
        """Gives the tokens in a row, special ones included."""
        if window is None or isinstance(window, bool):
            return self.max_tokens
        if not MIN_WINDOW <= window <= self.max_tokens:
            raise InputError(
                f"`window` is {window:,}. It takes {MIN_WINDOW} to {self.max_tokens:,} tokens."
            )
        return window

    def tokenize(
        self, items: list[tuple[str, ...]], limit: int, *, with_places: bool
    ) -> tuple[Tensors, Array, dict[int, Passage]]:
        """Gives all tokens end to end, each item's count, and passages where windows may be needed.

        Short items are tokenized together, without the places of their tokens, which is faster.
        """
        short = -1 if with_places else limit * USUAL_CHARACTERS
        fits = [size <= short for size in count_characters(items)]
        batch = [
            "" if not fit else item if len(item) > 1 else item[0]
            for item, fit in zip(items, fits, strict=True)
        ]
        # Unlike `encode`, the batch methods let other threads run meanwhile.
        encodings = self.tokenizer.encode_batch_fast(batch)
        columns = {"ids": [each.ids or [0] for each in encodings]}  # a row needs a token
        if "types" in self.names:
            columns["types"] = [each.type_ids or [0] for each in encodings]
        passages = {
            index: self.read_passage(items[index], limit)
            for index, ids in enumerate(columns["ids"])
            if len(ids) > limit or not fits[index]
        }
        for name, column in columns.items():
            for index, passage in passages.items():
                column[index] = getattr(passage, name)
        lengths = np.fromiter(map(len, columns["ids"]), np.int32)
        join = np.concatenate if passages else join_lists
        return (
            {name: join(each).astype(np.int32) for name, each in columns.items()},
            lengths,
            passages,
        )

    def read_passage(self, item: tuple[str, ...], limit: int) -> Passage:
        """Tokenizes one item with the places of its tokens.

        Of a pair, the longer text slides, and the other keeps up to half of each window.
        """
        template, texts = self.templates[len(item) - 1], [self.read_tokens(text) for text in item]
        sliding = int(len(item) > 1 and len(texts[1]) >= len(texts[0]))
        half = (limit - len(template) + len(item)) // 2
        shortened = len(item) > 1 and len(texts[1 - sliding]) > half
        if shortened:
            texts[1 - sliding] = texts[1 - sliding][:half]
        runs = [np.array([id]) if part is None else texts[part][:, 0] for id, _, part in template]
        counts = list(map(len, runs))
        parts = [part for _, _, part in template]
        first, text_first = (sum(counts[: parts.index(part)]) for part in (sliding, 0))
        ids, types = np.concatenate(runs), np.repeat([kind for _, kind, _ in template], counts)
        if not len(ids):
            ids = types = np.zeros(1)
        ids, types = ids.astype(np.int32), types.astype(np.int32)
        places, text_places = texts[sliding][:, 1:], texts[0][:, 1:]
        return Passage(ids, types, first, places, bool(sliding), shortened, text_first, text_places)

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

    def check_content(
        self, texts: Texts, items: list[tuple[str, ...]], ids: Array, lengths: Array
    ) -> Array:
        """Warns of texts that the model cannot read, and marks those with nothing to read."""
        specials = [len(template) - count for count, template in enumerate(self.templates, 1)]
        blank = np.array(
            [
                length <= specials[len(item) - 1] or all(map(is_invisible, item))
                for item, length in zip(items, lengths.tolist(), strict=True)
            ],
            bool,
        )
        texts.warn("empty", blank, "The text is empty, or has nothing that the model can read.")
        if self.unknown is not None and (is_unknown := ids == self.unknown).any():
            firsts = offsets_of(lengths)[:-1]
            unknown, counted = (
                np.add.reduceat(mask, firsts, dtype=np.int64)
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


@dataclass(frozen=True, slots=True)
class WindowedTexts:
    """Tokenized texts, some of which take several rows. A row is gathered only when it runs."""

    texts: Texts
    items: list[tuple[str, ...]]
    tokens: Tensors  # of all items, end to end
    firsts: Array  # [items]: each one's first token there
    lengths: Array  # [items]
    passages: dict[int, Passage]

    def encode(self, limit: int, options: WindowOptions, blank: Array) -> Encoded:
        passages, lengths = self.passages, self.lengths.astype(np.int64)
        heads, sliding = np.zeros_like(lengths), lengths.copy()
        characters = np.array([len(item[0]) for item in self.items])
        for index, passage in passages.items():
            heads[index], sliding[index] = passage.first, len(passage.places)
            characters[index] = len(self.items[index][passage.in_pair])
        beyond = (lengths - limit).clip(0)  # the tokens that each row leaves out
        sizes = sliding - beyond
        strides = (sizes * STRIDE_SHARE).astype(np.int64)
        if options.stride:  # past a window's length, it would leave tokens unread
            strides = sizes.clip(max=min(options.stride, limit))
        whole = options.window is not False
        spans = cut_windows(sliding if whole else sizes, sizes, strides.clip(1))
        owners, widths = spans.owners, (lengths - beyond).astype(np.int32)[spans.owners]

        def inputs(indices: Array) -> Tensors:
            own, steps = owners[indices, None], np.arange(widths[indices].max())
            skipped = np.where(steps < heads[own], 0, spans.starts[indices, None])
            skipped = np.where(steps < heads[own] + sizes[own], skipped, beyond[own])
            places = self.firsts[own] + steps + skipped
            rows = {name: each.take(places, mode="clip") for name, each in self.tokens.items()}
            return rows | {"lengths": widths[indices]}

        def occlusion(row: int) -> Occlusion:
            passage, start = passages[owners[row]], spans.starts[row]
            read = slice(None) if passage.in_pair else slice(start, start + spans.lengths[row])
            return occlude_words(
                passage.text_places[read], passage.text_first, inputs(np.array([row]))
            )

        def annotate(index: int, segments: list[Segment]) -> None:
            if index in passages and passages[index].in_pair:
                for segment in segments:
                    segment["field"] = "pair"

        ends, borders = characters[owners], spans.borders()
        for index, passage in passages.items():
            inner = slice(spans.offsets[index], spans.offsets[index + 1] - 1)
            ends[inner] = passage.places[borders[inner], 0]

        def locate_tokens() -> tuple[Array, Array, Array]:
            firsts = np.roll(borders, 1)
            firsts[spans.offsets[:-1]] = 0
            own, rows = ranges(firsts, borders), np.arange(len(owners)).repeat(borders - firsts)
            origins = offsets_of(widths)[:-1] + heads[owners] - spans.starts
            places = np.concatenate([passages[n].places[:, :2] for n in range(len(lengths))])
            return (
                owners[rows],
                origins[rows] + own,
                places[offsets_of(sliding)[owners[rows]] + own],
            )

        windowed = ((beyond > 0) | bool(options.window)) & ~blank
        cuts = Cuts(spans, ends, windowed, "character", annotate, bool(options.window))
        paired = np.array([len(item) > 1 for item in self.items])
        return Encoded(
            self.texts,
            widths,
            inputs,
            occlusion,
            cuts if whole else None,
            blank,
            paired,
            locate_tokens,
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


def occlude_words(places: Array, first: int, row: Tensors) -> Occlusion:
    """Leaves out each word in turn. `places` are those of the row's tokens from `first` on."""
    words = np.flatnonzero(np.diff(places[:, 2], prepend=-1))
    edges = words[:: max(1, -(-len(words) // MAX_SPANS))].tolist()
    runs = list(pairwise([*edges, len(places)]))

    def hide(span: int, _: int) -> Tensors:
        hidden = slice(first + runs[span][0], first + runs[span][1])
        whole = {name: array for name, array in row.items() if name != "lengths"}
        inputs = {name: np.delete(array, hidden, axis=1) for name, array in whole.items()}
        return inputs | {"lengths": np.array([inputs["ids"].shape[1]], np.int32)}

    return Occlusion([(int(places[a, 0]), int(places[b - 1, 1])) for a, b in runs], hide)
