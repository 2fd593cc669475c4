import shutil
from pathlib import Path

import pytest

import seqserve
from tests.servers import serve, wait_until
from tests.service.calls import SINE, answer, keeps_answering, loaded, problem


@pytest.fixture
def service(one_model):
    with serve(one_model, "--reload-seconds", 0.02) as server:
        yield server


def ask(server, **fields):
    return server.client.post("/classify", json={"sequences": [SINE], **fields})


def wait_for_version(server, version):
    wait_until(lambda: answer(ask(server))["version"] == version, f"version {version}")


def publish(model, version, damage=lambda folder: None):
    damage(folder := shutil.copytree(model / "1", model / ".copying"))
    return folder.rename(model / version)


def failures(server):
    return server.metric("seqserve_model_loads_total", model="waves", result="failed")


def test_no_request_is_lost_across_reloads_and_damaged_bundles(service, one_model):
    model = one_model / "waves"
    damages = [
        lambda folder: (folder / "cpu-int8.onnx").write_bytes(b"damaged"),
        lambda folder: (folder / "weights.safetensors").write_bytes(b""),
        lambda folder: (folder / "manifest.json").write_text('{"format_version": 1'),
        lambda folder: (folder / "manifest.json").unlink(),
    ]
    with loaded(service, rate=300) as counts:
        for version in map(str, range(2, 22)):
            publish(model, version)
            wait_for_version(service, version)
        for count, damage in enumerate(damages, 1):
            publish(model, str(21 + count), damage)
            wait_until(lambda count=count: failures(service) == count)
        keeps_answering(counts)
        assert answer(ask(service))["version"] == "21"
        assert "did not load" in problem(ask(service, version="22"), 503)
        assert failures(service) == 4  # each is tried once, until its files change

        shutil.copy(model / "1/manifest.json", model / "25")  # the copy ends after all
        wait_for_version(service, "25")
    assert counts.keys() == {200}
    assert service.metric("seqserve_model_info", version="25") == 1
    assert service.metric("seqserve_model_info") == 1
    errors = [line["message"] for line in service.log() if line["level"] == "error"]
    assert "Version 22 of waves did not load" in errors[0]
    assert "checksum" in errors[0]


def test_a_replaced_version_leaves_memory(service, one_model):
    def is_mapped(version):
        folder = one_model / "waves" / version
        return any(Path(each.path).parent == folder for each in service.workers()[0].memory_maps())

    answer(ask(service))  # the last request that names no model
    assert is_mapped("1")
    publish(one_model / "waves", "2")
    wait_until(lambda: answer(ask(service, model="waves"))["version"] == "2")
    wait_until(lambda: not is_mapped("1"), "the old weights to be let go")


def test_a_pin_is_reported_and_a_deleted_version_gives_way(service, one_model):
    model = one_model / "waves"
    publish(model, "2")
    wait_for_version(service, "2")
    assert answer(ask(service, version="1"))["version"] == "1"
    assert service.client.get("/models/waves").json()["versions"] == ["1", "2"]

    (model / "PINNED").write_text("1")
    wait_until(lambda: any("is no longer read" in line["message"] for line in service.log()))
    assert failures(service) == 1
    (model / "PINNED").unlink()

    shutil.rmtree(model / "2")
    wait_for_version(service, "1")


def test_models_come_and_go(service, one_model, tmp_path):
    shutil.copytree(one_model / "waves", one_model / 'a "new" one')
    wait_until(lambda: ask(service, model='a "new" one').status_code == 200)
    assert service.metric("seqserve_model_info", model='a "new" one') == 1
    for model in list(one_model.iterdir()):
        model.rename(tmp_path / model.name)
    wait_until(lambda: service.client.get("/health/ready").status_code == 503)
    assert "No model is loaded" in problem(ask(service), 503)


def test_an_empty_folder_is_alive_and_unready_until_a_model_comes(tmp_path, series_bundle):
    with serve(tmp_path, "--reload-seconds", 0.02) as server:
        answer(server.client.get("/health/live"))
        assert "No model" in problem(server.client.get("/health/ready"), 503)
        assert "Waiting for one" in server.log()[0]["message"]
        shutil.copytree(series_bundle, tmp_path / "waves")
        wait_until(lambda: server.client.get("/health/ready").status_code == 200)
        answer(ask(server))


def test_models_load_on_first_use_within_a_budget_and_idle_ones_go(tmp_path, series_bundle):
    def in_memory():
        models = answer(server.client.get("/models"))["models"]
        return "".join(each["name"] for each in models if each["loaded"])

    def mapped():
        paths = {Path(each.path) for each in server.workers()[0].memory_maps()}
        return "".join(sorted({each.parts[-3] for each in paths if tmp_path in each.parents}))

    for name in "abcd":
        shutil.copytree(series_bundle, tmp_path / name)
    graph = f"cpu-{seqserve.load(series_bundle).session.precision}*"
    size = sum(file.stat().st_size for file in (tmp_path / "a/1").glob(graph))
    flags = ["--warm-models", 1, "--max-model-bytes", 2 * size + 1, "--reload-seconds", 0.02]
    with serve(tmp_path, *flags) as server:
        assert in_memory() == "a"
        assert server.metric("seqserve_model_info") == 4
        for name, after in (("b", "ab"), ("a", "ab"), ("c", "ac"), ("d", "cd"), ("b", "bd")):
            assert answer(ask(server, model=name))["model"] == name
            assert in_memory() == after
        assert server.metric("seqserve_model_loaded") == 2
        wait_until(lambda: mapped() == "bd", "the weights of the others to be let go")
    with serve(tmp_path, *flags, "--idle-seconds", 0.05) as server:
        answer(ask(server, model="c"))
        wait_until(lambda: in_memory() == "c", "the idle model to go")
