"""Clients that connect and then do nothing."""

import json
import socket
from contextlib import ExitStack

import httpx

from tests.servers import PATIENCE, serve, wait_until
from tests.service.calls import SINE, answer, connect, raw_post


def open_connections(server):
    return sum(each.status == "ESTABLISHED" for each in server.workers()[0].net_connections())


def test_each_kind_of_stall_is_ended(one_model):
    request = raw_post({"sequences": [SINE]})
    script = b"GET /swagger/swagger-ui-bundle.js HTTP/1.1\r\nhost: localhost\r\n\r\n"
    with serve(one_model, "--client-seconds", 0.3) as server, ExitStack() as stack:
        silent, in_head, in_body, between, deaf = (
            stack.enter_context(connect(server)) for _ in range(5)
        )
        between.sendall(request)
        assert between.recv(65536).startswith(b"HTTP/1.1 200")
        in_head.sendall(request[:30])
        in_body.sendall(request[:-10])
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.sendall(script * 20)  # far more than the kernel buffers
        assert silent.recv(1) == b""
        for line in (in_head, in_body):
            assert json.loads(line.recv(65536).partition(b"\r\n\r\n")[2])["status"] == 408
        wait_until(lambda: open_connections(server) == 1, "the client that never reads to go")
        between.sendall(request)  # one that is only kept alive has longer
        assert between.recv(65536).startswith(b"HTTP/1.1 200")
        assert not [line for line in server.log() if line["level"] == "error"]


def test_health_answers_with_more_idle_connections_than_descriptors(one_model):
    flags = ["--client-seconds", 10 * PATIENCE]
    with serve(one_model, *flags, ulimit="-n 256") as server, ExitStack() as stack:
        for sent in (b"", b"GET / HT") * 135:
            stack.enter_context(connect(server)).sendall(sent)
        answer(httpx.get(f"{server.url}/health/live", timeout=PATIENCE, trust_env=False))
        answer(server.client.post("/classify", json={"sequences": [SINE]}))
        assert server.metric("seqserve_workers") == 1  # which opens files
        assert open_connections(server) <= 256 - 64
