"""Versions held back, promoted, tried as a canary and rolled back, on a real server."""

import shutil

import pytest

import seqserve
from seqserve import InputError
from tests import tiny
from tests.servers import serve, wait_until
from tests.service.calls import SALES, SINE, answer, keeps_answering, loaded, problem
from tests.versions import MEDIOCRE, WORSE, add_version, write_new_waves

FRESH = {"connection": "close"}  # so that requests reach every worker


def version_for(server, item=SINE, **headers):
    reply = server.client.post("/classify", json={"sequences": [item]}, headers=FRESH | headers)
    return answer(reply)["version"]


def listed(server):
    return answer(server.client.get("/models"))["models"][0]


def wait_for_workers(server, message, count):
    wait_until(lambda: sum(line["message"] == message for line in server.log()) >= count, message)


def test_a_release_under_load_fails_no_request(series_bundle, tmp_path):
    model, file = tmp_path / "waves", write_new_waves(tmp_path)
    add_version(model, 1, series_bundle, **MEDIOCRE)
    tiny.command("promote", model, 1)

    def answered(version):
        return server.metric("seqserve_requests_total", version=version, status="200")

    with (
        serve(tmp_path, "--reload-seconds", 0.05, "--workers", 2) as server,
        loaded(server, rate=200) as counts,
    ):
        add_version(model, 2, series_bundle, **WORSE)
        with pytest.raises(InputError, match="waves/2 loses to waves/1"):
            tiny.command("promote", model, 2, "--if-better", file)
        wait_until(lambda: listed(server)["held"])
        keeps_answering(counts)

        add_version(model, 3, series_bundle)
        tiny.command("promote", model, 3, "--if-better", file, "--canary", 0.1)
        wait_for_workers(server, "Serving version 1 of waves, beside the canary 3.", 2)
        assert listed(server)["canary"] == {"version": "3", "share": 0.1}
        assert server.metric("seqserve_canary_info", version="3", share="0.1") == 1
        before = answered("1"), answered("3")
        by_id = {n: version_for(server, {"id": n, "values": SINE}) for n in range(100)}
        chosen = [n for n, version in by_id.items() if version == "3"]
        assert 4 <= len(chosen) <= 18
        for n in [*chosen, *range(20)]:
            assert version_for(server, {"id": n, "values": SINE}) == by_id[n]
            keyed = version_for(
                server, {"id": "other", "values": SINE}, **{"x-request-key": str(n)}
            )
            assert keyed == by_id[n]
        wait_until(lambda: answered("1") - before[0] > 500)
        usual, canary = answered("1") - before[0], answered("3") - before[1]
        assert 0.04 < canary / (usual + canary) < 0.2
        for name in ("request_seconds_count", "confidence_count"):
            assert 0 < server.metric(f"seqserve_{name}", version="3") < answered("1")

        tiny.command("promote", model, 3)
        wait_for_workers(server, "Serving version 3 of waves.", 2)
        assert {version_for(server) for _ in range(20)} == {"3"}
        assert server.metric("seqserve_canary_info") == 0
        assert server.metric("seqserve_model_loads_total") == 4  # the canary was warm already

        tiny.command("rollback", model)
        wait_for_workers(server, "Serving version 1 of waves.", 2)
        assert {version_for(server) for _ in range(20)} == {"1"}
        keeps_answering(counts)
        assert answered("2") == 0
    assert counts.keys() == {200}


def test_a_version_with_another_route_waits_even_in_a_later_worker(
    forecaster_bundle, series_bundle, tmp_path
):
    def forecast(**fields):
        return server.client.post("/forecast", json={"sequences": [SALES], **fields}, headers=FRESH)

    def times_logged():
        return sum(why in line["message"] for line in server.log() if line["level"] == "warning")

    model = shutil.copytree(forecaster_bundle, tmp_path / "sales")
    why = "it takes sequences on /classify, not sequences on /forecast"
    with serve(tmp_path, "--reload-seconds", 0.02) as server:
        add_version(model, 2, series_bundle)
        assert wait_until(lambda: listed(server)["held"]) == [{"version": "2", "reason": why}]
        assert answer(forecast())["version"] == "1"
        assert "takes `sequences` on /classify" in problem(forecast(version=2), 422)
        named = {"model": "sales", "version": 2, "sequences": [SINE]}
        assert answer(server.client.post("/classify", json=named))["version"] == "2"
        assert wait_until(times_logged) == 1  # the log is written a moment later

        server.client.get("/health/live", headers=FRESH)
        server.workers()[0].kill()
        wait_until(lambda: times_logged() == 2, "another worker")
        assert answer(forecast())["version"] == "1"

        (model / "release.json").write_text("{")
        wait_until(lambda: any("nothing changes" in line["message"] for line in server.log()))
        assert answer(forecast())["version"] == "1"
        (model / "release.json").unlink()

        seqserve.promote(model, 2)
        wait_until(lambda: listed(server)["route"] == "/classify")


def test_a_canary_that_does_not_load_fails_no_request(one_model, series_bundle):
    add_version(one_model / "waves", 2, series_bundle)
    seqserve.promote(one_model / "waves", 2, canary=0.99)
    (one_model / "waves/2/cpu-fp32.onnx").write_bytes(b"damaged")
    with serve(one_model, "--warm-models", 0) as server:
        assert {version_for(server) for _ in range(5)} == {"1"}
        assert listed(server)["canary"] is None
        assert server.metric("seqserve_model_loads_total", result="failed") == 1
