import pytest

from tests.browsers import chromium
from tests.servers import PATIENCE, serve, wait_until
from tests.service.calls import SINE, answer, problem

BODY = {"model": "waves", "sequences": [SINE]}


def test_models_say_how_they_run(client):
    models = {each["name"]: each for each in answer(client.get("/models"))["models"]}
    assert list(models) == ["motion", "reviews", "sales", "sentiment", "waves", "zero-shot"]
    waves = models["waves"]
    assert f"It runs on {waves['device']}: " in waves["reason"]
    assert waves["kernels"] == (waves["device"] == "cpu")
    assert answer(client.get("/models/motion"))["contract"]["channels"] == ["x", "y", "z"]
    assert "motion" in problem(client.get("/models/other"), 404)


def test_health_docs_and_the_page(client):
    assert answer(client.get("/health/live")) == {"status": "live"}
    assert answer(client.get("/health/ready")) == {"status": "ready"}
    assert "openapi.json" in client.get("/docs").text
    page = client.get("/")
    assert page.headers["content-type"].startswith("text/html")
    assert page.text == client.get("/page/index.html").text
    problem(client.get("/page/%2e%2e/settings.py"), 404)


def test_the_log_has_request_ids_and_no_payload(server):
    body = {"texts": ["a private remark", 7]}
    reply = server.client.post("/classify", json=body, headers={"x-request-id": "order-17"})
    assert reply.headers["x-request-id"] == "order-17"
    line = wait_until(lambda: [each for each in server.log() if "order-17" in each.values()])[0]
    assert (line["status"], line["model"], line["items"]) == (422, "sentiment", 2)
    assert "private" not in str(server.log())
    odd = server.client.post("/classify", json=BODY, headers={"x-request-id": '"><b>'})
    assert odd.headers["x-request-id"].replace("-", "").isalnum()


def test_an_api_key_guards_all_but_health_and_metrics(one_model):
    with serve(one_model, env={"SEQSERVE_API_KEY": "s3cret"}) as server:
        client = server.client
        for wrong in ({}, {"authorization": "Bearer s3cre"}, {"x-api-key": "é".encode()}):
            for reply in (
                client.post("/classify", json=BODY, headers=wrong),
                client.post("/v2/models/waves/infer", json={}, headers=wrong),
                *(client.get(path, headers=wrong) for path in ("/models", "/v2/models/waves")),
            ):
                assert "API key" in problem(reply, 401)
                assert reply.headers["www-authenticate"] == "Bearer"
        for right in ({"authorization": "bearer s3cret"}, {"x-api-key": "s3cret"}):
            answer(client.post("/classify", json=BODY, headers=right))
            answer(client.get("/models", headers=right))
        for path in ("/health/ready", "/v2/health/ready", "/metrics", "/"):
            assert client.get(path).status_code == 200
        document = client.get("/openapi.json")
        assert "waves" not in document.text
        assert document.json()["paths"]["/classify"]["post"]["security"] == [{"key": []}]
        server.stop()
        assert "s3cret" not in str(server.log())


def test_without_the_kernels_it_says_so_and_runs_the_portable_graph(one_model, tmp_path, client):
    hide = "from seqserve.runtime import kernels\nkernels.LIBRARY = 'absent.so'\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    with serve(one_model, "--device", "cpu", env={"PYTHONPATH": str(tmp_path)}) as server:
        (model,) = answer(server.client.get("/models"))["models"]
        assert model["kernels"] is False
        assert "kernels did not load" in model["reason"]
        assert server.metric("seqserve_model_info", device="cpu", kernels="stock") == 1
        assert [line for line in server.log() if line["level"] == "warning"]
        portable, native = (
            answer(each.post("/classify", json=BODY))["predictions"][0]["probabilities"]
            for each in (server.client, client)
        )
        assert portable == pytest.approx(native, abs=0.01)


def test_the_docs_work_in_a_browser_with_no_other_site(server):
    with chromium() as browser:
        page, asked = browser.new_page(), []
        page.on("request", lambda sent: asked.append(sent.url))
        page.goto(f"{server.url}/docs", timeout=PATIENCE * 1000)
        page.get_by_text("Forecast sequences", exact=True).wait_for(timeout=PATIENCE * 1000)
    assert all(url.startswith((server.url, "data:")) for url in asked)
