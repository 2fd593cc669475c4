"""Runs in the `nixtla` client's own environment: `python timegpt_client.py URL KEY`.

Each check calls the unchanged client, and the service's own route for the same numbers.
"""

import io
import logging
import sys
import warnings
from functools import partial

import httpx
import numpy as np
import pandas as pd
from nixtla import NixtlaClient
from nixtla.nixtla_client import ApiError

logging.disable(logging.WARNING)
warnings.simplefilter("ignore", FutureWarning)  # of calls that the client will rename

URL, KEY = sys.argv[1:]
client = NixtlaClient(api_key=KEY, base_url=URL, max_retries=1)
http = httpx.Client(base_url=URL, headers={"x-api-key": KEY}, timeout=60)


def shops(lengths=(150, 170), freq="h"):
    """The client sends float32, which holds these values exactly."""
    rng, tables = np.random.default_rng(0), []
    for name, steps in enumerate(lengths):
        y = 100 + 20 * np.sin(np.arange(steps) * np.pi / 6) + rng.normal(size=steps)
        y[-8] += 40
        cells = {"unique_id": name, "ds": pd.date_range("2010-01-01", periods=steps, freq=freq)}
        cells |= {"y": (8 * y).round() / 8, "price": rng.integers(5, 9, steps)}
        cells |= {"visits": rng.integers(50, size=steps), "sky": rng.choice(["sun", "rain"], steps)}
        tables.append(pd.DataFrame(cells))
    return pd.concat(tables, ignore_index=True)


def plain(table):
    return table[["unique_id", "ds", "y"]]


def own(route, table, **options):
    """The table that the service's own route gives for this one."""
    headers = {"content-type": "text/csv", "accept": "text/csv"}
    options = {"model": "zero-shot", "target": "y", **options}
    reply = http.post(route, content=table.to_csv(index=False), params=options, headers=headers)
    assert reply.is_success, reply.text
    return pd.read_csv(
        io.BytesIO(reply.content), parse_dates=["time"], float_precision="round_trip"
    )


def assert_same(theirs, ours, **columns):
    assert len(theirs) == len(ours) > 0
    assert theirs.ds.tolist() == ours.time.tolist()
    for our_name, their_name in columns.items():
        np.testing.assert_array_equal(theirs[their_name], ours[our_name.replace("_", ".")])


BAND = {"point": "TimeGPT", "q0_1": "TimeGPT-lo-80", "q0_9": "TimeGPT-hi-80"}


def keys():
    assert client.validate_api_key()
    assert not NixtlaClient(api_key="wrong", base_url=URL).validate_api_key()
    assert client.list_models() == ["chronos2", "sales", "zero-shot"]


def forecast():
    for freq, model in [("h", "zero-shot"), ("B", "zero-shot"), ("MS", "sales"), ("ME", "sales")]:
        table = plain(shops(freq=freq))
        chosen = {"model": model} if model == "sales" else {}
        theirs = client.forecast(table, h=6, level=[80], **chosen)
        assert_same(theirs, own("/forecast", table, horizon=6, model=model), **BAND)
    theirs = client.forecast(table, h=3, quantiles=[0.25, 0.5], num_partitions=2)
    ours = own("/forecast", table, horizon=3, quantiles="0.25")
    assert_same(theirs, ours, point="TimeGPT-q-50", q0_25="TimeGPT-q-25")


def covariates():
    table = shops()
    coming = table.groupby("unique_id").tail(4)
    theirs = client.forecast(
        table.drop(coming.index),
        h=4,
        level=[80],
        X_df=coming[["unique_id", "ds", "price", "sky"]],
        hist_exog_list=["visits"],
        categorical_exog_list=["sky"],
        model="chronos2",
    )
    table.loc[coming.index, ["y", "visits"]] = np.nan
    ours = own("/forecast", table, horizon=4, model="chronos2", future=["price", "sky"])
    assert_same(theirs, ours, **BAND)
    without = client.forecast(plain(table.drop(coming.index)), h=4, model="chronos2")
    assert not np.allclose(without.TimeGPT, theirs.TimeGPT)


def cross_validation():
    table = shops().drop(columns="sky")
    theirs = client.cross_validation(
        table,
        h=4,
        n_windows=3,
        step_size=5,
        level=[80],
        hist_exog_list=["visits"],
        model="chronos2",
    )
    assert len(theirs) == 2 * 3 * 4
    for (name, cutoff), window in theirs.groupby(["unique_id", "cutoff"]):
        known = table[(table.unique_id == name) & (table.ds <= window.ds.max())].copy()
        known.loc[known.ds > cutoff, ["y", "visits"]] = np.nan
        ours = own("/forecast", known, horizon=4, model="chronos2", future="price")
        assert_same(window, ours, **BAND)


def in_sample_values():
    table = plain(shops(freq="MS"))
    theirs = client.forecast(table, h=2, level=[80], add_history=True, model="sales")
    assert theirs.groupby("unique_id").size().tolist() == [138 + 2, 158 + 2]
    assert_same(theirs[6:7], own("/forecast", table[:18], horizon=1, model="sales"), **BAND)
    short = client.forecast(table[:60], h=2, add_history=True)
    assert_same(short[8:9], own("/forecast", table[:20], horizon=1), point="TimeGPT")


def anomalies():
    table = plain(shops())
    columns = {"expected": "TimeGPT", "flag": "anomaly"}
    columns |= {"low": "TimeGPT-lo-99.99", "high": "TimeGPT-hi-99.99"}
    theirs = client.detect_anomalies(table, level=99.99)
    assert_same(theirs, own("/anomalies", table).dropna(), **columns)
    assert theirs.groupby("unique_id").anomaly.nth(-8).all()
    online = client.detect_anomalies_online(table, h=4, detection_size=20, level=99.99)
    assert_same(online, own("/anomalies", table, last=20), score="anomaly_score", **columns)

    table = shops().drop(columns=["sky", "visits"])
    theirs = client.detect_anomalies(table, level=99.99, model="chronos2")
    ours = own("/anomalies", table, model="chronos2", future="price")
    assert_same(theirs, ours.dropna(), **columns)


def zstd():
    sent = []

    def watched(**keywords):
        return httpx.Client(**keywords, event_hooks={"request": [sent.append]})

    watching = NixtlaClient(api_key=KEY, base_url=URL)
    watching._make_client = watched
    table = plain(shops([200_000], freq="min"))
    theirs = watching.detect_anomalies_online(table, h=1, detection_size=10, level=99.99)
    assert sent[-1].headers["content-encoding"] == "zstd"
    assert_same(theirs, own("/anomalies", table, last=10), score="anomaly_score")


def refusals():
    table = plain(shops())
    forecast = partial(client.forecast, table, h=2)
    online = partial(client.detect_anomalies_online, table, h=2, detection_size=5)
    calls = {
        "finetune_steps": partial(forecast, finetune_steps=5),
        "finetune_loss": partial(forecast, finetune_loss="mae"),
        "finetuned_model_id": partial(forecast, finetuned_model_id="mine"),
        "clean_ex_first": partial(forecast, clean_ex_first=False),
        "multivariate": partial(forecast, multivariate=True),
        "model_parameters": partial(forecast, model_parameters={"depth": 2}),
        "level: got 95": partial(forecast, level=[95]),
        "reads no covariates": partial(forecast, date_features=["hour"]),
        "not the model's": partial(forecast, date_features=["hour"], model="sales"),
        "feature_contributions": partial(
            forecast, date_features=["hour"], model="chronos2", feature_contributions=True
        ),
        "there is no 'other'": partial(forecast, model="other"),
        "threshold_method": partial(online, threshold_method="multivariate"),
        "step_size": partial(online, step_size=1),
        "these windows need": partial(client.cross_validation, table, h=50, n_windows=3),
        "/v2/finetune is not supported": partial(client.finetune, table),
    }
    for cause, call in calls.items():
        assert cause in refusal_of(call), cause


def refusal_of(call):
    try:
        call()
    except ApiError as error:
        return error.body["detail"]
    return ""


if __name__ == "__main__":
    for check in (
        keys,
        forecast,
        covariates,
        cross_validation,
        in_sample_values,
        anomalies,
        zstd,
        refusals,
    ):
        check()
        print(check.__name__)
