import json
import re
from contextlib import suppress
from http.client import HTTPResponse

import pytest

from tests.service.calls import SINE, connect, raw_post

BODY = {"model": "waves", "sequences": [SINE]}
H2C = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"


def read_reply(line, method="POST"):
    with HTTPResponse(line, method=method) as reply:
        reply.begin()
        return reply.status, reply.read()


def read_all(line):
    return b"".join(iter(lambda: line.recv(65536), b""))


def list_statuses(replies):
    return list(map(int, re.findall(rb"HTTP/1.1 (\d+)", replies)))


@pytest.mark.parametrize("cut", [0, 60, 200])
def test_an_offer_of_http2_is_ignored_and_the_body_kept(server, cut):
    request = raw_post(BODY, H2C)
    with connect(server) as line:
        for _ in range(2):
            line.sendall(request[:cut])
            server.client.get("/health/live")  # by then the first part was read
            line.sendall(request[cut:])
            status, body = read_reply(line)
            assert (status, json.loads(body)["predictions"][0]["label"]) == (200, "sine")


def test_pipelined_requests_are_answered_in_order(server):
    with connect(server) as line:
        last = raw_post(BODY, "x-request-id: last\r\nconnection: close\r\n")
        line.sendall(raw_post(BODY, "x-request-id: first\r\n") + last)
        replies = read_all(line)
    assert replies.count(b"HTTP/1.1 200") == 2
    assert replies.index(b"first") < replies.index(b"last")


def test_a_malformed_request_is_refused_after_those_before_it(server):
    with connect(server) as line:
        line.sendall(raw_post(BODY) * 2 + b"hello\r\n\r\n")
        replies = read_all(line)
    assert list_statuses(replies) == [200, 200, 400]
    assert replies.count(b"\r\ndate: ") == 3


@pytest.mark.parametrize(("path", "status"), [(b"/classify", 400), (b"/models", 405)])
def test_a_malformed_chunk_gets_one_reply(server, path, status):
    with connect(server) as line:
        line.sendall(b"POST %s HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" % path)
        for _ in range(3):
            server.client.get("/health/live")  # by then a refusal has left
        line.sendall(b"not a size\r\n")
        assert list_statuses(read_all(line)) == [status]


def test_a_client_that_sends_its_whole_body_first_still_gets_an_early_refusal(server):
    """As urllib does, which also asks to close the connection."""
    with connect(server) as line:
        line.sendall(raw_post({"texts": ["a" * 20_000_000]}, "connection: close\r\n"))
        assert read_reply(line)[0] == 413


def test_requests_behind_the_last_answered_one_do_not_reset_the_connection(server):
    """HTTP/1.0 gets one reply. The rest of what the client sent is then still unread."""
    slow = raw_post({"model": "waves", "sequences": [SINE] * 2000}, "connection: keep-alive\r\n")
    with connect(server) as line:
        line.sendall(slow.replace(b"HTTP/1.1", b"HTTP/1.0") + raw_post(BODY))
        server.client.get("/health/live")  # by then those were read
        line.sendall(raw_post(BODY))
        assert list_statuses(read_all(line)) == [200]


def test_many_offers_of_http2_at_once(server):
    request = b"GET /v2/none HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
    with connect(server) as line:
        line.sendall(request * 600 + b"GET http://localhost HTTP/1.0\r\n\r\n")
        assert list_statuses(read_all(line)) == [404] * 600 + [200]


def test_a_client_that_waits_for_100_continue(server):
    head, _, body = raw_post(BODY, "expect: 100-continue\r\n").partition(b"\r\n\r\n")
    with connect(server) as line:
        line.sendall(head + b"\r\n\r\n")
        assert line.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        line.sendall(body)
        assert read_reply(line)[0] == 200


def test_a_body_that_was_never_invited_ends_its_connection(server):
    head = b"POST /classify HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 99999999\r\n\r\n"
    with connect(server) as line:
        line.sendall(head)
        assert read_reply(line)[0] == 413
        assert line.recv(1) == b""


def test_a_body_may_come_in_chunks_with_a_trailer(server):
    body = json.dumps(BODY).encode() + b" " * 300_000
    pieces = (body[start : start + 70_000] for start in range(0, len(body), 70_000))
    chunks = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
    head = b"POST /classify HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"
    with connect(server) as line:
        for _ in range(2):
            line.sendall(head + chunks + b"0\r\ncontent-type: text/csv\r\n\r\n")
            assert json.loads(read_reply(line)[1])["predictions"][0]["label"] == "sine"


def test_http_1_0_gets_one_reply_with_a_date(server):
    with connect(server) as line:
        line.sendall(b"GET /mod%65ls HTTP/1.0\r\n\r\n")
        reply = read_all(line)
    assert re.match(rb"HTTP/1.1 200 OK\r\ndate: \w+, .* GMT\r\n", reply)


def test_a_reply_with_no_body_is_not_held_back(server):
    with connect(server) as line:
        line.sendall(b"HEAD /page/index.html HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert read_reply(line, "HEAD") == (200, b"")


@pytest.mark.parametrize("request_", [b"hello\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"])
def test_what_is_not_a_request_gets_a_400(server, request_):
    with connect(server) as line:
        line.sendall(request_)
        status, body = read_reply(line)
    assert status == json.loads(body)["status"] == 400


def test_headers_without_end_are_cut_off(server):
    with connect(server) as line:
        line.sendall(b"GET /models HTTP/1.1\r\nx-long: ")
        with suppress(ConnectionError):
            for _ in range(20):
                server.client.get("/health/live")
                line.sendall(b"x" * 8192)
        assert read_reply(line)[0] == 431


def test_a_body_that_never_ends_meets_the_deadline(server):
    with connect(server) as line:
        line.sendall(raw_post(BODY, "x-request-timeout: 0.05\r\n")[:-10])
        assert read_reply(line)[0] == 504
