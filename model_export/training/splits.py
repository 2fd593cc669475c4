"""Stratified splits that keep the copies and near copies of an item on one side.

`strata` and `groups` are int [items]. The items of one group would vouch for each other, so no
split parts them. Copies are found by hashing and sorting: each item is compared with a fixed
number of others.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

from seqserve.core.arrays import Array, Floats
from seqserve.core.console import progress
from seqserve.core.items import Corpus

from .loop import in_groups

# Takes pairs [n, 2] of items. Gives their distances, and whether each may be a near copy at all.
Compare = Callable[[Array], tuple[Array, Array]]

ORDERINGS = 16  # in each, an item is compared with the next one
PAIRS_AT_ONCE = 1024
# So many different items, which are most of their class, are the class's own shape and not copies.
CLASS_ITEMS, CLASS_SHARE = 10, 0.75

# A word, an emoji, or one character of a script that has no spaces.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(f"[{UNSPACED}\u2600-\u27bf\U0001f300-\U0001faff]|[^\\W_{UNSPACED}]+")
CHANGED_WORDS = (0, 1, 2, 5)  # besides numbers
NUMBERED_WORDS, TEMPLATE_WORDS = 5, 8  # the fewest in which a number, or a word, may change
WORDS_A_CHANGE = 6

NOISE_LEVELS = (0.001, 0.01, 0.025, 0.06, 0.15)  # RMS difference, in standard deviations
FEWEST_VALUES = 12  # shorter series have the same shape by chance
SKETCH_WIDTH, CODE_BITS = 64, 48


def stratified_split(
    strata: Array, share: float, seed: int, groups: Array | None = None
) -> tuple[Array, Array]:
    """Gives sorted indices for training and validation. Every class keeps a group for training."""
    groups, sizes, classes = shuffle_groups(strata, groups, seed)
    held = np.zeros(len(sizes), bool)
    owed = 0.0  # carried from class to class, so the whole is at `share` even if each is tiny
    for members in classes:
        quota = share * sizes[members].sum()
        owed += quota
        room, spare = min(max(owed, quota - 1), quota + 1), len(members) - 1
        for group, size in zip(members.tolist(), sizes[members].tolist(), strict=True):
            if spare and size <= room + 0.5:
                held[group], room, spare = True, room - size, spare - 1
        smallest = min(members[~held[members]], key=sizes.__getitem__)
        if spare and sizes[smallest] <= 2 * (room if held[members].any() else max(room, owed)):
            held[smallest] = True
        owed -= sizes[members[held[members]]].sum()
    held[groups[~np.isin(strata, strata[~held[groups]])]] = False  # copies may differ in label
    return np.flatnonzero(~held[groups]), np.flatnonzero(held[groups])


def stratified_folds(strata: Array, count: int, seed: int, groups: Array) -> list[Array]:
    """Gives the indices of `count` folds, or of fewer if there are fewer groups."""
    groups, sizes, classes = shuffle_groups(strata, groups, seed)
    order = np.concatenate([each[np.argsort(-sizes[each], kind="stable")] for each in classes])
    folds = (np.argsort(order) % count)[groups]
    return [np.flatnonzero(folds == fold) for fold in range(min(count, len(sizes)))]


def stratified_sample(indices: Array, strata: Array, share: float, seed: int = 0) -> Array:
    """Draws a share of these items, with every class among them."""
    return indices[stratified_split(strata[indices], max(0, 1 - share), seed)[0]]


def shuffle_groups(
    strata: Array, groups: Array | None, seed: int
) -> tuple[Array, Array, list[Array]]:
    """Numbers the groups from 0. Gives each item's, their sizes, and each class's, shuffled."""
    _, firsts, groups, sizes = np.unique(
        np.arange(len(strata)) if groups is None else groups, True, True, True
    )
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    order = shuffled[np.argsort(strata[firsts][shuffled], kind="stable")]
    return groups, sizes, np.split(order, np.flatnonzero(np.diff(strata[firsts][order])) + 1)


def report_copies(groups: Array) -> int:
    """Counts the items that repeat an earlier one, and tells the user if there are any."""
    different = len(np.unique(groups))
    if copies := len(groups) - different:
        progress.print(
            f"{copies:,} of the {len(groups):,} items are copies or near copies of another, which "
            f"leaves {different:,} different ones. Copies stay on one side of each split."
        )
    return copies


def group_equal(keys: Iterable[Hashable]) -> Array:
    """Numbers the distinct keys from 0, in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def connect_pairs(pairs: Array, count: int) -> Array:
    """Gives each of `count` items the first item that a chain of `pairs` joins it to."""
    links = coo_array((np.ones(len(pairs), bool), (pairs[:, 0], pairs[:, 1])), (count, count))
    components = connected_components(links, directed=False)[1]
    return np.asarray(np.unique(components, return_index=True)[1][components])


def group_near(pairs: Array, compare: Compare, tolerances: Sequence[float], strata: Array) -> Array:
    """Groups the items that candidate `pairs` join, at the widest tolerance that suits each group.

    A group is refused if it is a chain whose ends are unlike, or if it is most of a class. Its
    items then keep their groups from a narrower tolerance.
    """
    count = len(strata)
    groups = items = np.arange(count)
    if not len(pairs):
        return groups

    def compare_all(pairs: Array) -> tuple[Array, Array]:
        distances, alike = zip(*map(compare, in_groups(pairs, PAIRS_AT_ONCE)), strict=True)
        return np.concatenate(distances), np.concatenate(alike)

    pairs = np.column_stack(np.divmod(np.unique(np.sort(pairs) @ [count, 1]), count))
    distances, alike = compare_all(pairs)
    _, strata, class_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    for tolerance in tolerances:
        firsts = connect_pairs(pairs[alike & (distances <= tolerance)], count)
        if not len(joined := np.flatnonzero(firsts != items)):
            continue
        reach = compare_all(np.column_stack([firsts[joined], joined]))[0]
        _, cells, shared = np.unique(
            firsts * len(class_sizes) + strata, return_inverse=True, return_counts=True
        )
        whole_class = shared[cells] >= np.maximum(CLASS_ITEMS, CLASS_SHARE * class_sizes[strata])
        refused = np.append(firsts[joined[reach > 2 * tolerance]], firsts[whole_class])
        groups = np.where(np.isin(firsts, refused), groups, firsts)
    return groups


def pair_neighbours(order: Array) -> Array:
    return np.column_stack([order[:-1], order[1:]])


def group_texts(items: Corpus, strata: Array) -> Array:
    """Groups texts that differ only in case, spacing and punctuation, or little in a template."""
    joined = items.texts + " " + ("" if items.pairs is None else items.pairs)
    texts = [unicodedata.normalize("NFKC", text).casefold() for text in joined]
    equal = group_equal("".join(WORD.findall(text)) or text.strip() for text in texts)
    firsts = np.unique(equal, return_index=True)[1]
    counts, lengths = count_words([texts[index] for index in firsts])

    def compare(pairs: Array) -> tuple[Array, Array]:
        change = counts[pairs[:, 0]] - counts[pairs[:, 1]]
        changed = (abs(change).sum(1) + abs(change.sum(1))) // 2  # on the side that has more
        words = lengths[pairs].min(1)
        return changed, changed <= (words >= TEMPLATE_WORDS) * (words // WORDS_A_CHANGE)

    long = np.flatnonzero(lengths >= NUMBERED_WORDS)
    pairs = long[pair_similar_texts(counts[long])] if len(long) else np.empty((0, 2), int)
    return np.asarray(group_near(pairs, compare, CHANGED_WORDS, strata[firsts])[equal])


def count_words(texts: Sequence[str]) -> tuple[csr_array, Array]:
    """Counts each text's words [texts, vocabulary], and gives its length without its numbers.

    Every word that has a digit counts as the same word.
    """
    vocabulary: dict[str, int] = defaultdict(lambda: len(vocabulary))
    rows = [np.array([vocabulary[word] for word in WORD.findall(text)], int) for text in texts]
    is_word = np.array([word.isalpha() or not word.isalnum() for word in vocabulary], bool)
    words = np.concatenate(rows)
    owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    columns = (words + 1) * is_word[words]
    shape = len(rows), len(vocabulary) + 1
    counts = csr_array((np.ones(len(words), np.int32), (owners, columns)), shape)
    return counts, np.bincount(owners[columns > 0], minlength=len(rows))


def pair_similar_texts(counts: csr_array) -> Array:
    """Gives candidate pairs: all texts that are one word apart, and neighbours by MinHash."""
    rng, (texts, vocabulary) = np.random.default_rng(0), counts.shape
    hashes = rng.integers(1 << 62, size=vocabulary)
    whole = counts @ hashes  # it wraps around, as a hash may
    owners = np.repeat(np.arange(texts), np.diff(counts.indptr))
    keys = np.concatenate([whole, whole[owners] - hashes[counts.indices]])  # less each word in turn
    order = np.argsort(keys, kind="stable")
    same = keys[order[1:]] == keys[order[:-1]]
    pairs = [pair_neighbours(np.append(np.arange(texts), owners)[order])[same]]
    least = [
        np.minimum.reduceat(rng.permutation(vocabulary)[counts.indices], counts.indptr[:-1])
        for _ in range(2 * ORDERINGS)
    ]
    for _ in range(ORDERINGS):
        keys = np.array([least[index] for index in rng.permutation(len(least))[:12]])
        pairs.append(pair_neighbours(np.lexsort(keys)))
    return np.concatenate(pairs)


def group_series(values: Sequence[Floats], strata: Array) -> Array:
    """Groups series [steps, channels] that differ only by rounding, noise, scale or offset."""
    equal = group_equal((each.shape, hash((each + 0.0).tobytes())) for each in values)
    firsts = np.unique(equal, return_index=True)[1]
    sizes = group_equal(values[index].shape for index in firsts)
    order = np.argsort(sizes, kind="stable")
    shapes: dict[int, Array] = {}  # by size: the standardised series
    places, pairs = np.zeros(len(firsts), int), [np.empty((0, 2), int)]
    for members in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
        if len(members) > 1 and values[firsts[members[0]]].size >= FEWEST_VALUES:
            stacked = np.stack([standardize(values[index]) for index in firsts[members]])
            shapes[sizes[members[0]]], places[members] = stacked, np.arange(len(members))
            pairs.append(members[pair_similar_series(stacked.reshape(len(members), -1))])

    def compare(pairs: Array) -> tuple[Array, Array]:
        distances, alike = np.zeros(len(pairs)), np.zeros(len(pairs), bool)
        for size in np.unique(sizes[pairs[:, 0]]):
            own = sizes[pairs[:, 0]] == size
            first, second = (shapes[size][side] for side in places[pairs[own]].T)
            change = first - second
            squares = np.square(change).mean((1, 2))
            distances[own] = np.sqrt(squares)
            # Noise and rounding jump from step to step. Two honest curves drift apart smoothly.
            jumps = np.square(np.diff(change, axis=1)).sum((1, 2)) / change[0].size
            alike[own] = first.any((1, 2)) & (jumps >= squares - NOISE_LEVELS[0] ** 2)
        return distances, alike

    near = group_near(np.concatenate(pairs), compare, NOISE_LEVELS, strata[firsts])
    return np.asarray(near[equal])


def standardize(values: Floats) -> Array:
    """Gives each channel a mean of 0 and a deviation of 1. Gaps and flat channels become 0."""
    known = ~np.isnan(values)
    values = np.where(known, values - np.fmin.reduce(values), 0)
    centred = known * (values - values.sum(0) / known.sum(0).clip(1))
    spread = centred.std(0)
    return np.asarray(centred / np.where(spread > 0, spread, 1), np.float32)


def pair_similar_series(shapes: Array) -> Array:
    """Gives candidate pairs of [series, values]: neighbours by the signs of random projections."""
    rng = np.random.default_rng(0)
    sketch = shapes @ rng.standard_normal((shapes.shape[1], SKETCH_WIDTH), np.float32)
    sketch -= sketch.mean(0)
    pairs = []
    for _ in range(ORDERINGS):
        projected = sketch @ rng.standard_normal((SKETCH_WIDTH, CODE_BITS), np.float32)
        codes = (projected > 0) @ (1 << np.arange(CODE_BITS))
        pairs.append(pair_neighbours(np.lexsort([projected[:, 0], codes])))
    return np.concatenate(pairs)
