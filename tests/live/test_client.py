"""`seqserve.connect` gives what `seqserve.load` gives, through a service with tight limits."""

import pickle
import shutil
import subprocess
import sys
import threading
import warnings
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from PIL import Image

import seqserve
from tests import tiny
from tests.servers import serve
from tests.versions import make_waves

KEY = "secret"


@pytest.fixture(scope="module")
def service(make_models, chronos2_bundle):
    models = make_models("waves", "sales", "reviews", "zero-shot")
    shutil.copytree(Path(__file__).parents[1] / "released/format-2/image/1", models / "pictures/1")
    shutil.copytree(chronos2_bundle, models / "large")
    shutil.copytree(models / "sales", models / "changed")
    shutil.copytree(models / "reviews/1", models / "changed/2")
    seqserve.promote(models / "changed", 1)
    with serve(models, "--max-items", 7, "--max-body-bytes", 20_000, "--api-key", KEY) as server:
        yield server, models


@pytest.fixture
def compare(service):
    """Calls a method of the local model and of the served one, which must do the same."""
    server, models = service

    def attempt(model, method, *arguments, **keywords):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                found = getattr(model, method)(*arguments, **keywords)
            except seqserve.InputError as error:
                found = str(error)
        return found, [(str(each.message), each.filename) for each in caught]

    def compare(name, *arguments, **keywords):
        pair = seqserve.load(models / name), seqserve.connect(server.url, name, KEY, version=1)
        (local, warned), (served, also) = (attempt(m, *arguments, **keywords) for m in pair)
        assert (type(served), also) == (type(local), warned), served
        if isinstance(local, pd.DataFrame):
            pd.testing.assert_frame_equal(served, local, check_exact=True)
        else:
            assert served == local if isinstance(local, str | dict) else served.equals(local)
        return local, warned

    return compare


def make_shops(count=30):
    shops = pd.DataFrame(
        {"region": np.arange(count) % 2, "shop": [f"s{n // 2}" for n in range(count)]}
    )
    table = shops.merge(tiny.sales(30), how="cross")
    return table.assign(sales=table.sales + np.arange(len(table)) // 30)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_shuffled_table_is_cut_between_its_series(compare, convert):
    table = convert(make_shops().sample(frac=1, random_state=0).reset_index(drop=True))
    found, _ = compare("sales", "predict", table, id="region,shop", horizon=3, quantiles=[])
    assert len(found) == 90


def test_columns_are_found_in_the_whole_table_and_keep_their_types(compare):
    table = make_shops().query("region == 0").assign(id=lambda t: t.shop.str[1:].astype("int16"))
    table["date"] = table.date.dt.tz_localize("Asia/Tokyo")
    compare("zero-shot", "predict", table.drop(columns=["region", "shop"]), keep="date", mean=True)
    compare("zero-shot", "predict", table.set_index(["shop", "date"])[["sales"]])
    compare("zero-shot", "predict", table[["id", "date", "sales"]], route="anomalies")
    compare("zero-shot", "predict", tiny.sales(40).set_index("date").sales)
    compare("zero-shot", "forecast", table[["id", "date", "sales"]], horizon=2)


def test_items_may_be_whatever_a_loaded_model_takes(compare, service):
    frame = tiny.sales(30)
    dated = frame.set_index("date")
    items = [
        *(frame, dated, dated.sales, dated.sales.to_period("M")),
        {"id": 2**100, "values": pd.Series([1, None, 3], dtype="Int64")},
        {"id": Decimal("7.50"), "values": [Decimal("1.5"), 2, 3]},
        {"values": frame.sales, "timestamps": frame.date.dt.to_period("M")},
        pd.Series(["many"]),
    ]
    found, _ = compare("zero-shot", "forecast", items, horizon=2, on_error="skip")
    assert ["timestamps" in each for each in found["forecasts"]] == [1, 1, 1, 1, 0, 0, 1, 0]
    copy = pickle.loads(pickle.dumps(seqserve.connect(service[0].url, "zero-shot", KEY)))
    assert copy.forecast(items, horizon=2, on_error="skip") == found


def test_totals_need_one_request(compare, service):
    table = make_shops(4)
    found, _ = compare("sales", "predict", table, id="region,shop", totals=True, horizon=2)
    assert set(found.id) >= {"total", "0/total"}
    compare("sales", "forecast", [{"id": n, "values": [1, 3, n]} for n in range(3)], totals=True)
    assert "Only forecasts" in compare("waves", "predict", make_waves(2, seed=0), totals=True)[0]
    with pytest.raises(seqserve.InputError, match=r"one request.*--max-items"):
        seqserve.connect(service[0].url, "sales", KEY).predict(make_shops(), totals=True)


@pytest.mark.parametrize("count", [3, 20])
def test_a_future_file_is_cut_with_its_table(compare, tmp_path, count):
    table = make_shops(count).assign(price=lambda t: 1000.5 + np.arange(len(t)) % 7)
    past, future = table[table.date < "2012-04"], table[table.date >= "2012-04"]
    future = future.drop(columns="sales").sample(frac=1, random_state=0)
    future.to_csv(file := tmp_path / "prices.csv", index=False, sep=";", decimal=",")
    for given in (future, file):
        found, _ = compare("large", "predict", past, future_file=given, horizon=3, id="region,shop")
        assert len(found) == 3 * count


def test_warnings_and_errors_count_over_all_parts(compare):
    table = make_shops().astype({"sales": object}).drop(index=[40, 400, 800])
    table.loc[[500, 700], "sales"] = "many"
    _, warned = compare("sales", "predict", table, id="region,shop", on_error="skip")
    assert "Skipped 2" in warned[-1][0]
    assert "Row 499" in compare("sales", "predict", table, id="region,shop")[0]
    assert "Call `forecast`" in compare("sales", "classify", [[1, 2]])[0]
    assert "horizon" in compare("sales", "predict", table, horizon=0)[0]


def test_a_table_whose_series_are_all_skipped_says_so(compare):
    table = make_shops().assign(sales=np.nan)
    found, warned = compare(
        "sales", "predict", table, id="region,shop", target="sales", on_error="skip"
    )
    assert found.empty and "Skipped 30" in warned[-1][0]


@pytest.mark.filterwarnings("ignore:For ")
def test_a_named_version_has_its_own_routes_and_contract(service):
    (server, models), table = service, pd.DataFrame({"text": ["good", "bad"]})
    assert "forecast" in seqserve.connect(server.url, "changed", KEY).routes
    other = seqserve.connect(server.url, "changed", KEY, version=2)
    assert other.predict(table).equals(seqserve.load(models / "changed", version=2).predict(table))
    assert other.details["example"]["version"] == "2" and "labels" in other.details["contract"]
    with pytest.raises(seqserve.InputError, match="It has 1, 2"):
        seqserve.connect(server.url, "changed", KEY, version=3)


def test_items_without_ids_are_numbered_through(compare):
    texts = tiny.reviews()[:40].drop(columns="label")
    texts.loc[30, "text"] = ""
    assert compare("reviews", "predict", texts, top_k=1)[0].id.tolist() == list(range(1, 41))
    waves = make_waves(20, seed=0)
    compare("waves", "predict", waves.drop(columns="label"))
    rows = waves.value.to_numpy().reshape(20, 64).copy()
    compare("waves", "predict", pd.DataFrame(rows))
    compare("waves", "predict", pd.DataFrame({"values": list(rows)}))
    compare("reviews", "classify", texts.text)
    rows[11] = np.nan
    assert "sequences[11]" in compare("waves", "classify", rows)[0]
    compare("waves", "classify", list(rows), on_error="skip")
    compare("waves", "embed", [])


def test_one_version_answers_all_parts_under_a_canary(service):
    waves, table = seqserve.connect(service[0].url, "waves", KEY), make_waves(16, seed=0)
    truth = table.label[::64].to_numpy()
    shares = {(waves.predict(table[["id", "value"]]).label == truth).mean() for _ in range(24)}
    assert shares == {0, 1}


def test_mistakes_in_connecting_are_named(service):
    with pytest.raises(seqserve.InputError, match="API key"):
        seqserve.connect(service[0].url, "waves")
    with pytest.raises(seqserve.InputError, match="known models"):
        seqserve.connect(service[0].url, "wave", KEY)
    with pytest.raises(seqserve.InputError, match=r"sequences\[0\].*infinite"):
        seqserve.connect(service[0].url, "waves", KEY).classify([[1, float("inf")]])
    waves = seqserve.connect(service[0].url, "waves", KEY)
    with pytest.raises(seqserve.InputError, match="--record"):
        waves.feedback(pd.DataFrame({"id": [1], "label": "sine"}))


def test_a_busy_service_is_tried_again_as_it_asks(service, monkeypatch):
    statuses, waits = [429, 503], []

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            headers = {"x-api-key": KEY}
            body = httpx.get(service[0].url + self.path, headers=headers, trust_env=False).content
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("retry-after", "7")
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Busy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)
        try:
            seqserve.connect(f"http://127.0.0.1:{proxy.server_port}", "waves")
        finally:
            proxy.shutdown()
    assert waits == [7, 7]


def test_it_needs_no_torch(service):
    call = f"seqserve.connect({service[0].url!r}, 'reviews', {KEY!r}).classify(['fine'])"
    code = f"import seqserve, sys; {call}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_images_may_be_files_or_pixels(compare, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / "noise.png")
    items = [pixels, Image.fromarray(pixels), file, {"id": 4, "image": file.read_bytes()}]
    assert len(compare("pictures", "classify", items)[0]["predictions"]) == 4
