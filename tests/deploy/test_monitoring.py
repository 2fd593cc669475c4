"""The dashboard and the alerts, against a real Prometheus that scrapes the service under load."""

import itertools
import json
import math
import re
import shutil
from contextlib import ExitStack, contextmanager

import pandas as pd
import pytest
import yaml

import seqserve
from tests import tiny
from tests.databases import run_postgres
from tests.deploy.programs import DEPLOY, ROOT, daemon, free_port, replaced, run, watcher
from tests.servers import serve, wait_until
from tests.service.calls import SINE
from tests.versions import WORSE, add_version, make_waves

WATCHED = 'label_replace(vector(time() % 7), "job", "shop", "", "")'
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/seqserve.json").read_text())
ALERTS = DEPLOY / "prometheus/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
CASES = ROOT / "tests/deploy/alert_cases.yml"
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
OF_NUMBERS = ("Live error", "Live bias", "Live coverage", "Live error by step")


def query(prometheus, expression, model=".*", version=".*"):
    variables = {"$__rate_interval": "10m", "$__range": "30m", "$model": model, "$version": version}
    for name, value in variables.items():
        expression = expression.replace(name, value)
    reply = prometheus.get("/api/v1/query", params={"query": expression})
    assert reply.is_success, reply.text
    return reply.json()["data"]["result"]


@contextmanager
def watch(server, folder, rules, watcher_port=None):
    """Yields a client for a Prometheus that scrapes this server, with the shipped settings."""
    (folder / ALERTS.name).write_text(rules)
    changes = {"seqserve:8000": f"127.0.0.1:{server.port}", " 5s": " 500ms", " 30s": " 500ms"}
    changes["watch:9464"] = f"127.0.0.1:{watcher_port or free_port()}"
    changes["job_name: seqserve"] = "job_name: any-other-name"
    config, port = folder / "prometheus.yml", free_port()
    config.write_text(replaced((DEPLOY / "prometheus/prometheus.yml").read_text(), changes))
    flags = (f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}")
    address = f"--web.listen-address=127.0.0.1:{port}"
    with daemon("prometheus", *flags, address, port=port, ready="/-/ready") as client:
        yield client


@pytest.fixture(scope="module")
def prometheus(series_bundle, forecaster_bundle, chronos_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    for bundle in (series_bundle, forecaster_bundle):
        shutil.copytree(bundle, folder / "models" / bundle.name)
    shutil.copytree(series_bundle / "1", folder / "models/waves/2")
    seqserve.promote(folder / "models/waves", 2, canary=0.5)
    with (
        serve(folder / "models", "--workers", 2, "--record", folder / "record.db") as server,
        watch(server, folder, ALERTS.read_text(), port := free_port()) as client,
        watcher(chronos_bundle, client.base_url.port, WATCHED, "--step", "1s", port=port),
    ):
        for version in "12":
            waves = seqserve.connect(server.url, "waves", version=version)
            waves.classify([{"id": 1, "values": SINE}])
        waves.feedback(pd.DataFrame({"id": [1], "label": "sine"}))
        sales = seqserve.connect(server.url, "sales")
        sales.predict(tiny.sales()[-60:-12])
        sales.feedback(tiny.sales())

        def load_was_scraped():
            wave = [math.sin(step / 3) for step in range(48)]
            sales = [120 + 20 * value for value in wave]
            for route, values in {"/classify": wave, "/forecast": sales}.items():
                server.client.post(route, json={"sequences": [values] * 3}).raise_for_status()
            for version in "12":
                body = {"sequences": [wave] * 3, "version": version}
                server.client.post("/classify", json=body).raise_for_status()
            server.client.post("/classify", json={"sequences": [["not a number"]]})
            return query(client, 'changes(seqserve_requests_total{status="422"}[10m]) > 2')

        wait_until(load_was_scraped, "Prometheus to scrape")
        wait_until(lambda: query(client, 'seqserve_anomaly_score{job="shop"}'), "the watcher")
        wait_until(lambda: len(query(client, "seqserve_live_pairs")) == 3, "live scores")
        yield client


@pytest.mark.parametrize("model", [".*", "waves"])
@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_a_panel_returns_data(prometheus, panel, model):
    if model == "waves" and panel["title"] in OF_NUMBERS:
        model = "sales"
    for target in panel["targets"]:
        series = query(prometheus, target["expr"], model)
        known = [each for each in series if math.isfinite(float(each["value"][1]))]
        assert known, target["expr"]
        for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
            assert any(label in each["metric"] for each in known)


def test_panels_show_what_happened(prometheus):
    def values(title):
        (panel,) = (panel for panel in PANELS if panel["title"] == title)
        return [float(each["value"][1]) for each in query(prometheus, panel["targets"][0]["expr"])]

    assert values("Workers") == [2]
    assert values("Versions") == [1, 1]
    assert values("Failed (5xx)") == [0]
    assert sum(values("Class mix")) == pytest.approx(1)
    assert all(1 <= size <= 3.5 for size in values("Batch size"))


def test_the_row_of_versions_sets_two_side_by_side(prometheus):
    def by_version(panel, version):
        series = query(prometheus, panel["targets"][0]["expr"], "waves", version)
        return {each["metric"]["version"]: float(each["value"][1]) for each in series}

    row = [panel for panel in PANELS if 50 < panel["id"] < 60]
    assert len(row) == 4
    for panel in row:
        assert by_version(panel, "(1|2)").keys() == {"1", "2"}
        assert by_version(panel, "2").keys() == {"2"}
    assert sum(by_version(row[0], ".*").values()) == pytest.approx(1)


def test_rules_and_panels_name_only_metrics_that_exist(prometheus):
    text = json.dumps([DASHBOARD, [rule["expr"] for rule in RULES]])
    scraped = prometheus.get("/api/v1/label/__name__/values").json()["data"]
    assert set(re.findall(r"(?<!:)\bseqserve_\w+", text)) <= set(scraped)


def test_a_healthy_service_raises_no_alert(prometheus):
    def settled():
        groups = prometheus.get("/api/v1/rules").json()["data"]["groups"]
        states = [(rule["health"], rule.get("alerts", [])) for g in groups for rule in g["rules"]]
        return all(health == "ok" for health, _ in states) and states

    assert wait_until(settled, "every rule to be evaluated") == [("ok", [])] * len(RULES)


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_worse_of_two_versions_raises_the_alerts(database, series_bundle, tmp_path):
    model = shutil.copytree(series_bundle, tmp_path / "models/waves")
    add_version(model, 2, series_bundle, **WORSE)
    seqserve.promote(model, 2, canary=0.5)
    table, replies = make_waves(160, seed=2), []
    labels = table.groupby("id").label.first()
    with ExitStack() as stack:
        flags = ["--record", tmp_path / "record.db", "--workers", 2]
        if database == "postgres":
            flags[1] = stack.enter_context(run_postgres()).create_database()
        with serve(model.parent, *flags) as server:
            for id, rows in table.groupby("id"):
                body = {"sequences": [{"id": id, "values": rows.value.tolist()}]}
                reply = server.client.post("/classify", json=body, headers={"connection": "close"})
                found = reply.json()
                replies.append((found["version"], found["predictions"][0]["label"] == labels[id]))
        server = stack.enter_context(
            serve(model.parent, *flags)
        )  # the actuals come after a restart
        rules = replaced(ALERTS.read_text(), {"for: 10m": "for: 0s"})
        client = stack.enter_context(watch(server, tmp_path, rules))
        seqserve.connect(server.url, "waves").feedback(labels.reset_index())

        def find_alerts():
            firing = query(client, 'ALERTS{alertstate="firing"}')
            return len(firing) >= 3 and firing

        alerts = {
            (a["metric"]["alertname"], a["metric"]["version"]) for a in wait_until(find_alerts)
        }
        scores = wait_until(lambda: query(client, 'seqserve_live_score{score="accuracy"}'))
    names = ("AccuracyDecayed", "WorseThanBaseline", "WorseThanOtherVersion")
    assert alerts == {(f"Seqserve{name}", "2") for name in names}
    expected = pd.DataFrame(replies).groupby(0)[1].mean().to_dict()
    assert {each["metric"]["version"]: float(each["value"][1]) for each in scores} == expected


def test_every_alert_fires_when_it_should():
    run("promtool", "test", "rules", CASES)
    checks = [
        c for case in yaml.safe_load(CASES.read_text())["tests"] for c in case["alert_rule_test"]
    ]
    fired = {check["alertname"] for check in checks if check["exp_alerts"]}
    assert fired == {rule["alert"] for rule in RULES if "alert" in rule}


def test_panels_fill_the_grid_without_overlap():
    cells = [
        cell
        for box in (panel["gridPos"] for panel in DASHBOARD["panels"])
        for cell in itertools.product(
            range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
        )
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(DASHBOARD["panels"])
