"""Answers go into a real database, actuals follow, and the scores are those of the replies."""

import json
import shutil
import sqlite3
from contextlib import ExitStack, closing

import numpy as np
import pandas as pd
import pytest

import seqserve
from tests import tiny
from tests.databases import run_postgres
from tests.servers import serve, wait_until
from tests.service.calls import SALES, SINE, answer, at_once, keeps_answering, loaded, problem
from tests.versions import STORED, add_version, make_waves

AWKWARD = ["'; DROP TABLE seqserve_answers; --", "007", "7", "nul\0", "žluť 🐍", "x" * 9000, "=1+1"]
UNRECORDED = {"seqserve-record": "no"}


def make_shops(names, months=48):
    frames = (tiny.sales(months).assign(shop=name) for name in names)
    return pd.concat(f.assign(sales=f.sales * (1 + n)) for n, f in enumerate(frames))


def evaluate(model, address, *flags):
    return json.loads(tiny.command("evaluate", model, "--recorded", address, "--json", *flags))


def wait_for_live(server, model, version, pairs):
    def find():
        found = answer(server.client.get(f"/models/{model}"))["live"].get(version)
        return found and found["pairs"] == pairs and found

    return wait_until(find, "the live scores")


def score_replies(forecasts, actuals):
    rows = forecasts.merge(actuals, left_on=["id", "time"], right_on=["shop", "date"])
    error = rows.point - rows.sales
    inside = rows.sales.between(rows["q0.1"], rows["q0.9"])
    scores = {"mae": error.abs().mean(), "mse": (error**2).mean(), "coverage": inside.mean()}
    return scores | {"bias": error.sum() / rows.sales.abs().sum(), "pairs": len(rows)}


@pytest.fixture
def postgres():
    with run_postgres() as server:
        yield server


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def recording(request, make_models):
    models = make_models("waves", "sales", "reviews", "zero-shot")
    with ExitStack() as stack:
        address = models / "my record?.db"
        if request.param == "postgres":
            address = stack.enter_context(run_postgres()).create_database()
        server = stack.enter_context(serve(models, "--record", address, "--record-inputs"))
        yield server, models, address
        assert not server.metric("seqserve_record_dropped_total")
        errors = [line for line in server.log() if line["level"] == "error"]
        assert not errors, errors[0].get("traceback")


def test_actuals_may_come_early_late_twice_and_corrected(recording, tmp_path):
    server, models, address = recording
    sales, table = seqserve.connect(server.url, "sales"), make_shops(AWKWARD)
    table.loc[table.shop == "007", "sales"] += 0.5
    months = sorted(set(table.date))
    early, late = table[table.date == months[40]], table[table.date > months[35]]
    assert sales.feedback(early)["matched"] == 0
    forecasts = pd.concat([sales.predict(table[table.date < months[n]]) for n in (36, 39)])
    sales.feedback(late.assign(sales=1e14), id="shop")  # a slip, which must leave no trace
    for _ in range(2):
        reply = sales.feedback(pd.concat([late.assign(sales=0), late]), id="shop")
        assert reply == {"model": "sales", "stored": len(late), "matched": len(late), "empty": 0}
    expected = score_replies(forecasts, late)

    def is_right():
        found = server.metric("seqserve_live_score", model="sales", version="1", score="mse")
        return found == pytest.approx(expected["mse"])

    wait_until(is_right)
    live = wait_for_live(server, "sales", "1", expected["pairs"])
    scores = evaluate(models / "sales", address, "--output", tmp_path / "rows.csv")
    for found in (live, scores, scores["by_version"][0]):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-9)
    firsts = forecasts[forecasts.time.isin([months[36]])]
    thirds = forecasts.iloc[len(forecasts) // 2 :].loc[lambda each: each.time == months[39]]
    by_step = score_replies(pd.concat([firsts, thirds]), late)["mae"]
    assert live["by_step"][0]["mae"] == pytest.approx(by_step) == scores["by_step"][0]["mae"]

    rows = pd.read_csv(tmp_path / "rows.csv", parse_dates=["time"])
    assert (len(rows), rows.actual.count()) == (len(forecasts), expected["pairs"])
    last_year = table.assign(time=table.date + pd.DateOffset(years=1), id=table.shop)
    naive = forecasts.merge(last_year, on=["id", "time"]).assign(point=lambda each: each.sales)
    baseline = score_replies(naive[forecasts.columns], late)["mae"]
    labels = {"model": "sales", "score": "mae"}
    found = server.metric("seqserve_baseline_score", baseline="seasonal_naive", **labels)
    assert found == pytest.approx(baseline)
    assert server.metric("seqserve_validation_score", **labels) > 0

    evaluate(models / "sales", address, "--examples", tmp_path / "again.parquet")
    again = pd.read_parquet(tmp_path / "again.parquet").query("id == '007'")
    assert again.sales.tolist() == table.query("shop == '007'").sales.tolist()
    assert again.time.tolist() == months


def test_channels_zones_and_series_without_ids_or_times_all_join(recording):
    server, models, address = recording
    model = seqserve.connect(server.url, "zero-shot")
    hours = pd.date_range("2024-03-01", periods=52, freq="h", tz="Europe/Prague")
    both = pd.DataFrame({"id": 5, "time": hours, "load": np.arange(52.0), "heat": 3.0})
    model.predict(both[:48], horizon=4)
    assert model.feedback(both[48:].drop(columns="load"))["matched"] == 4
    in_utc = both[48:].assign(time=hours[48:].tz_convert("UTC"))
    assert model.feedback(in_utc.melt(["id", "time"], var_name="channel"))["matched"] == 8
    assert model.feedback(both[48:].assign(time=hours[48:].tz_localize(None)))["matched"] == 0

    model.predict(tiny.sales(36), horizon=4, quantiles=[])
    text = "date;sales\n01.01.2013;1.234,5\n01.02.2013;\n15.02.2013;7,5\n"
    path, csv = "/feedback?model=zero-shot", {"content-type": "text/csv"}
    reply = answer(server.client.post(path, content=text, headers=csv))
    assert (reply["stored"], reply["matched"], reply["empty"]) == (2, 1, 1)

    body = {"model": "zero-shot", "sequences": [SINE, SINE], "horizon": 2}
    request = server.client.post("/forecast", json=body).headers["x-request-id"]
    steps = {"id": f"{request}/2", "timestamps": [1, 2], "values": [0.0, 0.4]}
    assert answer(server.client.post(path, json={"actuals": [steps]}))["matched"] == 2

    shops = make_shops("ab", 24).merge(pd.DataFrame({"aisle": [1, 2]}), how="cross")
    shops["sales"] += shops.aisle
    model.predict(shops[shops.date < "2011-12"], horizon=1)
    assert model.feedback(shops[shops.date >= "2011-12"])["matched"] == 4
    assert evaluate(models / "zero-shot", address)["pairs"] == 15
    wait_for_live(server, "zero-shot", "1", 15)


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
def test_labelled_texts_come_out_as_a_table_that_trains(recording, tmp_path):
    server, models, address = recording
    reviews, table = seqserve.connect(server.url, "reviews"), tiny.reviews().reset_index(names="id")
    table.loc[:9, "label"] = "a new class"
    given = reviews.predict(table[["id", "text"]]).label
    shouted = [{"id": str(id), "label": label.upper()} for id, label in table.label[10:].items()]
    answer(server.client.post("/feedback", json={"model": "reviews", "actuals": shouted}))
    reviews.feedback(table[:10].to_dict("records"))
    live = wait_for_live(server, "reviews", "1", len(table))
    assert live["accuracy"] == pytest.approx((given == table.label).mean())
    assert live["baselines"]["majority"]["accuracy"] == 0.5
    evaluate(models / "reviews", address, "--examples", file := tmp_path / "more.csv")
    pd.testing.assert_frame_equal(pd.read_csv(file), table)
    assert seqserve.load(models / "reviews").evaluate(file)["accuracy"] == live["accuracy"]


def test_a_canary_is_judged_from_the_record(recording, tmp_path):
    server, models, address = recording
    table = make_waves(120, seed=3)
    items = [{"id": id, "values": rows.value.tolist()} for id, rows in table.groupby("id")]
    bodies = [{"model": "waves", "sequences": [item]} for item in items]
    replies = [
        answer(r) for n in (0, 60) for r in at_once(server.client, "/classify", bodies[n:][:60])
    ]
    labels = table.drop_duplicates("id")[["id", "label"]]
    waves = seqserve.connect(server.url, "waves")
    waves.feedback(labels[:20])
    copy = shutil.copytree(models / "waves", tmp_path / "waves")
    with pytest.raises(seqserve.InputError, match=r"not promoted yet.*too few"):
        seqserve.promote(copy, 2, if_better=address)
    waves.feedback(labels)
    for version in "12":
        own = [r["predictions"][0] for r in replies if r["version"] == version]
        right = np.mean([each["label"] == labels.label.iloc[each["id"]] for each in own])
        assert wait_for_live(server, "waves", version, len(own))["accuracy"] == right
        assert evaluate(models / "waves" / version, address)["accuracy"] == right
    with pytest.raises(seqserve.InputError, match=r"loses to version 1 in accuracy.*now version 1"):
        tiny.command("promote", copy, 2, "--if-better", address)
    seqserve.promote(copy, 2)
    assert "beats version 2" in tiny.command("promote", copy, 1, "--if-better", address)
    evaluate(copy, address, "--examples", file := tmp_path / "more.parquet")
    again = pd.read_parquet(file).astype({"id": int}).sort_values("id", kind="stable")
    pd.testing.assert_frame_equal(again.reset_index(drop=True), table)


def test_forecasts_of_any_clock_and_levels_are_written_and_judged(make_models, tmp_path):
    models, table = make_models("sales", "zero-shot"), make_shops("abcd")
    shutil.copytree(models / "zero-shot/1", models / "sales/2")
    seqserve.promote(models / "sales", 1)
    past, late = table[table.date < "2013"], table[table.date >= "2013"]
    with serve(models, "--record", record := tmp_path / "record.db") as server:
        old, new = (seqserve.connect(server.url, "sales", version=each) for each in "12")
        replies = [old.predict(past), new.predict(past, horizon=8, quantiles=[0.25])]
        old.forecast([{"id": "undated", "values": SALES}], horizon=1)
        old.feedback(late)
    scores = evaluate(models / "sales", record, "--output", file := tmp_path / "rows.parquet")
    rows = pd.read_parquet(file)
    assert list(rows)[-4:] == ["q0.1", "q0.25", "q0.5", "q0.9"]
    assert set(rows.time) == {"1", *late.date.dt.strftime("%Y-%m-%d")}
    expected = score_replies(replies[0], late)["coverage"]
    assert [each["coverage"] for each in scores["by_version"]] == [expected, None]
    with pytest.raises(seqserve.InputError, match="Version 2 loses to version 1 in mase"):
        seqserve.promote(models / "sales", 2, if_better=record)


@pytest.mark.filterwarnings("ignore:.*unlike the training data")
def test_a_classifier_that_became_a_regressor_has_both_in_its_record(tmp_path):
    model, texts = tmp_path / "models/stars", tiny.reviews()[:4].reset_index(names="id")
    add_version(model, 1, STORED / "text")
    add_version(model, 2, STORED / "text-regressor")
    with serve(model.parent, "--record", record := tmp_path / "record.db") as server:
        labels = (old := seqserve.connect(server.url, "stars")).predict(texts[["id", "text"]])
        body = {"model": "stars", "version": "2", "texts": texts[["id", "text"]].to_dict("records")}
        values = pd.DataFrame(answer(server.client.post("/regress", json=body))["predictions"])
        assert old.feedback(texts[:3])["matched"] == 3
    scores = evaluate(model, record, "--output", file := tmp_path / "rows.parquet")
    assert (scores["answers"], scores["pairs"], scores["without_actuals"]) == (8, 3, 5)
    first, second = (rows for _, rows in pd.read_parquet(file).groupby("version"))
    assert first.label.tolist() == labels.label.tolist()
    assert first.actual.dropna().tolist() == ["praise"] * 3
    assert second.value.tolist() == pytest.approx(values.value.tolist())
    assert second.actual.isna().all()
    with pytest.raises(seqserve.InputError, match="--record-inputs"):
        evaluate(model, record, "--examples", tmp_path / "inputs.csv")


@pytest.mark.parametrize(
    ("media_type", "body", "status", "cause"),
    [
        ("text/plain", "id,label\n1,sine\n", 415, "text/plain"),
        ("application/x-www-form-urlencoded", "id,label\n1,sine\n", 415, "form"),
        (None, '{"actuals": [{"id": 1, "label": "sine"}]}', 415, "missing"),
        ("text/csv", "date,sales\n2020-01-01,1e200\n", 422, "Row 2, column 'sales'"),
        ("text/csv", "date,sales\n2020-01-01,many\n", 422, "many"),
        ("text/csv", "id,date,sales\n,2020-01-01,3\n", 422, "Row 2 has no 'id'"),
        ("text/csv", "id,sales\na,3\n", 422, "holds times"),
        ("text/csv", "date,a,b\n2020-01-01,3,4\n", 422, "name it with `target`"),
        ("application/json", '{"actuals": [3]}', 422, "list of objects"),
        ("application/json", '{"actuals": [{"timestamps": [1], "values": []}]}', 422, "one length"),
    ],
)
def test_bad_feedback_is_refused(recording, media_type, body, status, cause):
    headers = {"content-type": media_type} if media_type else {}
    reply = recording[0].client.post("/feedback?model=sales", content=body, headers=headers)
    assert cause in problem(reply, status)


def test_two_workers_lose_nothing_across_a_restart(make_models):
    models = make_models("sales")
    flags, table = ("--record", models / "record.db", "--workers", 2), make_shops("abcdefgh")
    past, late = table[table.date < "2013"], table[table.date >= "2013"]
    with serve(models, *flags) as server:
        parts = [
            seqserve.connect(server.url, "sales").predict(r, id="shop")
            for _, r in past.groupby("shop")
        ]
    with serve(models, *flags) as server:
        seqserve.connect(server.url, "sales").feedback(late, id="shop")
        expected = score_replies(pd.concat(parts), late)
        live = wait_for_live(server, "sales", "1", 8 * 12)
    assert {name: live[name] for name in expected} == pytest.approx(expected)
    with pytest.raises(seqserve.InputError, match="--record-inputs"):
        evaluate(models / "sales", models / "record.db", "--examples", models / "inputs.csv")


def test_no_request_fails_while_the_database_is_stopped(make_models, postgres):
    models, address = make_models("waves"), postgres.create_database()
    state = {"XDG_STATE_HOME": str(models.parent / "state")}
    with serve(models, "--record", address, env=state) as server:
        with loaded(server, rate=200) as counts:
            wait_until(lambda: server.metric("seqserve_recorded_answers_total"))
            postgres.stop()
            wait_until(lambda: server.metric("seqserve_record_waiting"))
            keeps_answering(counts)
            refused = server.client.post("/feedback", json={"actuals": [{"id": 1, "label": "a"}]})
            assert "away" in problem(refused, 503)
            assert server.metric("seqserve_record_failures_total")
            postgres.start()
            wait_until(lambda: not server.metric("seqserve_record_waiting"))
        assert counts.keys() == {200}
        assert "hunter2" not in json.dumps(server.log())
        wait_until(lambda: server.metric("seqserve_recorded_answers_total") == counts[200])
        postgres.stop()
        answer(server.client.post("/classify", json={"sequences": [SINE] * 3}))
        answer(server.client.post("/classify", json={"sequences": [SINE]}, headers=UNRECORDED))

    (kept,) = (models.parent / "state").rglob("*.arrow")
    shutil.copy(kept, kept.with_stem("twice"))
    kept.with_stem("cut").write_bytes(kept.read_bytes()[:-20])
    postgres.start()
    with serve(models, "--record", address, env=state) as server:
        assert server.metric("seqserve_recorded_answers_total") == 3
    assert [each.name for each in kept.parent.iterdir()] == ["cut.damaged"]
    assert evaluate(models / "waves", address)["answers"] == counts[200] + 3


def test_what_a_full_disk_does_not_take_is_counted(make_models):
    models = make_models("sales")
    body = {
        "sequences": [SALES] * 1000,
        "horizon": 12,
        "quantiles": list(np.arange(0.1, 0.9, 1e-3)),
    }
    arrow = {"accept": "application/vnd.apache.arrow.stream"}
    with serve(models, "--record", models / "r.db", ulimit="-f 2000") as server:

        def is_dropping():
            assert server.client.post("/forecast", json=body, headers=arrow).status_code == 200
            return server.metric("seqserve_record_dropped_total")

        wait_until(is_dropping)
        assert server.metric("seqserve_record_failures_total")
        assert not server.metric("seqserve_recorded_answers_total")
        waiting = server.metric("seqserve_record_waiting")
        server.stop()
        assert [line["lost"] for line in server.log() if "lost" in line] == [waiting]


def test_old_rows_are_deleted(make_models):
    models = make_models("waves")
    with serve(models, "--record", models / "r.db", "--record-days", 2 / 86_400) as server:
        answer(server.client.post("/classify", json={"sequences": [{"id": 1, "values": SINE}]}))
        sent = server.client.post("/feedback", json={"actuals": [{"id": 1, "label": "sine"}]})
        assert answer(sent)["matched"] == 1
        rows = "SELECT 1 FROM seqserve_answers UNION ALL SELECT 1 FROM seqserve_actuals"
        with closing(sqlite3.connect(models / "r.db")) as database:
            wait_until(lambda: not database.execute(rows).fetchall())


def test_a_wrong_file_is_named_and_left_alone(series_bundle, tmp_path):
    (file := tmp_path / "sales.csv").write_text("a,b\n")
    for address, cause in {file: "no SQLite file", tmp_path / "no.db": "does not exist"}.items():
        with pytest.raises(seqserve.InputError, match=cause):
            evaluate(series_bundle, address)
    with (
        pytest.raises(AssertionError, match="no SQLite file"),
        serve(series_bundle, "--record", file),
    ):
        pass
    assert [each.read_text() for each in tmp_path.iterdir()] == ["a,b\n"]
