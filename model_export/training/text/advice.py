"""Without `--from`: whether to start from a pretrained encoder, and how much one would help."""

from collections.abc import Mapping, Sequence

import numpy as np

from seqserve.core.console import progress

from ...pretrained.checkpoint import UnreachableError, open_checkpoint

SCRATCH = "scratch"  # as `--from`, never downloads anything
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FEW = 20  # texts for each class, on average
# Texts for each class, and the points of accuracy that `ENGLISH` gains over a model from scratch.
# They are measured on CLINC150: see docs/texts.md.
GAINS = {5: 43, 20: 24, 100: 7}
COMMON_WORDS = frozenset(
    [
        "the",
        "and",
        "you",
        "is",
        "of",
        "to",
        "my",
        "for",
        "it",
        "this",
        "that",
        "what",
        "with",
        "not",
        "have",
        "was",
        "i",
    ]
)
ENGLISH_SHARE = 0.06  # of the words; English has about 0.2 to 0.3


def is_english(items: Sequence[Mapping[str, str]]) -> bool:
    some = items[:: max(1, len(items) // 500)]
    words = [word for item in some for word in item["text"][:500].lower().split()]
    return sum(word in COMMON_WORDS for word in words) >= ENGLISH_SHARE * len(words)


def texts_a_class(items: int, outputs: int) -> float:
    return items / max(2, outputs)


def reachable(name: str) -> bool:
    try:
        open_checkpoint(name)
    except UnreachableError:
        progress.print(f"{name} could not be downloaded.")
        return False
    return True


def choose_base(items: Sequence[Mapping[str, str]], outputs: int, *, may_start: bool) -> str | None:
    """Says what a pretrained encoder would gain, and gives one for a few single English texts."""
    count, english = texts_a_class(len(items), outputs), is_english(items)
    gain = np.interp(np.log(count), np.log(list(GAINS)), list(GAINS.values()))
    points = "a few" if count > 2 * max(GAINS) else f"around {gain:.0f}"
    said = (
        f"With about {count:,.0f} text(s) for each class, a pretrained start is likely to gain "
        f"{points} points of accuracy over training from scratch"
    )
    if outputs == 1:
        said = f"With {len(items):,} texts, a pretrained start is likely to lower the error"
    if may_start and english and count <= FEW and "pair" not in items[0] and reachable(ENGLISH):
        progress.print(
            f"{said}, so this starts from {ENGLISH}. --from names another encoder, and "
            f"--from {SCRATCH} none."
        )
        return ENGLISH
    name = ENGLISH if english else MULTILINGUAL
    progress.print(f"{said}, for a larger and slower model. To try it, add --from {name}.")
    return None
