"""The forms that an item of `sequences` may take, and the messages for a bad one."""

import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError

TABLE = np.array([[1.0, 10.0], [np.nan, 20.0]])


@pytest.fixture(scope="module")
def model(chronos2_bundle):
    return seqserve.load(chronos2_bundle)


def points(model, item):
    """The forecasts of an item and its twin, which share a panel."""
    first, second = model.forecast([item, item], horizon=2)["forecasts"]
    assert first == second
    return first["point"]


@pytest.mark.parametrize("item", [TABLE.astype(np.float32), list(TABLE)])
def test_arrays_give_the_answer_of_lists(model, item):
    assert points(model, item) == points(model, [[1, 10], [None, 20]])


@pytest.mark.parametrize(
    "item", [{"values": {"a": [1, None], "b": [10, 20]}}, pd.DataFrame(TABLE, columns=["a", "b"])]
)
def test_named_channels_give_that_answer_by_name(model, item):
    a, b = np.transpose(points(model, [[1, 10], [None, 20]])).tolist()
    assert points(model, item) == {"a": a, "b": b}


def test_a_model_takes_its_channels_by_name_in_any_order(channels_bundle):
    model = seqserve.load(channels_bundle)
    names = json.loads(next(channels_bundle.glob("**/manifest.json")).read_text())["contract"][
        "channels"
    ]
    steps = np.random.default_rng(0).normal(size=(20, len(names)))
    named = {"values": dict(zip(names[::-1], steps.T[::-1], strict=True))}
    assert model.classify([named]) == model.classify([steps])


def test_pandas_brings_its_timestamps_and_categories(model):
    days, spelled = pd.date_range("2024-01-01", periods=2), ["2024-01-01", "2024-01-02"]
    channels = {"y": [1, 2], "wind": ["NE", None]}
    items = [pd.Series([1, 2], days), pd.DataFrame({"day": days, **channels})]
    plain = [{"values": each, "timestamps": spelled} for each in ([1, 2], channels)]
    found = model.forecast(items, horizon=1)
    assert found == model.forecast(plain, horizon=1)
    assert [each["timestamps"] for each in found["forecasts"]] == [["2024-01-03"]] * 2


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ([], "has 0 steps"),
        ([0.0] * 1_000_001, "takes 1 to 1,000,000"),
        (3.5, "takes a list"),
        ([1, "2"], r"values\[1\] holds '2'"),
        ([1, True], r"values\[1\] holds True"),
        ([[1, 2], [3]], r"values\[1\] is \[3\], and step 0 has 2"),
        ([[[1]]], "takes a number or null"),
        ([[]], "1 to 4096 channels"),
        ([float("inf")], "infinite"),
        ([10**400], "infinite"),
        ({"load": [1]}, "Named channels go inside"),
        ({"values": {"a": [1], "b": [1, 2]}}, "one length"),
        ({"values": {"a": [1, "x"]}}, "mixes text with 1"),
        ({"values": [1], "timestamps": ["a", "b"]}, "one entry for each of the 1 steps"),
        ({"values": [1], "id": 1.5}, "string or a whole number"),
        ({"values": [1], "future": [1]}, "`future`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_names_its_cause(model, item, cause):
    with pytest.raises(InputError, match=rf"sequences\[1\]: .*{cause}"):
        model.forecast([[1, 2], item])


def test_dates_in_an_index_are_not_dropped_for_a_few_missing_ones(model):
    index = ["NA", "NA", "NA", "2024-01-04", "2024-01-05"]
    with pytest.raises(InputError, match=r"timestamps\[0\] has no time"):
        model.forecast([pd.Series([1.0, 2, 3, 4, 5], index)])
