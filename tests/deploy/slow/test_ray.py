"""Ray Serve and Ray Data. Needs the `ray` extra, and root.

Ray listens on every interface and looks for cloud services, so it runs in a network namespace that
has only loopback. Its processes have a namespace too, and end with it.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import pytest

import seqserve
from tests.deploy.programs import DEPLOY, find, run
from tests.servers import serve, wait_until

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

URL = "http://127.0.0.1:8000"
UNTIL_RUNNING = """
import time
from ray import serve
for _ in range(120):
    if (app := serve.status().applications.get("seqserve")) and app.status == "RUNNING":
        break
    time.sleep(1)
else:
    raise SystemExit(str(app))
"""
RNG = np.random.default_rng(0)
SERIES = [RNG.normal(size=steps).round(3).tolist() for steps in RNG.integers(20, 60, 3000)]


@pytest.fixture(scope="module")
def folder(series_bundle, forecaster_bundle, text_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    for bundle in (series_bundle, forecaster_bundle, text_bundle):
        shutil.copytree(bundle, folder / "models" / bundle.name)
    return folder


@pytest.fixture(scope="module")
def inside(folder):
    """Runs a command beside a one-node cluster."""
    unshare = [find("unshare"), "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "127.0.0.1:6379"}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    with (
        TemporaryDirectory() as short,  # for sockets, whose paths are limited
        subprocess.Popen([*unshare, "sleep", "1800"]) as holder,
    ):
        try:
            (first,) = wait_until(psutil.Process(holder.pid).children)
            wait_until(lambda: first.name() == "sleep")
            enter = (
                "nsenter",
                f"--target={first.pid}",
                "--net",
                "--pid",
                "--mount",
                f"--wd={folder}",
            )

            def inside(*command):
                return run(*enter, *command, env=env)

            inside("ip", "link", "set", "lo", "up")
            assert [link["ifname"] for link in json.loads(inside("ip", "-json", "link"))] == ["lo"]
            inside(
                *("ray", "start", "--head", "--node-ip-address=127.0.0.1", "--num-cpus=3"),
                *("--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={short}"),
                "--object-store-memory=200000000",
            )
            yield inside
        finally:
            holder.kill()


def test_ray_data_answers_as_the_library_does(inside, folder):
    rows = pd.DataFrame({"number": range(len(SERIES) + 1), "values": [*SERIES, []]})
    rows.to_parquet(folder / "series.parquet")
    inside("python", DEPLOY / "ray/score.py", "models/waves", "series.parquet", "answers")
    written = pd.read_parquet(folder / "answers").sort_values("number")
    *answers, refused = map(json.loads, written["answer"])
    assert answers == seqserve.load(folder / "models/waves").classify(SERIES)["predictions"]
    assert "0 steps" in refused["error"]


def test_two_ray_serve_replicas_answer_as_one_process_does(inside, folder):
    requests = [("/classify", {"sequences": [values]}) for values in SERIES[:40]]
    requests += [("/forecast", {"sequences": [values], "horizon": 5}) for values in SERIES[:40]]
    requests += [
        ("/classify", {"texts": ["a good film " * n], "explain": True}) for n in range(1, 9)
    ]
    requests += [
        ("/classify", {"sequences": [["no"]]}),
        ("/forecast", {"model": "other", "sequences": [[1]]}),
    ]
    with serve(folder / "models") as one:
        expected = [one.client.post(route, json=body).json() for route, body in requests]

    inside("serve", "run", "--non-blocking", DEPLOY / "ray/serve.yaml")
    inside("python", "-c", UNTIL_RUNNING)
    inside("curl", "--fail", "--retry", "6", "--retry-all-errors", f"{URL}/health/ready")
    transfers = [
        ("--json", json.dumps(body), URL + route, "--output", f"reply-{place}", "--next")
        for place, (route, body) in enumerate(requests)
    ]
    inside(
        "curl", "--parallel", *[part for each in transfers for part in each], f"{URL}/health/ready"
    )
    replies = [json.loads((folder / f"reply-{n}").read_text()) for n in range(len(requests))]
    assert replies == expected

    # Each replica counts its own requests, so none has them all.
    scrapes = inside("curl", *[f"{URL}/metrics"] * 20)
    answered = r'seqserve_requests_total{model="sales",route="forecast".*status="200".*} (\d+)'
    counts = re.findall(answered, scrapes)
    assert len(counts) == 20
    assert all(0 < int(count) < 40 for count in counts)
    assert "<title>seqserve</title>" in inside("curl", "--fail", f"{URL}/")
