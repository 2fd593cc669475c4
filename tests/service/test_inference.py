import json
import math

import pytest

import seqserve
from tests import tiny
from tests.service.calls import SALES, SINE, SQUARE, answer, at_once, problem, strict_json

CSV = {"content-type": "text/csv"}
JSON = {"content-type": "application/json"}


def test_classify_answers_as_the_python_api_does(client, series_bundle):
    items = [SINE, {"values": SQUARE, "id": "b"}]
    reply = client.post("/classify", json={"model": "waves", "sequences": items, "top_k": 1})
    assert answer(reply) == seqserve.load(series_bundle).classify(items, top_k=1)
    assert [each["label"] for each in reply.json()["predictions"]] == ["sine", "square"]
    timings = dict(part.split(";dur=") for part in reply.headers["server-timing"].split(", "))
    assert float(timings["queue"]) >= 0
    assert float(timings["compute"]) > 0


def test_forecast_has_the_shape_of_the_interface(client):
    dates = ["2019-10-31", "2019-11-30", "2019-12-31"]
    item = {"id": "shop-1", "values": [5, 7, 6], "timestamps": dates}
    body = {"model": "sales", "horizon": 2, "quantiles": [0.1, 0.9], "sequences": [item]}
    reply = answer(client.post("/forecast", json=body))
    (forecast,) = reply.pop("forecasts")
    assert reply == {"model": "sales", "version": "1"}
    assert (forecast["id"], forecast["timestamps"]) == ("shop-1", ["2020-01-31", "2020-02-29"])
    assert list(forecast["quantiles"]) == ["0.1", "0.9"]
    assert len(forecast["point"]) == 2


def test_sentiment_and_zero_shot_are_the_defaults(client):
    assert answer(client.post("/classify", json={"texts": ["warm"]}))["model"] == "sentiment"
    assert answer(client.post("/forecast", json={"sequences": [SALES]}))["model"] == "zero-shot"
    assert "motion, waves" in problem(client.post("/classify", json={"sequences": [SINE]}), 422)


def test_a_long_text_is_read_in_windows_or_refused(client):
    body = {"texts": ["warm", "a dull film " * 2000]}
    short, long = answer(client.post("/classify", json=body))["predictions"]
    assert "segments" not in short
    assert long["segments"][-1]["end"] == len(body["texts"][1])
    assert "texts[1]" in problem(client.post("/classify", json=body | {"truncate": False}), 422)


def test_explain_marks_spans(client):
    body = {"texts": ["The film was dull."], "explain": True}
    (prediction,) = answer(client.post("/classify", json=body))["predictions"]
    assert (13, 17) in [(span["start"], span["end"]) for span in prediction["importance"]]


def test_one_bad_request_among_eight_fails_alone(client):
    good, bad = [[value] * 3 for value in SINE], [[value] * 2 for value in SINE]
    bodies = [{"model": "motion", "sequences": [bad if n == 3 else good]} for n in range(8)]
    replies = at_once(client, "/classify", bodies)
    assert "sequences[0]: each step has 2 channel" in problem(replies.pop(3), 422)
    assert [answer(reply)["predictions"][0]["label"] for reply in replies] == ["sine"] * 7


@pytest.mark.parametrize("model", ["sales", "zero-shot"])
def test_requests_at_once_keep_their_own_options(client, model):
    bodies = [
        {"model": model, "sequences": [SALES[n:]], "horizon": 1 + 4 * n, "quantiles": [n / 10]}
        for n in range(1, 9)
    ]
    together = [answer(reply) for reply in at_once(client, "/forecast", bodies)]
    assert together == [answer(client.post("/forecast", json=body)) for body in bodies]


def test_a_large_request_keeps_its_order_and_names_its_item(client):
    items = [{"id": n, "values": (SINE, SQUARE)[n % 2][: 64 - n % 9]} for n in range(600)]
    reply = client.post("/classify", json={"model": "waves", "sequences": items})
    found = [(each["id"], each["label"]) for each in answer(reply)["predictions"]]
    assert found == [(n, ("sine", "square")[n % 2]) for n in range(600)]
    items[555] = [None, None]
    reply = client.post("/classify", json={"model": "waves", "sequences": items})
    assert problem(reply, 422).startswith("sequences[555]")
    assert "`on_error`" in reply.json()["detail"]
    reply = client.post("/classify?on_error=skip", json={"model": "waves", "sequences": items})
    skipped = answer(reply)["predictions"]
    assert skipped.pop(555)["error"].startswith("sequences[555]")
    assert [(each["id"], each["label"]) for each in skipped] == found[:555] + found[556:]


@pytest.mark.parametrize(
    ("route", "model"), [("/classify", "waves"), ("/forecast", "sales"), ("/forecast", "zero-shot")]
)
@pytest.mark.parametrize(
    "values",
    [
        *("[1e308, -1e308, 1e308]", "[1e99, -1e99, 1e99]", "[1e-320, 0]", "[null, null]", "[]"),
        *("[NaN]", "[Infinity]", "[-Infinity]", "[1e999]", f"[{'9' * 400}]", f"[{'9' * 5000}]"),
        *("[true]", '["1"]', "[[1], 2]", "[[]]", "{}", '{"values": {}}', '"\\ud800"'),
    ],
    ids=lambda values: values[:20],
)
def test_odd_values_give_a_finite_answer_or_a_refusal(client, route, model, values):
    body = f'{{"model": "{model}", "sequences": [{SINE}, {values}]}}'
    reply = client.post(route, content=body, headers=JSON)
    if reply.status_code == 200:
        assert "null" not in reply.text  # as the encoder would write NaN
        strict_json(reply)
    elif reply.status_code == 400:
        assert "not valid JSON" in problem(reply, 400)
    else:
        assert problem(reply, 422).startswith("sequences[1]")


def test_an_empty_text_beside_a_good_one(client):
    predictions = answer(client.post("/classify", json={"texts": ["warm", ""]}))["predictions"]
    assert all(math.isfinite(each["confidence"]) for each in predictions)


@pytest.mark.parametrize(
    ("route", "body", "status", "said"),
    [
        ("/classify", {"model": "wave", "sequences": [SINE]}, 404, "waves, zero-shot"),
        ("/classify", {"model": "waves", "version": "9", "sequences": [SINE]}, 404, "It has 1"),
        ("/classify", {"model": "sales", "sequences": [SINE]}, 422, "on /forecast"),
        ("/classify", {"model": "waves", "texts": ["a"]}, 422, "takes `sequences`"),
        ("/classify", {"images": ["AAAA"]}, 404, "No model takes images"),
        ("/classify", {"texts": ["a"], "sequences": [SINE]}, 422, "one list of items"),
        ("/classify", {}, 422, "`sequences` or `texts` or `images`"),
        ("/classify", [SINE], 422, "takes an object"),
        ("/classify", {"texts": []}, 422, "texts: got []"),
        ("/classify", {"texts": "a"}, 422, "texts: got 'a'"),
        ("/classify", {"texts": ["a"], "topk": 1}, 422, "topk: unknown field. The fields:"),
        ("/classify", {"texts": ["a"], "top_k": 0}, 422, "top_k: got 0"),
        ("/classify", {"model": "waves", "sequences": SINE}, 422, "sequences[0]"),
        ("/classify", {"texts": ["a"] * 20_001}, 413, "1 to 20,000"),
        ("/classify", {"texts": ["a"] * 257, "explain": True}, 413, "1 to 256"),
        ("/forecast", {"sequences": [[0] * 1_000_001]}, 422, "1 to 1,000,000"),
        ("/forecast", {"sequences": [SALES], "horizon": 10_001}, 422, "10000"),
        ("/forecast", {"sequences": [SALES], "horizon": "2"}, 422, "horizon: got '2'"),
        ("/forecast", {"sequences": [SALES], "quantiles": [0.01]}, 422, "0.1 to 0.9"),
        ("/forecast", {"sequences": [[1]] * 300, "horizon": 10_000}, 413, "10,000,000"),
        ("/forecast", {"sequences": [[[[[[[[[1]]]]]]]]]}, 422, "nested more than 8"),
        ("/nowhere", {}, 404, "/docs"),
        ("/models", {}, 405, "/docs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(client, route, body, status, said):
    assert said in problem(client.post(route, json=body), status)


@pytest.mark.parametrize(
    ("content", "headers", "status", "said"),
    [
        (b'{"texts": ["a"', JSON, 400, "not valid JSON"),
        (b'{"texts": ["\xff"]}', JSON, 400, "UTF-8"),
        (rb'{"texts": ["\ud83d\ude42 \ud83d"]}', JSON, 400, "half of a character"),
        (b'{"texts": ["a"], "candidate_labels": ["b", "b"]}', JSON, 422, "]. The label 'b' is"),
        (b'{"sequences": [[NaN]]}', JSON, 400, "null"),
        (b"[" * 100_000, JSON, 422, "nested"),
        (b'{"texts": ' + b"[" * 100_000, JSON, 422, "nested"),
        (b'{"sequences": [' + b"[]," * 2_000_000 + b"[]]}", JSON, 413, "2,000,000 lists"),
        (b"", JSON, 400, "empty"),
        (b"a=1", {"content-type": "application/x-www-form-urlencoded"}, 415, "application/json"),
        (b"{}", JSON | {"content-encoding": "br"}, 415, "gzip or zstd"),
        (b"{}", JSON | {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (b"{}", JSON | {"x-request-timeout": "soon"}, 400, "X-Request-Timeout"),
        (b" " * 8_000_001, JSON, 413, "8,000,000 bytes"),
        ((b" " * 100_000 for _ in range(81)), JSON, 413, "8,000,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_read(client, content, headers, status, said):
    assert said in problem(client.post("/classify", content=content, headers=headers), status)


def test_a_get_is_told_to_post(client):
    reply = client.get("/classify")
    assert "POST" in problem(reply, 405)
    assert reply.headers["allow"] == "POST"


def test_json_as_windows_saves_it_and_in_chunks(client):
    body = {"texts": ["a charming café"], "top_k": 1}
    typed = json.dumps(body | {"top_k": 1.0}, indent=2, ensure_ascii=False)
    saved = typed.replace("\n", "\r\n").encode("utf-8-sig")
    headers = {"content-type": "Application/JSON; charset=UTF-8"}
    reply = client.post("/classify", content=iter([saved[:9], saved[9:]]), headers=headers)
    assert answer(reply) == answer(client.post("/classify", json=body))


def test_a_csv_body_takes_its_options_from_the_query(client):
    table = tiny.sales(36)
    route = "/forecast?model=sales&horizon=3&quantiles=0.2,0.8&echo=1"
    reply = answer(client.post(route, content=table.to_csv(index=False), headers=CSV))
    item = {"values": list(table["sales"]), "timestamps": list(table["date"].astype(str))}
    body = {"model": "sales", "horizon": 3, "quantiles": [0.2, 0.8], "sequences": [item]}
    assert reply["forecasts"] == answer(client.post("/forecast", json=body))["forecasts"]
    read = {"values": [[value] for value in table["sales"]], "timestamps": item["timestamps"]}
    assert reply["inputs"] == [read]


def test_csv_bodies_to_classify(client):
    rows = "".join(f"{n},{v}\n" for n, wave in (("a", SINE), ("b", SQUARE)) for v in wave)
    reply = client.post("/classify?model=waves&echo=1", content="id,value\n" + rows, headers=CSV)
    found = [(each["id"], each["label"]) for each in answer(reply)["predictions"]]
    assert found == [("a", "sine"), ("b", "square")]
    assert reply.json()["inputs"] == [{"values": [[value] for value in SINE]}]

    table = 'said,stars\n"Warm, clever",5\nThe film was dull.,1\n'
    reply = answer(client.post("/classify?text=said", content=table, headers=CSV))
    assert [each["label"] for each in reply["predictions"]] == ["praise", "complaint"]


@pytest.mark.parametrize(
    ("query", "table", "said"),
    [
        ("horizn=3", "sales\n1\n2\n", "horizn: unknown field"),
        ("horizon=x", "sales\n1\n2\n", "horizon: got 'x'"),
        ("future_file=a.csv", "sales\n1\n2\n", "future_file: unknown field"),
        ("echo=-1", "sales\n1\n2\n", "echo: got '-1'"),
        ("target=profit", "sales\n1\n2\n", "profit"),
        ("target=sales", "date,sales\n2020-01-01,5\n2020-02-01,7\n2020-02-01,6\n", "2020-02-01"),
    ],
)
def test_a_mistake_with_a_csv_body(client, query, table, said):
    assert said in problem(client.post(f"/forecast?{query}", content=table, headers=CSV), 422)
