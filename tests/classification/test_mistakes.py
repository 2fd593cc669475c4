"""Options and items that a stored encoder cannot take, and the forms of a cell of values."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError, load

STORED = Path(__file__).parents[1] / "released" / "format-2"
PICTURE, PAIR = np.zeros((4, 4), np.uint8), {"text": "warm", "pair": "late"}
WAVE = np.sin(np.arange(48) / 2).tolist()


@cache
def open_stored(name):
    return load(STORED / name)


@pytest.mark.parametrize(
    ("name", "item", "options", "message"),
    [
        ("image", PICTURE, {"window": True}, "are for sequences and texts"),
        ("image", PICTURE, {"explain": True}, "Leave it out for images"),
        ("text", "warm", {"sample_rate": 2}, "for sequences, not texts"),
        ("text", "\ud800", {}, "surrogate"),
        ("text", "warm", {"multi_label": True}, "need `candidate_labels`"),
        ("text", "warm", {"candidate_labels": "a,a"}, "repeated"),
        ("text", "warm", {"hypothesis_template": "It is"}, "where the label goes"),
        ("series", WAVE, {"candidate_labels": "a,b"}, "labels of its own"),
        ("series", WAVE, {"window": 10**400}, "the model reads up to"),
        ("tagger", PAIR, {}, "Leave out its `pair`"),
    ],
)
def test_a_mistake_is_named(name, item, options, message):
    model = open_stored(name)
    with pytest.raises(InputError, match=message):
        (model.entities if name == "tagger" else model.classify)([item], **options)


def test_cells_with_named_channels_get_the_answers_of_a_list():
    model = open_stored("series")
    cells = [dict.fromkeys(model.bundle.manifest.contract["channels"], WAVE[n:]) for n in (0, 5)]
    listed = model.classify([{"values": cell} for cell in cells])
    assert model.classify(pd.DataFrame({"values": cells})) == listed


def test_a_pair_scores_as_its_best_window():
    model = open_stored("text-regressor")
    parts = ["The film was superb. " * 40, "The parcel was broken. " * 40]
    pairs = [{"text": "warm", "pair": each} for each in (*parts, "".join(parts))]
    *alone, both = (each["value"] for each in model.regress(pairs)["predictions"])
    assert both > max(alone) - 0.25 * abs(alone[0] - alone[1])
