"""Tables as bodies and as replies."""

import io
import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

import seqserve
from tests import tiny
from tests.service.calls import SINE, answer, problem
from tests.table_bodies import ARROW, CSV, EXCEL, PACKERS, PARQUET, encoded

ROUTE = "/forecast?model=sales&horizon=3"
SHOPS = pd.concat([tiny.sales(36).assign(shop=name) for name in ("Zürich", "@Köln")])
SHOPS = SHOPS.assign(date=pd.to_datetime(SHOPS["date"])).reset_index(drop=True)


def post(client, content, media_type=CSV, route=ROUTE, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return client.post(route, content=content, headers={"content-type": media_type, **headers})


@pytest.fixture(scope="module")
def expected(client):
    reply = answer(post(client, encoded(SHOPS, CSV)))
    assert [each["id"] for each in reply["forecasts"]] == ["Zürich", "@Köln"]
    return reply


@pytest.mark.parametrize("media_type", [PARQUET, ARROW, EXCEL])
def test_each_kind_of_table_gives_the_answers_of_csv(client, expected, media_type):
    assert answer(post(client, encoded(SHOPS, media_type), media_type)) == expected
    problem(post(client, encoded(SHOPS, media_type)[:200], media_type), 422)


@pytest.mark.parametrize("charset", ["windows-1252", "UTF-16"])
def test_a_stated_charset(client, expected, charset):
    content = SHOPS.to_csv(index=False).encode(charset)
    assert answer(post(client, content, f'text/csv; charset="{charset}"')) == expected
    assert "klingon" in problem(post(client, content, "text/csv; charset=klingon"), 422)


@pytest.mark.parametrize("codec", PACKERS)
def test_a_packed_body_has_the_limit_of_an_unpacked_one(client, expected, codec):
    pack = PACKERS[codec]
    assert answer(post(client, pack(encoded(SHOPS, CSV)), content_encoding=codec)) == expected
    body = pack(json.dumps({"model": "waves", "sequences": [SINE]}).encode())
    answer(post(client, body, "application/json", "/classify", content_encoding=codec))
    too_large = post(client, pack(b" " * 8_000_001), content_encoding=codec)
    assert "Unpacked, the body is over the limit of 8,000,000" in problem(too_large, 413)
    assert codec in problem(post(client, body[:-9], content_encoding=codec), 400)


def test_accept_gives_the_table_that_predict_gives(client, forecaster_bundle):
    expected = seqserve.load(forecaster_bundle).predict(SHOPS, horizon=3)
    replies = {
        kind: post(client, encoded(SHOPS, CSV), accept=kind) for kind in (PARQUET, ARROW, CSV)
    }
    for kind, reply in replies.items():
        assert reply.headers["content-type"].startswith(kind)
        assert (reply.headers["seqserve-model"], reply.headers["seqserve-version"]) == (
            "sales",
            "1",
        )
    for found in (
        pd.read_parquet(io.BytesIO(replies[PARQUET].content)),
        pa.ipc.open_stream(replies[ARROW].content).read_pandas(),
    ):
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    text = pd.read_csv(io.BytesIO(replies[CSV].content))
    assert text["point"].tolist() == expected["point"].tolist()
    assert text["id"].unique().tolist() == ["Zürich", "'@Köln"]  # never a formula


def test_a_table_leaves_out_a_skipped_item_and_a_header_names_it(client):
    items = [{"id": "good", "values": SINE}, {"id": "nö\r\nx: y", "values": [None]}]
    body = {"model": "waves", "sequences": items, "on_error": "skip"}
    reply = client.post("/classify", json=body, headers={"accept": CSV})
    assert pd.read_csv(io.BytesIO(reply.content))["id"].tolist() == ["good"]
    (warning,) = json.loads(reply.headers["seqserve-warnings"])
    assert "Skipped 1" in warning
    assert "nö" in warning


@pytest.mark.parametrize(
    ("header", "chosen"),
    [
        ("*/*", None),
        ("text/html,application/xml;q=0.9,*/*;q=0.8", None),
        ("application/json, text/csv", None),
        ("text/csv;q=0.5, */*", None),
        ("text/csv;q=0", None),
        ("text/csv;q=²", None),
        ("Text/CSV, */*", CSV),
        (f"application/json;q=0.1, text/csv;q=0.5, {PARQUET}", PARQUET),
    ],
)
def test_accept_is_weighed(client, header, chosen):
    reply = post(client, encoded(SHOPS, CSV), accept=header.encode("latin-1"))
    assert reply.headers["content-type"].startswith(chosen or "application/json")


@pytest.mark.parametrize("media_type", [CSV, ARROW])
def test_a_table_of_too_many_columns_is_refused_before_its_cells_are_read(client, media_type):
    names = [f"c{number}" for number in range(50_001)]
    body = ",".join(names).encode() + b"\n" + b"1," * 50_000 + b"1\n"
    if media_type == ARROW:
        sink = io.BytesIO()
        pa.ipc.new_stream(sink, pa.schema([(name, pa.int8()) for name in names])).close()
        body = sink.getvalue()
    reply = client.post(ROUTE, content=body, headers={"content-type": media_type})
    assert "over 50,000 columns" in problem(reply, 413)


def test_ids_come_back_as_they_went_in(client):
    ids = [12345678901234567, 2**64 + 1, 7, "007", None]
    body = {"model": "waves", "sequences": [{"id": id, "values": SINE} for id in ids]}
    predictions = answer(client.post("/classify", json=body))["predictions"]
    assert [each.get("id") for each in predictions] == ids
    reply = client.post("/classify", json=body, headers={"accept": CSV})
    found = pd.read_csv(io.BytesIO(reply.content), dtype=str)["id"].fillna("")
    assert found.tolist() == [*map(str, ids[:-1]), ""]
    body["sequences"] = body["sequences"][::2]
    reply = client.post("/classify", json=body, headers={"accept": EXCEL})
    rows = openpyxl.load_workbook(io.BytesIO(reply.content)).active.values
    assert [row[0] for row in rows] == ["id", "12345678901234567", 7, None]


@pytest.mark.parametrize("media_type", ["text/plain", CSV])
def test_a_body_with_one_text_a_line_keeps_its_first(client, media_type):
    texts = ["Loved it!", "Slow, and cold.", "It broke; never again."]
    reply = post(client, "\n".join(texts), media_type, "/classify?model=reviews")
    sent = json.dumps({"texts": texts})
    assert answer(reply) == answer(
        post(client, sent, "application/json", "/classify?model=reviews")
    )
    assert "application/json" in problem(
        post(client, sent, "text/plain", "/classify?model=reviews"), 422
    )


@pytest.mark.parametrize("route", ["forecast", "anomalies"])
@pytest.mark.parametrize(
    ("options", "values"),
    [({"aggregate": "sum", "frequency": "D"}, [3, 0, 4, 5]), ({"fill": 0}, [2, 0, 4, 5])],
)
def test_steps_are_aggregated_or_filled_by_a_field_or_a_parameter(client, route, options, values):
    days = [f"2024-01-0{day}" for day in (1, 2, 3, 4)]
    rows = pd.DataFrame({"ds": [days[0], days[0], *days[2:]], "y": [1, 2, 4, 5]})
    rows, path = rows[int("fill" in options) :], f"/{route}?model=zero-shot"
    whole = client.post(path, json={"sequences": [{"values": values, "timestamps": days}]})
    item = {"values": rows["y"].tolist(), "timestamps": rows["ds"].tolist()}
    assert answer(client.post(path, json={"sequences": [item], **options})) == answer(whole)
    query = "".join(f"&{name}={value}" for name, value in options.items())
    assert answer(post(client, encoded(rows, CSV), route=path + query)) == answer(whole)


def test_totals_and_periods_are_those_of_python(client, forecaster_bundle):
    options = {"horizon": 3, "totals": True, "per": "Y"}
    wanted = seqserve.load(forecaster_bundle).forecast(SHOPS, **options)["forecasts"]
    assert [each["id"] for each in wanted] == ["Zürich", "@Köln", "total"]
    route = f"{ROUTE}&totals=true&per=Y"
    assert answer(post(client, encoded(SHOPS, CSV), route=route))["forecasts"] == wanted
    table = pd.read_csv(
        io.BytesIO(post(client, encoded(SHOPS, CSV), route=route, accept=CSV).content)
    )
    assert table["mean"][table.id == "total"].tolist() == pytest.approx(wanted[2]["mean"])
    items = [{"id": f"north/{n}", "values": SINE} for n in range(2)]
    reply = answer(client.post(ROUTE, json={"sequences": items, "totals": True}))["forecasts"]
    assert [each["id"] for each in reply[2:]] == ["north/total", "total"]
    deep = [{"id": f"{n}/" * 20, "values": [1, 2]} for n in range(100)]
    problem(
        client.post(
            "/forecast?model=sales", json={"sequences": deep, "totals": True, "horizon": 5000}
        ),
        413,
    )
