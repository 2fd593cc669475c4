"""Requests that several test modules send, and checks of what comes back."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from load_tests.serving.fixed_rate import Load
from tests.servers import PATIENCE, wait_until

SINE = [round(math.sin(math.tau * step / 16), 4) for step in range(64)]
SQUARE = [1.0 if step % 16 < 8 else -1.0 for step in range(64)]
SALES = [round(100 + 20 * math.sin(math.tau * step / 12), 2) for step in range(48)]


def strict_json(reply):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(reply.content, parse_constant=refuse)


def answer(reply):
    assert reply.status_code == 200, reply.text
    return strict_json(reply)


def problem(reply, status):
    """The `detail` of an RFC 9457 document with this status."""
    assert reply.status_code == status, reply.text[:500]
    assert reply.headers["content-type"] == "application/problem+json"
    document = strict_json(reply)
    assert document["status"] == status
    assert document["title"]
    return document["detail"]


def at_once(client, route, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: client.post(route, json=body), bodies))


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), PATIENCE)


def raw_post(body, headers=""):
    content = json.dumps(body).encode()
    head = f"POST /classify HTTP/1.1\r\nhost: localhost\r\n{headers}"
    return f"{head}content-length: {len(content)}\r\n\r\n".encode() + content


@contextmanager
def loaded(server, rate=math.inf, connections=8):
    """Keeps requests coming during the block. Yields their counts by outcome, which keep rising."""
    load = Load(server.port, json.dumps({"sequences": [SINE]}).encode(), connections)
    counts, done = load.outcomes.counts, Event()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(load.run, rate, math.inf, done.is_set, 10 * PATIENCE)
        try:
            wait_until(lambda: counts[200] >= connections)
            yield counts
        finally:
            done.set()
        running.result()


def keeps_answering(counts):
    before = counts[200]
    wait_until(lambda: counts[200] > before + 20, "more answers")
