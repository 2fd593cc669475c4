"""The head that finds entities: it tags each word of a text, and joins the tagged words."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, cast

import numpy as np
from pydantic import BaseModel, Field

from ..core.arrays import Array, Floats
from ..core.items import Inputs, Texts
from ..core.panel import offsets_of, ranges
from ..core.record import option
from ..io.answers import Answer, Answers, Observations
from ..io.entities import OUTSIDE, group_tags, list_entity_labels
from ..io.table import as_arrow, mask_nulls, text_array, texts_at
from ..runtime.plan import Plan, Runs, blocks
from ..task import AnswerSchema, Facts, Route, list_names
from .input import Encoded, Encoder, EncoderContract, ItemAnswers, plan_items
from .windows import WindowOptions

SPACE, MARK, LETTER, SYMBOL = range(4)  # kinds of character
JOINERS = "\u00ad\u200c\u200d"  # invisible, and inside a word
UNSPACED_SCRIPTS = ("THAI", "LAO", "KHMER", "MYANMAR")  # beside the wide ones of East Asia
SURELY_OUTSIDE = 5.0  # a word whose logit for O leads by this is in no entity
ENTITY_NUMBERS, USUAL_SPACING = 5, 50  # in a reply; the characters from one entity to the next


class EntityOptions(WindowOptions):
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = option(
        "Entities below this confidence are left out.", "SHARE"
    )

    @property
    def needs_places(self) -> bool:
        return True


class Entity(BaseModel, extra="forbid", defer_build=True):
    start: int = Field(description="In Unicode characters, from 0.")
    end: int = Field(description="The character after its last one.")
    text: str
    label: str
    confidence: float = Field(description="The mean probability of its words' tags.")


class TextEntities(AnswerSchema):
    entities: list[Entity]


@dataclass(frozen=True, slots=True)
class Words:
    """The words of a group's texts, end to end. A word has the tag of its first token."""

    owners: Array  # the text of each
    starts: Array  # in its characters
    ends: Array
    tokens: Array  # its first, among the tokens of all rows end to end


def classify_character(character: str) -> int:
    """Says whether a character is a mark, a space, a letter or a symbol.

    In a script without spaces, every letter is a `SYMBOL`, since any may start a word.
    """
    category = unicodedata.category(character)
    if category[0] == "M" or character in JOINERS:
        return MARK
    if category[0] == "Z" or category in ("Cc", "Cf"):
        return SPACE
    wide = unicodedata.east_asian_width(character) == "W"
    unspaced = wide or unicodedata.name(character, "").startswith(UNSPACED_SCRIPTS)
    return LETTER if category[0] in "LN" and not unspaced else SYMBOL


def find_words(encoded: Encoded) -> Words:
    """Groups tokens into runs of letters and digits, and single symbols.

    A tokenizer's own words will not do: SentencePiece counts `Paris,` as one.
    """
    assert encoded.locate_tokens
    texts = cast(Texts, encoded.items).texts
    owners, tokens, places = encoded.locate_tokens()
    codes = np.frombuffer("\0".join([*texts, ""]).encode("utf-32-le"), "<u4")
    distinct, which = np.unique(codes, return_inverse=True)
    kinds = np.array([classify_character(chr(code)) for code in distinct.tolist()])[which]
    origins = offsets_of([len(text) + 1 for text in texts])[owners]
    starts, ends = places.T + origins
    # A token may begin with a space. One that is only a space is the first of the word after it.
    visible = np.append(np.flatnonzero(kinds != SPACE), len(kinds))
    firsts = visible[visible.searchsorted(starts)]
    leads = (firsts == ends) & (codes[ends - 1] == ord(" ")) & np.isin(ends, starts[firsts < ends])
    kept = np.flatnonzero((firsts < ends) | leads)
    starts = firsts[kept]
    ends = np.where(leads[kept], starts, visible[visible.searchsorted(ends[kept]) - 1]) + 1

    before, after, spaces = ends[:-1] - 1, starts[1:], np.cumsum(kinds == SPACE)
    joined = (kinds[after] == MARK) | (kinds[after] == LETTER) & (kinds[before] != SYMBOL)
    begins = np.ones(len(kept) + 1, bool)
    begins[1:-1] = (after > before) & ~(joined & (spaces[before] == spaces[after]))
    edges = np.flatnonzero(begins)
    unmarked = np.flatnonzero(kinds != MARK)  # a tokenizer may drop the accent that ends a word
    ends, heads = unmarked[unmarked.searchsorted(ends[edges[1:] - 1])], kept[edges[:-1]]
    origins = origins[heads]
    return Words(owners[heads], starts[edges[:-1]] - origins, ends - origins, tokens[heads])


def decode_tags(logits: Array, tags: Sequence[str], owners: Array) -> Array:
    """Gives the words' likeliest tags in which `I-x` follows only `B-x` or `I-x`, by Viterbi.

    Words that are surely outside cut the texts into short runs, which advance side by side.
    """
    allowed = [[tag[:2] != "I-" or tag[2:] == last[2:] for last in tags] for tag in tags]
    moves, outside = np.where(allowed, 0, -np.inf), tags.index(OUTSIDE)
    rivals = np.delete(logits, outside, 1).max(1)
    unsure = np.flatnonzero(logits[:, outside] - rivals < SURELY_OUTSIDE)
    begins = (np.diff(unsure, prepend=-2) > 1) | (np.diff(owners[unsure], prepend=-1) != 0)
    depths = unsure - unsure[begins][begins.cumsum() - 1]
    steps = np.split(unsure[depths.argsort(kind="stable")], np.bincount(depths).cumsum()[:-1])
    best = logits.astype(np.float64)  # of any path to each tag of each word
    best[steps[0]] += moves[:, outside]
    for places in steps[1:]:
        best[places] += (best[places - 1, None] + moves).max(2)
    chosen = best.argmax(1)
    for places in reversed(steps[1:]):
        chosen[places - 1] = (best[places - 1] + moves[chosen[places]]).argmax(1)
    return np.asarray(chosen)


def join_entities(words: Words, logits: Array, contract: EncoderContract) -> tuple[Array, Floats]:
    """Gives each entity's text, start, end and label, [entities, 4], and its confidence."""
    tags = contract.labels
    chosen = decode_tags(logits, tags, words.owners) if contract.strict_tags else logits.argmax(1)
    odds = np.exp(logits - logits.max(1, keepdims=True), dtype=np.float64)
    shares = odds[np.arange(len(chosen)), chosen] / odds.sum(1)
    firsts, stops, labels = group_tags(tags, chosen, words.owners)
    counts = stops - firsts
    entity_of = np.arange(len(counts)).repeat(counts)
    sums = np.bincount(entity_of, shares[ranges(firsts, stops)], len(counts))
    spans = words.owners[firsts], words.starts[firsts], words.ends[stops - 1], labels
    return np.column_stack(spans), sums / counts


@dataclass
class Entities(ItemAnswers):
    texts: Array  # [items]
    labels: Sequence[str]
    spans: Array  # [entities, 4]: the index of its item, its start, its end and its label
    confidence: Floats

    def list_entities(self, part: slice = slice(None)) -> list[Answer]:
        found = zip(self.spans[part].tolist(), self.confidence[part].tolist(), strict=True)
        return [
            {
                "start": start,
                "end": end,
                "text": self.texts[item][start:end],
                "label": self.labels[label],
                "confidence": confidence,
            }
            for (item, start, end, label), confidence in found
        ]

    def records(self, part: slice) -> list[Answer]:
        first, stop, _ = part.indices(len(self.texts))
        edges = self.spans[:, 0].searchsorted(np.arange(first, stop + 1)).tolist()
        return [{"entities": self.list_entities(slice(*each))} for each in pairwise(edges)]

    def columns(self, *, spelled: bool) -> tuple[Array, dict[str, Any]]:
        """Gives a row for each entity. A text with none has one row of empty cells."""
        owners, starts, ends, labels = np.ascontiguousarray(self.spans.T)
        counts = np.bincount(owners, minlength=len(self.texts))
        filled = (counts > 0).repeat(counts.clip(1))
        rows = mask_nulls(as_arrow((filled.cumsum() - 1).clip(0)), filled)
        columns = {
            "start": as_arrow(starts),
            "end": as_arrow(ends),
            "text": text_array([self.texts[n][a:b] for n, a, b, _ in self.spans.tolist()]),
            "label": texts_at(self.labels, labels),
            "confidence": as_arrow(self.confidence),
        }
        return counts.clip(1), {name: column.take(rows) for name, column in columns.items()}

    def observe(self, seen: Observations) -> None:
        for place, count in enumerate(np.bincount(self.spans[:, 3]).tolist()):
            if count:
                seen.classes[self.labels[place]] = seen.classes.get(self.labels[place], 0) + count


def plan(task: Encoder, inputs: Inputs[Texts], options: EntityOptions) -> Plan[Answers]:
    single = [texts.refuse_pairs("entities are found in one text") for texts in inputs.groups]
    return plan_items(find_entities, task, Inputs(inputs.roster, single), options)


def find_entities(task: Encoder, encoded: Encoded, options: EntityOptions) -> Runs[Entities]:
    tags, offsets = task.contract.labels, offsets_of(encoded.widths)
    logits = np.empty((offsets[-1], len(tags)), np.float32)
    for block, width in blocks(encoded.widths, task.block_tokens):
        found = (yield encoded.rows(block, width))["logits"]  # a shared run may be wider
        real = np.arange(found.shape[1]) < encoded.widths[block, None]
        logits[ranges(offsets[block], offsets[block + 1])] = found[real]
    words, texts = find_words(encoded), cast(Texts, encoded.items)
    spans, confidence = join_entities(words, logits[words.tokens], task.contract)
    kept = confidence >= (options.min_confidence or 0)
    labels = list_entity_labels(tags)
    return Entities(texts.places, texts.texts, labels, spans[kept], confidence[kept])


def count_numbers(task: Encoder, inputs: Inputs[Texts], options: EntityOptions) -> int:
    characters = sum(len(text) for texts in inputs.groups for text in texts.texts)
    return inputs.roster.count + ENTITY_NUMBERS * characters // USUAL_SPACING


def describe_entities(contract: EncoderContract) -> Facts:
    labels = list_names(list_entity_labels(contract.labels))
    return {"gives": "the entities in each text, and where they are", "labels": labels}


ENTITIES = Route(
    name="entities",
    summary="Find the entities in each text",
    serves="tagger",
    takes_pairs=False,
    item_fields=("texts",),
    reply_field="entities",
    options=EntityOptions,
    answer_schema=TextEntities,
    reply_numbers=count_numbers,
    plan=plan,
    describe=describe_entities,
    bare=True,
)
