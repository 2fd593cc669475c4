"""Copies and near copies stay on one side of a split, and honest items stay apart.

These are properties of the routines themselves: a bundle does not say which items were held out.
"""

import string

import numpy as np
import pytest

from seqserve.core.items import Corpus
from seqserve.io.recordings import Recordings, cut_windows
from seqserve.model_export.training.series.data import SeriesData
from seqserve.model_export.training.splits import (
    group_series,
    group_texts,
    stratified_folds,
    stratified_split,
)


def sentences(count, length, seed=0):
    rng = np.random.default_rng(seed)
    words = ["".join(each) for each in rng.choice(list(string.ascii_lowercase), (2000, 5))]
    return [" ".join(each) for each in rng.choice(words, (count, length))]


def groups_of(texts):
    return group_texts(Corpus.from_texts(texts), np.arange(len(texts)) % 2)


def change_words(text, places):
    return " ".join(f"other{'x' * n}" if n in places else w for n, w in enumerate(text.split()))


@pytest.mark.parametrize(
    ("length", "change"),
    [
        (2, lambda text: f"  {text.upper().replace(' ', ',  ')}!?"),
        (6, lambda text: text.replace("1042", "A77")),
        (9, lambda text: change_words(text, [3])),
        (9, lambda text: f"please {text}"),
        (30, lambda text: change_words(text, [0, 11, 20])),
    ],
)
def test_near_copies_of_a_text_share_its_group(length, change):
    texts = [f"{text} #1042" for text in sentences(300, length)]
    groups = groups_of([*texts, *map(change, texts)])
    assert len(set(groups)) == 300 and (groups[:300] == groups[300:]).all()


@pytest.mark.parametrize(
    "texts",
    [
        [f"turn {way} the {thing}" for way in ("on", "off") for thing in ("fan", "lamp", "tv")],
        [f"alarm at {hour}" for hour in range(12)],
        ["👍", "👎", "?", "!"],
        [f"{text} {sentences(1, 80, seed=1)[0]}" for text in sentences(40, 4)],  # one footer
    ],
)
def test_honest_texts_stay_apart(texts):
    assert len(set(groups_of(texts))) == len(texts)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, rng: x.round(1),
        lambda x, rng: 1e6 + x * [3, 0.01],
        lambda x, rng: x + 0.05 * x.std(1, keepdims=True) * rng.normal(size=x.shape),
    ],
)
def test_near_copies_of_a_series_share_its_group(change):
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(300, 80, 2)).cumsum(1)
    groups = group_series([*walks, *change(walks, rng)], np.arange(600) % 2)
    assert len(set(groups)) == 300 and (groups[:300] == groups[300:]).all()


@pytest.mark.parametrize("noise", [0, 0.02, 0.1])
@pytest.mark.parametrize("phases", [0, 1])
def test_the_sine_waves_of_a_class_are_not_one_item(noise, phases):
    rng, strata = np.random.default_rng(0), np.arange(400) % 2
    turns = np.arange(64) / (16 + 8 * strata[:, None]) + phases * rng.random((400, 1))
    waves = rng.uniform(1, 2, (400, 1)) * np.sin(2 * np.pi * turns)
    groups = group_series((waves + rng.normal(0, noise, waves.shape))[..., None], strata)
    assert np.bincount(groups).max() <= 20
    assert np.bincount(strata[stratified_split(strata, 0.2, 0, groups)[1]]).tolist() == [40, 40]


@pytest.mark.parametrize("seed", range(10))
def test_splits_and_folds_keep_groups_whole_and_classes_in_proportion(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(300), [200, *rng.integers(1, 6, 299)]))
    strata = rng.choice(3, 300, p=[0.6, 0.3, 0.1])[groups]
    training, validation = stratified_split(strata, 0.2, seed, groups)
    assert set(groups[training]).isdisjoint(groups[validation])
    small = np.bincount(strata[groups > 0])
    wanted = np.minimum(0.2 * np.bincount(strata), small)
    assert np.abs(np.bincount(strata[validation]) - wanted).max() <= 5
    folds = stratified_folds(strata, 5, seed, groups)
    assert sum(len(set(groups[fold])) for fold in folds) == 300
    assert all(len(set(strata[fold])) == 3 for fold in folds)


def test_a_class_of_one_repeated_item_costs_the_others_no_training_items():
    strata, groups = np.repeat([0, 1], [900, 100]), np.append(np.zeros(900, int), range(1, 101))
    assert len(stratified_split(strata, 0.1, 0, groups)[1]) in (10, 11)


def test_a_copied_recording_stays_with_its_original():
    signals = np.random.default_rng(0).normal(size=(10, 5, 40, 1))
    whole = Recordings.from_grid(np.r_[signals, 2 * signals].reshape(20, 200, 1), list("ab" * 10))
    windows = cut_windows(whole, 40, 40, labelled=True)
    parts = SeriesData(windows).split(0.2, seed=0)
    training, validation = (set(windows.places[part] % 10) for part in parts)
    assert validation and training.isdisjoint(validation)


def test_a_file_sorted_by_label_gets_a_stratified_split():
    targets = np.repeat([0, 1, 2, 3], [50, 30, 19, 1])
    training, validation = stratified_split(targets, 0.2, seed=0)
    assert np.bincount(targets[validation], minlength=4).tolist() == [10, 6, 4, 0]
    assert sorted([*training, *validation]) == list(range(100))


@pytest.mark.parametrize("recordings", [1, 5])
def test_no_step_of_a_recording_is_on_both_sides_of_the_split(recordings):
    rng = np.random.default_rng(0)
    whole = Recordings.from_grid(rng.normal(size=(2 * recordings, 400, 1)), list("ab" * recordings))
    windows = cut_windows(whole, 40, 10, labelled=True)
    data = SeriesData(windows)
    training, validation = data.split(0.2, seed=0)
    first, second = (
        {(windows.places[n], windows.begins[n] + step) for n in part for step in range(40)}
        for part in (training, validation)
    )
    assert first.isdisjoint(second)
    assert set(data.targets.values[validation]) == {0, 1}
    shared = {n for n, _ in first} & {n for n, _ in second}
    assert len(shared) == (2 if recordings == 1 else 0)
