"""The manifests, as Kustomize builds them."""

import re
import tomllib

import pytest
import yaml

from tests import tiny
from tests.deploy.programs import DEPLOY, ROOT, run

KUBERNETES = "1.34"
TIMEOUT, PORT = 60, 8000  # the defaults of `serve`


@pytest.fixture(scope="module", params=["base", "demo", "gpu", "keys"])
def built(request):
    return run("kustomize", "build", DEPLOY / "kubernetes" / request.param)


@pytest.fixture
def resources(built):
    return {resource["kind"]: resource for resource in yaml.safe_load_all(built)}


def test_they_match_the_schemas(built, tmp_path):
    (tmp_path / "all.yaml").write_text(built)
    report = run("kubernetes-validate", "--strict", "-k", KUBERNETES, tmp_path / "all.yaml")
    assert report.count("passed for resource") == built.count("\nkind: ")


def test_they_refer_to_each_other(resources):
    deployment = resources["Deployment"]
    pod = deployment["spec"]["template"]
    for selector in (
        deployment["spec"]["selector"]["matchLabels"],
        resources["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        resources["Service"]["spec"]["selector"],
    ):
        assert selector.items() <= pod["metadata"]["labels"].items()
    scaled = resources["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert scaled["name"] == deployment["metadata"]["name"]
    claim = pod["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]
    assert claim == resources["PersistentVolumeClaim"]["metadata"]["name"]


def test_a_pod_suits_the_service(resources):
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    given = {each["name"]: each.get("value") for each in container["env"]}
    flags = re.findall(r"--([\w-]+)", tiny.command("serve", "--help"))
    assert given.keys() <= {f"SEQSERVE_{flag.upper().replace('-', '_')}" for flag in flags}
    longest = float(given["SEQSERVE_DRAIN_SECONDS"]) + float(given.get("SEQSERVE_TIMEOUT", TIMEOUT))
    assert pod["terminationGracePeriodSeconds"] > longest
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {
        "http": int(given.get("SEQSERVE_PORT", PORT)),
        "grpc": int(given["SEQSERVE_GRPC_PORT"]),
    }
    assert {port["targetPort"] for port in resources["Service"]["spec"]["ports"]} == ports.keys()
    if keys := given.get("SEQSERVE_API_KEY_FILE"):
        assert keys.rpartition("/")[0] in [each["mountPath"] for each in container["volumeMounts"]]
    assert pod["enableServiceLinks"] is False


def test_a_pod_with_no_model_is_unready_and_is_not_restarted(resources):
    (container,) = resources["Deployment"]["spec"]["template"]["spec"]["containers"]
    paths = {name: each["httpGet"]["path"] for name, each in container.items() if "Probe" in name}
    assert paths == {
        "startupProbe": "/health/live",
        "livenessProbe": "/health/live",
        "readinessProbe": "/health/ready",
    }


def test_the_demo_fits_one_small_node_with_local_storage():
    built = run("kustomize", "build", DEPLOY / "kubernetes/demo")
    specs = {resource["kind"]: resource["spec"] for resource in yaml.safe_load_all(built)}
    assert specs["PersistentVolumeClaim"]["accessModes"] == ["ReadWriteOnce"]

    def millicores(kind):
        (container,) = specs[kind]["template"]["spec"]["containers"]
        cpu = container["resources"]["requests"]["cpu"]
        return int(cpu[:-1]) if cpu.endswith("m") else 1000 * int(cpu)

    replicas = specs["HorizontalPodAutoscaler"]["maxReplicas"]
    assert replicas * millicores("Deployment") + millicores("Job") <= 1000


def test_images_have_the_version_of_the_project(built):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert set(re.findall(r"image: .*:(.*)", built)) == {version}
