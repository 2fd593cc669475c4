"""What can be checked with no container engine. slow/test_images.py builds and runs the images."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.programs import DEPLOY, ROOT, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
DOCKERFILE = (ROOT / "Dockerfile").read_text()
EXTRAS = PROJECT["project"]["optional-dependencies"]
SERVING = EXTRAS["grpc"] + EXTRAS["traces"]


def compose(*files, **variables):
    flags = [part for file in ("docker-compose.yml", *files) for part in ("-f", file)]
    config = run("docker-compose", *flags, "config", "--format", "json", env=variables)
    return json.loads(config)["services"]


def on_host(service, path):
    """The file of the checkout that a container sees at `path`."""
    (mount,) = (each for each in service["volumes"] if Path(path).is_relative_to(each["target"]))
    return Path(mount["source"], Path(path).relative_to(mount["target"]))


def test_hadolint_finds_nothing():
    assert run("hadolint", "Dockerfile") == ""


@pytest.mark.parametrize("files", [(), ("docker-compose.gpu.yml",)], ids=["cpu", "gpu"])
def test_compose_builds_known_targets_and_publishes_on_loopback(files):
    services = compose(*files)
    targets = {name: each["build"]["target"] for name, each in services.items() if "build" in each}
    assert targets == {"models": "train", "seqserve": "cuda" if files else "serve"}
    assert set(targets.values()) <= set(re.findall(r"^FROM .* AS (\S+)", DOCKERFILE, re.M))
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 4
    waits_for = services["seqserve"]["depends_on"]["models"]["condition"]
    assert waits_for == "service_completed_successfully"


def test_compose_passes_a_key_file_on_only_when_there_is_one():
    assert not compose()["seqserve"]["environment"]["SEQSERVE_API_KEY_FILE"]
    service = compose(SEQSERVE_API_KEY_FILE="LICENSE")["seqserve"]
    assert service["environment"]["SEQSERVE_API_KEY_FILE"] == service["secrets"][0]["target"]


def test_compose_can_record_in_postgresql():
    services = compose("docker-compose.record.yml", POSTGRES_PASSWORD="p@ss/word")
    ours, theirs = (services[name]["environment"] for name in ("seqserve", "postgres"))
    user = theirs["POSTGRES_USER"]
    assert ours["SEQSERVE_RECORD"] == f"postgresql://{user}@postgres/{user}"
    assert ours["PGPASSWORD"] == theirs["POSTGRES_PASSWORD"] == "p@ss/word"
    assert [port["host_ip"] for port in services["postgres"]["ports"]] == ["127.0.0.1"]


def test_compose_has_a_watcher_on_request():
    assert "watch" not in compose()
    services = compose(COMPOSE_PROFILES="watch", SEQSERVE_WATCH_QUERY='up{job="shop"}')
    command = services["watch"]["command"]
    assert command[:2] == ["watch", "/models/zero-shot"]
    assert command[2:] == ["--prometheus=http://prometheus:9090", '--query=up{job="shop"}']
    _, job = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": ["watch:9464"]}]


def test_compose_joins_grafana_to_prometheus_to_the_service():
    services = compose()
    address = {n: f"{n}:{s['ports'][0]['target']}" for n, s in services.items() if "ports" in s}

    def read(service, path):
        return yaml.safe_load(on_host(services[service], path).read_text())

    job, _ = read("prometheus", "/etc/prometheus/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [address["seqserve"]]}]
    provisioning = "/etc/grafana/provisioning"
    (source,) = read("grafana", f"{provisioning}/datasources/prometheus.yml")["datasources"]
    assert source["url"] == f"http://{address['prometheus']}"
    (provider,) = read("grafana", f"{provisioning}/dashboards/seqserve.yml")["providers"]
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert str(Path(home).parent) == provider["options"]["path"]
    assert read("grafana", home)["panels"]


@pytest.mark.parametrize(
    ("name", "more", "absent"),
    [
        ("serve", SERVING, {"torch", "onnxruntime-gpu"}),
        ("cuda", SERVING + PROJECT["dependency-groups"]["gpu"], {"torch", "onnxruntime"}),
        ("train", EXTRAS["train"], {"torch"}),  # the Dockerfile pins it
    ],
)
def test_the_pins_satisfy_the_project(name, more, absent):
    text = (DEPLOY / f"requirements/{name}.txt").read_text()
    pins = dict(re.findall(r"^(\S+)==(\S+)$", text, re.M))
    assert not absent & pins.keys()
    for needed in map(Requirement, PROJECT["project"]["dependencies"] + more):
        if (package := canonicalize_name(needed.name)) not in absent:
            assert package in pins, "run deploy/requirements/pin.sh"
            assert pins[package] in needed.specifier, "run deploy/requirements/pin.sh"
