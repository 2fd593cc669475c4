"""What proxies, monitors and browsers ask of the service."""

import pytest

from tests.servers import serve, wait_until
from tests.service.calls import SINE, answer, problem

BODY = {"sequences": [SINE]}
ORIGIN = "http://localhost:3000"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    file = tmp_path_factory.mktemp("secrets") / "keys"
    file.write_text("# the shop\r\nfirst\r\n\r\n second \r\n", "utf-8-sig")
    return file


@pytest.fixture(scope="module")
def behind(series_bundle, keys):
    flags = ["--root-path", "/ml/", "--cors-origins", f"{ORIGIN}/, http://localhost:3001"]
    with serve(series_bundle, *flags, "--api-key-file", keys, "--api-key", "fixed") as server:
        server.client.headers["x-api-key"] = "fixed"
        yield server


@pytest.mark.parametrize("path", ["/", "/models", "/health/ready", "/v2/health/live", "/docs"])
def test_head_is_get_without_the_body(client, path):
    head, get = client.head(path), client.get(path)
    assert (head.status_code, head.content) == (200, b"")
    assert head.headers["content-length"] == str(len(get.content))


@pytest.mark.parametrize("prefix", ["", "/ml"])
def test_a_proxy_may_remove_the_root_path_or_keep_it(behind, prefix):
    client = behind.client
    answer(client.post(f"{prefix}/classify", json=BODY))
    assert answer(client.get(f"{prefix}/openapi.json"))["servers"] == [{"url": "/ml"}]
    assert client.get(f"{prefix}/models/?a=1").headers["location"] == "/ml/models?a=1"
    assert client.get(f"{prefix}/page/icon.svg").status_code == 200
    assert client.get(f"{prefix}/v2/models/other").json()["error"]
    assert client.get("/ml").headers["location"] == "/ml/"


def test_without_a_root_path_a_redirect_is_relative(client):
    assert client.get("/models/").headers["location"] == "../models"
    assert answer(client.get("/models/waves/", follow_redirects=True))["name"] == "waves"


def test_only_the_listed_origins_may_call_from_a_browser(behind, client):
    def preflight(asked, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization, content-type",
            "x-api-key": "",
        }
        return asked.options("/classify", headers=headers).headers.get(allow)

    allow = "access-control-allow-origin"
    assert preflight(behind.client, ORIGIN) == ORIGIN
    assert preflight(behind.client, "http://localhost:4000") is None
    assert preflight(client, ORIGIN) is None
    for body in (BODY, {}):
        reply = behind.client.post("/classify", json=body, headers={"origin": ORIGIN})
        assert reply.headers[allow] == ORIGIN
        assert "server-timing" in reply.headers["access-control-expose-headers"]


def test_keys_follow_their_file(behind, keys):
    def accepts(key):
        headers = {"x-api-key": "", "authorization": f"Bearer {key}".strip()}
        reply = behind.client.post("/classify", json=BODY, headers=headers)
        return reply.status_code == 200 or not problem(reply, 401)

    assert [*map(accepts, ("first", "second", "fixed"))] == [True] * 3
    assert not any(map(accepts, ("third", "# the shop", "")))
    keys.with_name("new").write_text("second\nthird\n")
    keys.with_name("new").replace(keys)
    wait_until(lambda: accepts("third"))
    assert (accepts("first"), accepts("second")) == (False, True)
    keys.unlink()
    wait_until(lambda: not accepts("third"))
    assert (accepts(""), accepts("fixed")) == (False, True)
    wait_until(lambda: "cannot be read" in str(behind.log()))
    assert "third" not in str(behind.log())
