"""`state`: the scores of the whole history from its pieces, and states that are not ours."""

import base64
import json
import struct
import zlib
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import seqserve
from load_tests.anomalies import seasonal_noise
from seqserve import InputError

PER_STEP = ("scores", "flags", "expected", "low", "high")
BODY = 48  # where a state's doubles begin


@pytest.fixture(scope="module")
def model(chronos_bundle):
    return seqserve.load(chronos_bundle)


def one(model, item, **options):
    return model.anomalies([item], **options)["anomalies"][0]


def eventful(steps, channels=1, seed=0):
    """A season with spikes, an outage, a gap and a new level. A third channel is a counter."""
    rng, values = np.random.default_rng(seed), seasonal_noise(channels, steps, 24).T.copy()
    values[rng.integers(steps, size=4), 0] += 30
    values[steps // 2 : steps // 2 + 40, 0] = 0
    values[steps * 4 // 5 :, -1] += 40
    values[:, 2:] = values[:, 2:].cumsum(0)
    values[steps // 3 : steps // 3 + 20] = np.nan
    return values


def assert_pieces_match(ask, columns, cuts, **options):
    whole, state, events = ask(columns, state=True, **options), None, {}
    for start, stop in pairwise([0, *cuts, len(columns["values"])]):
        piece = {name: each[start:stop] for name, each in columns.items()}
        found = ask(piece | {"state": state}, state=True, **options)
        assert found["first"] == start
        assert all(found[name] == whole[name][start:stop] for name in PER_STEP)
        events |= {(each["start"], each["kind"] == "missing"): each for each in found["events"]}
        state = found["state"]
    assert sorted(events.values(), key=lambda each: each["start"]) == whole["events"] != []
    assert state == whole["state"]
    return whole


@pytest.mark.parametrize(
    ("steps", "channels", "options"),
    [(300, 1, {}), (9000, 1, {"direction": "up"}), (700, 3, {}), (700, 3, {"reference": 150})],
)
def test_pieces_get_exactly_what_the_whole_history_gets(model, steps, channels, options):
    values, rng = eventful(steps, channels), np.random.default_rng(0)
    cuts = {1, 2, 32, *rng.integers(1, steps, 25), *range(steps // 3 - 2, steps // 3 + 8)}
    whole = assert_pieces_match(
        lambda item, **more: one(model, item, **more), {"values": values}, sorted(cuts), **options
    )
    assert len(whole.pop("state")) < 23_000 * channels
    assert whole == one(model, {"values": values}, **options)


@pytest.mark.parametrize(
    "times",
    [
        list(pd.date_range("2024-03-25", periods=330, freq="h").strftime("%Y-%m-%d %H:%M")),
        [t.isoformat() for t in pd.date_range("2024-03-25", periods=330, freq="h", tz="CET")],
        list(pd.date_range("1990-01-31", periods=330, freq="ME").strftime("%Y-%m-%d")),
        list(pd.date_range("2024-01-01", periods=330, freq="B").strftime("%Y-%m-%d")),
        list(range(1_700_000_000, 1_700_000_000 + 330 * 60, 60)),
        list(range(330)),
    ],
    ids=["hours", "offsets", "month ends", "weekdays", "unix", "numbers"],
)
def test_steps_that_are_skipped_between_calls_are_missing(model, times):
    columns = {"values": eventful(300)[:, 0], "timestamps": times[:200] + times[230:]}
    cuts = [60, 61, 62, 160, 199, 200, 201, 250]
    whole = assert_pieces_match(lambda item, **more: one(model, item, **more), columns, cuts)
    assert ("missing", 200, 200) in [(e["kind"], e["start"], e["end"]) for e in whole["events"]]


def test_any_model_and_the_service_go_on_from_a_state(model, keyed_server):
    values = seasonal_noise(2, 200, 24).tolist()
    whole = model.anomalies(values)["anomalies"]
    state = one(model, values[0][:190], state=True)["state"]
    items = [{"values": values[0][190:], "state": state}, values[1], {"values": [1], "state": "x"}]
    body = {"model": "chronos2", "sequences": items, "state": True, "on_error": "skip"}
    resumed, fresh, bad = keyed_server.client.post("/anomalies", json=body).json()["anomalies"]
    assert (resumed["scores"], fresh["scores"]) == (whole[0]["scores"][190:], whole[1]["scores"])
    assert "sequences[2]: `state` takes the string" in bad["error"]
    table = model.predict(pd.DataFrame({"y": values[0][:190]}), route="anomalies", state=True)
    assert table["state"].dropna().to_dict() == {189: state}


def forge(state, change):
    """A changed state with a right checksum."""
    data = bytearray(base64.b64decode(state))
    change(data)
    struct.pack_into("<I", data, 8, zlib.crc32(data[12:]))
    return base64.b64encode(data).decode()


def test_a_wrong_state_is_named(model):
    days = ["2024-01-01", "2024-01-02"]
    item = {"values": {"a": [1, 2], "b": [3, 4]}, "timestamps": days}
    state = one(model, item, state=True)["state"]
    later = {"values": {"a": [1], "b": [3]}, "timestamps": ["2024-01-03"], "state": state}
    assert one(model, later)["first"] == 2
    wrong = [
        ({"state": 5}, "takes the string"),
        ({"state": "é"}, "takes the string"),
        ({"state": state[:-8]}, "damaged"),
        ({"state": forge(state, lambda data: data.insert(100, 0))}, "damaged"),
        ({"state": forge(state, lambda x: struct.pack_into("d", x, 800, np.nan))}, "damaged"),
        ({"state": forge(state, lambda x: struct.pack_into("I", x, 4, 9))}, "version 9"),
        ({"values": {"b": [1], "a": [3]}}, "other channels"),
        ({"values": [1]}, "other channels"),
        ({"values": {"a": [1e101], "b": [3]}}, "beyond"),
        ({"timestamps": days[1:]}, "read up to 2024-01-02"),
        ({"timestamps": [7]}, "another kind"),
        ({"values": {"a": [1], "b": [3], "c": [0]}, "future": {"c": [0]}}, "covariates"),
    ]
    for change, message in wrong:
        with pytest.raises(InputError, match=message):
            one(model, later | change)
    with pytest.raises(InputError, match="channel 0 holds a value beyond"):
        one(model, {"values": [1e101], "state": one(model, [1, 2], state=True)["state"]})


@pytest.mark.parametrize("seed", range(4))
def test_a_forged_state_gives_a_refusal_or_strict_json(model, seed):
    rng, values = np.random.default_rng(seed), eventful(900, 1 + seed)
    times = pd.date_range("2024-01-01", periods=900, freq="h", tz="UTC")
    state = one(model, {"values": values[:470], "timestamps": times[:470]}, state=True)["state"]
    odd = [0, 1, -1, 0.5, 31, 4097, 2**31, 2**39, 2.0**63, 1e-320, 1e150, 1e308, -1e308]

    def change(data):
        numbers = np.frombuffer(data, float, (len(data) - BODY - 8192 * (1 + seed)) // 8, BODY)
        places = rng.integers(len(numbers), size=rng.choice([3, 30, 300, 3000]))
        numbers[np.r_[places, rng.integers(1, 30)]] = rng.choice(odd, len(places) + 1)
        if rng.random() < 0.2:
            data[rng.integers(12, BODY)] = rng.integers(256)

    answered = 0
    for _ in range(60):
        item = {"values": values[470:570], "timestamps": times[470:570]}
        with suppress(InputError):
            json.dumps(one(model, item | {"state": forge(state, change)}), allow_nan=False)
            answered += 1
    assert answered > 20


@pytest.mark.parametrize("size", [1e-300, 1, 1e99])
def test_extreme_values_leave_a_state_that_is_taken_back(model, size):
    rng, state = np.random.default_rng(0), None
    for _ in range(12):
        values = rng.choice([0, size, -size, 1, 1e100], (2, 2)).repeat(rng.integers(1, 150), 0)
        values *= rng.random(values.shape) ** rng.integers(2)
        found = one(model, {"values": values, "state": state}, state=True, reference=50)
        state = json.loads(json.dumps(found, allow_nan=False))["state"]
