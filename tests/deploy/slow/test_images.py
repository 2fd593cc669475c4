"""Builds the Dockerfile with Buildah, which needs no engine, and runs each image's own commands.

No image registry is used: a bare Debian with Python stands in for the base image. Needs root.
"""

import json
import os
import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from io import BytesIO
from itertools import product

import pandas as pd
import psutil
import pyarrow as pa
import pytest

from tests.deploy.programs import find, free_port, run
from tests.servers import PATIENCE, Server
from tests.table_bodies import ARROW, CSV, EXCEL, PACKERS, PARQUET, encoded

BASE = "localhost/seqserve-test-base"
USER = 10001
TRUSTED = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    if os.geteuid():
        pytest.skip("building without an engine needs root")
    if f"{BASE}:latest" not in run("buildah", "images", "--format", "{{.Name}}:{{.Tag}}").split():
        packages = "--include=ca-certificates,python-is-python3,python3-pip"
        run("debootstrap", "--variant=minbase", packages, "bookworm", folder / "root")
        shutil.copy(ssl.get_default_verify_paths().cafile, f"{folder}/root{TRUSTED}")
        (folder / "Dockerfile").write_text(f"FROM scratch\nCOPY root /\nENV PIP_CERT={TRUSTED}\n")
        run("buildah", "build", "--isolation=chroot", "--tag", BASE, folder)
    index = folder / "index"  # the CPU build of torch that is installed here
    torch = f"torch=={version('torch')}"
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", index / "torch", torch)
    (wheel,) = (index / "torch").iterdir()
    (index / "torch/index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')

    def build(target):
        image = f"localhost/seqserve-test-{target}"
        run(
            *("buildah", "build", "--isolation=chroot", "--format=docker", "--layers"),
            *("--pull-never", f"--build-arg=BASE={BASE}", f"--volume={index}:/index:ro"),
            *("--build-arg=TORCH_INDEX=file:///index", f"--target={target}", f"--tag={image}", "."),
        )
        return image

    return build


class Container:
    def __init__(self, name, models):
        self.config = json.loads(run("buildah", "inspect", name))["Docker"]["config"]
        self.start = self.config["Entrypoint"] + self.config["Cmd"]
        self._name, self._models = name, models
        # It shares the host's network, so it stays on loopback and away from the hub.
        self.env = {"SEQSERVE_HOST": "127.0.0.1", "SEQSERVE_PORT": free_port(), "HF_HUB_OFFLINE": 1}

    def command(self, *command):
        flags = [f"--env={name}={value}" for name, value in self.env.items()]
        flags += ["--isolation=chroot", f"--volume={self._models}:/models"]
        return [find("buildah"), "run", *flags, self._name, "--", *command]

    def run(self, *command):
        return run(*self.command(*command))

    def attempt(self, *command):
        return subprocess.run(self.command(*command), capture_output=True, text=True)

    def is_healthy(self):
        return self.attempt(*self.config["Healthcheck"]["Test"][1:]).returncode == 0

    @contextmanager
    def serving(self, log):
        with (
            log.open("wb") as stderr,
            subprocess.Popen(self.command(*self.start), stderr=stderr) as outer,
        ):
            try:
                server = Server(outer, log)
                with server.client:
                    yield server
            finally:
                inner = psutil.Process(outer.pid).children(recursive=True)
                next(each for each in inner if each.name() == "seqserve").terminate()
            assert outer.wait(PATIENCE) == 0


@contextmanager
def container(image, models):
    name = run("buildah", "from", "--pull-never", image).strip()
    try:
        yield Container(name, models)
    finally:
        run("buildah", "rm", name)


@pytest.fixture
def models(series_bundle, forecaster_bundle, text_bundle, tmp_path):
    for bundle in (series_bundle, forecaster_bundle, text_bundle):
        shutil.copytree(bundle, tmp_path / "models" / bundle.name)
    return tmp_path / "models"


def answer_every_example(server):
    served = server.client.get("/models").json()["models"]
    for model in served:
        example = server.client.get(f"/models/{model['name']}").json()["example"]
        assert server.client.post(model["route"], json=example).status_code == 200
    return served


def test_the_serving_image_is_small_and_bare(build, models):
    with container(build("serve"), models) as box:
        megabytes = int(box.run("du", "-s", "--block-size=1MB", "/opt/seqserve").split()[0])
        print(f"The serving environment takes {megabytes} MB.")
        assert megabytes < 350
        assert "No module named 'torch'" in box.attempt("python", "-c", "import torch").stderr
        assert box.run("sh", "-c", "command -v cc gcc g++ || true") == ""
        assert box.run("id", "-u").strip() == str(USER)
        assert "SEQSERVE_HOST=0.0.0.0" in box.config["Env"]


def test_the_serving_image_starts_answers_and_stops(build, models, tmp_path):
    with container(build("serve"), models) as box:
        assert not box.is_healthy()
        with box.serving(tmp_path / "log") as server:
            assert box.is_healthy()
            assert [model["kernels"] for model in answer_every_example(server)] == [True] * 3
            assert server.client.get("/page/main.js").status_code == 200
            table = "month,sales\n2024-01,1\n2024-02,2\n2024-03,3\n"
            reply = server.client.post(
                "/forecast", content=table, headers={"content-type": "text/csv"}
            )
            assert reply.json()["forecasts"][0]["timestamps"][0] == "2024-04-01"


def test_the_serving_image_reads_and_writes_every_kind_of_table(build, models, tmp_path):
    sales = pd.DataFrame({"month": pd.date_range("2020", periods=30, freq="MS"), "y": range(30)})
    text = encoded(sales, CSV)
    bodies = [({"content-type": kind}, encoded(sales, kind)) for kind in (PARQUET, ARROW, EXCEL)]
    bodies.append(({"content-type": CSV, "content-encoding": "zstd"}, PACKERS["zstd"](text)))
    readers = {PARQUET: pd.read_parquet, ARROW: lambda file: pa.ipc.open_stream(file).read_pandas()}

    with container(build("serve"), models) as box, box.serving(tmp_path / "log") as server:

        def forecast(headers, body, accept):
            headers = headers | {"accept": accept}
            reply = server.client.post("/forecast", content=body, headers=headers)
            assert reply.status_code == 200, reply.text
            return BytesIO(reply.content)

        expected = pd.read_csv(forecast({"content-type": CSV}, text, CSV))["point"].tolist()
        for (headers, body), (accept, read) in product(bodies, readers.items()):
            assert read(forecast(headers, body, accept))["point"].tolist() == pytest.approx(
                expected
            )


def test_the_training_image_makes_the_starter_models_once(build, tmp_path):
    volume = tmp_path / "volume"
    volume.mkdir()
    os.chown(volume, USER, USER)  # as an engine does, after the image's own /models
    with container(build("train"), volume) as box:
        box.run(*box.start)
        box.run(*box.start)
    assert sorted(str(path.relative_to(volume)) for path in volume.glob("*/*")) == [
        "seasonal/1",
        "waves/1",
    ]
    with container(build("serve"), volume) as box, box.serving(tmp_path / "log") as server:
        assert len(answer_every_example(server)) == 2


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this is the case without a GPU")
def test_the_cuda_image_names_the_missing_gpu_and_can_serve_on_the_cpu(build, models, tmp_path):
    with container(build("cuda"), models) as box:
        (runtime,) = box.run("sh", "-c", "ls -d /opt/seqserve/lib/*/*/onnxruntime*-info").split()
        assert "onnxruntime_gpu" in runtime
        refused = box.attempt(*box.start)
        assert refused.returncode == 2
        assert "CUDA cannot be used" in refused.stderr
        box.env["SEQSERVE_DEVICE"] = "auto"
        with box.serving(tmp_path / "log") as server:
            assert {model["device"] for model in answer_every_example(server)} == {"cpu"}
