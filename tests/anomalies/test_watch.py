"""`seqserve watch`, against a real Prometheus that already holds some samples."""

import subprocess
import sys
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from load_tests.anomalies import seasonal_noise
from seqserve import InputError
from tests.deploy.programs import daemon, free_port, run, watcher
from tests.servers import wait_until
from tests.tiny import command

ODD_NAME = 'a "b"\\\n'


def scrape(client):
    """Each sample's value, by its name and then the values of its labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (each.name.removeprefix("seqserve_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


@pytest.fixture
def prometheus(tmp_path):
    """Its port, and a function that starts it. One instance has been at zero for 20 minutes."""
    end, port = int(time.time()) // 60 * 60, free_port()
    calm, failed, gone = seasonal_noise(3, 200, 20)
    failed[-20:] = 0
    series = {"calm": calm, "failed": failed, "gone": gone[:150], "nan": [float("nan")] * 200}
    series[r"a \"b\"\\\n"] = calm
    lines = [
        f'queue_length{{instance="{name}"}} {value} {end + 60 * (step - 199)}'
        for name, values in series.items()
        for step, value in enumerate(values)
        if not 50 <= step < 65
    ]
    (samples := tmp_path / "samples").write_text("\n".join([*lines, "# EOF\n"]))
    (config := tmp_path / "prometheus.yml").write_text("{}")
    run("promtool", "tsdb", "create-blocks-from", "openmetrics", samples, tmp_path / "data")
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    flags.append(f"--web.listen-address=127.0.0.1:{port}")
    return port, lambda: daemon("prometheus", *flags, port=port, ready="/-/ready")


def test_the_instance_that_fails_is_active_and_a_wrong_query_is_named(chronos_bundle, prometheus):
    port, start = prometheus
    with start(), watcher(chronos_bundle, port, "queue_length") as client:
        wait_until(lambda: scrape(client)["watch_up",], "the first poll")
        found = scrape(client)
        flags = "--prometheus", f"http://127.0.0.1:{port}", "--port", free_port(), "--query", "("
        arguments = map(str, [sys.executable, "-m", "seqserve", "watch", chronos_bundle, *flags])
        wrong = subprocess.run(list(arguments), capture_output=True, text=True, timeout=60)
    active = {key[1]: value for key, value in found.items() if key[0] == "anomaly_active"}
    assert active == {"calm": 0, "failed": 1, ODD_NAME: 0}
    assert found["anomaly_score", "failed"] > 0.9999 > found["anomaly_score", "calm"]
    assert found["anomaly_expected", "failed"] == pytest.approx(50, abs=8)
    assert (wrong.returncode, "parse error" in wrong.stderr) == (2, True)


def test_it_outlives_prometheus_and_series_that_come_and_go(chronos_bundle, prometheus):
    port, start = prometheus
    change = int(time.time()) + 5
    query = " or ".join(
        f'label_replace(vector(time() % 7) and vector(time()) {when}, "pod", "{pod}", "", "")'
        for pod, when in {"old": f"< {change - 8}", "new": f"> {change}", "all": "> 0"}.items()
    )

    def pods():
        return {key[1] for key in scrape(client) if key[0] == "anomaly_active"}

    with watcher(chronos_bundle, port, query, "--step", "1s") as client:
        assert scrape(client) == {("watch_up",): 0, ("watch_left_out",): 0}
        with start():
            wait_until(lambda: pods() == {"new", "all"}, "the pods to change")
        wait_until(lambda: not scrape(client)["watch_up",], "a poll to fail")
        assert pods() == {"new", "all"}
        with start():
            wait_until(lambda: scrape(client)["watch_up",], "a poll to succeed")
            assert scrape(client)["anomaly_active", "all"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prometheus", "localhost:9090"], "takes a URL"),
        (["--prometheus", "http://127.0.0.1:1", "--step", "1.5m"], "such as 15s"),
    ],
)
def test_a_wrong_flag_is_named(chronos_bundle, flags, message):
    with pytest.raises(InputError, match=message):
        command("watch", chronos_bundle, "--query", "up", *flags)
