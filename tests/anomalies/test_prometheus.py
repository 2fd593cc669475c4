"""The example, against a real Prometheus that holds some hours of samples."""

import json
import os
import subprocess
import sys
import time
from datetime import datetime

from load_tests.anomalies import seasonal_noise
from tests.deploy.programs import ROOT, daemon, free_port, run

STEP, STEPS = 60, 200


def test_the_example_finds_the_instance_that_misbehaves(keyed_server, tmp_path):
    end = (int(time.time()) - 4 * 3600) // STEP * STEP
    moments = range(end - (STEPS - 1) * STEP, end + 1, STEP)
    calm, spiked = seasonal_noise(2, STEPS, 20)
    spiked[-5] += 25
    series = {"calm": calm, "spiked": spiked, "broken": [float("nan")] * STEPS}
    lines = [
        f'queue_length{{instance="{name}"}} {value} {moment}'
        for name, values in series.items()
        for step, (moment, value) in enumerate(zip(moments, values, strict=True))
        if not 50 <= step < 65  # an outage
    ]
    (samples := tmp_path / "samples").write_text("\n".join([*lines, "# EOF\n"]))
    (config := tmp_path / "prometheus.yml").write_text("{}")
    run("promtool", "tsdb", "create-blocks-from", "openmetrics", samples, tmp_path / "data")
    port = free_port()
    flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}"]
    flags.append(f"--web.listen-address=127.0.0.1:{port}")

    def score(query, last):
        command = [sys.executable, ROOT / "examples/prometheus/score.py", query, "--last", last]
        command += ["--prometheus", f"http://127.0.0.1:{port}", "--seqserve", keyed_server.url]
        command += ["--step", STEP, "--steps", STEPS, "--end", end]
        environment = os.environ | {"SEQSERVE_API_KEY": keyed_server.key, "no_proxy": "127.0.0.1"}
        return subprocess.run(map(str, command), env=environment, capture_output=True, text=True)

    with daemon("prometheus", *flags, port=port, ready="/-/ready"):
        found, since, wrong = score("queue_length", 12), score("queue_length", 4), score("(", 1)
    assert (found.returncode, since.returncode, wrong.returncode) == (1, 0, 2), found.stderr
    (event,) = map(json.loads, found.stdout.splitlines())
    assert event["metric"]["instance"] == "spiked"
    assert datetime.fromisoformat(event["start_time"]).timestamp() == moments[-5]
    assert "broken" in found.stderr
    assert "parse error" in wrong.stderr
