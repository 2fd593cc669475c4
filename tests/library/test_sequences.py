import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seqserve import InputError
from seqserve.io.sequences import MAX_STEPS, parse_sequences, parse_series, select_channels

TABLE = np.array([[1.0, 10.0], [np.nan, 20.0]])


@pytest.mark.parametrize(
    ("item", "form"),
    [
        ([[1, 10], [None, 20]], "steps"),
        (TABLE.astype(np.float32), "steps"),
        (list(TABLE), "steps"),
        ({"values": {"b": [10, 20], "a": [1, None]}}, "named"),
        (pd.DataFrame(TABLE, columns=["a", "b"]), "named"),
    ],
)
def test_every_form_gives_the_same_table(item, form):
    (panel,) = parse_sequences([item, item], dated=False).groups
    assert (panel.form, panel.offsets.tolist()) == (form, [0, 2, 4])
    np.testing.assert_array_equal(select_channels(panel, ["a", "b"]), [*TABLE, *TABLE])


def test_pandas_brings_its_timestamps_and_categories():
    days = pd.date_range("2024-01-01", periods=2)
    assert list(parse_series(pd.Series([1, 2], days)).timestamps) == list(days)
    series = parse_series(pd.DataFrame({"day": days, "y": [1, 2], "wind": ["NE", None]}))
    assert (list(series.timestamps), series.names) == (list(days), ("y",))
    assert list(series.categories["wind"]) == ["NE", None]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ([], "has 0 steps"),
        ([0.0] * (MAX_STEPS + 1), "takes 1 to 1,000,000"),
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
def test_a_bad_item_names_its_cause(item, cause):
    roster = parse_sequences([[1, 2], item], dated=False).roster
    with pytest.raises(InputError, match=rf"sequences\[1\]: .*{cause}"):
        roster.raise_first()


KEYS = st.sampled_from(["values", "id", "timestamps", "future", "a"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(JSON | st.fixed_dictionaries({"values": JSON}))
def test_any_json_is_parsed_or_refused(item):
    try:
        series = parse_series(item)
    except InputError:
        return
    assert series.values.ndim == 2
    assert len(series.values) > 0
    assert not np.isinf(series.values).any()
