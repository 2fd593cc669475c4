"""Two replicas behind nginx, restarted in turn under load."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx

from tests.deploy.programs import DEPLOY, daemon, free_port, replaced
from tests.servers import PATIENCE, serve, wait_until

CLIENTS = 8
MOST_REQUESTS = 20_000  # from one client
BODY = {"sequences": [[0.1, 0.7, 1.0, 0.6, -0.2, -0.9] * 8]}


def write_config(folder, front, replicas):
    ports = {":8080": f":{front}", ":8001": f":{replicas[0]}", ":8002": f":{replicas[1]}"}
    shipped = replaced((DEPLOY / "nginx/seqserve.conf").read_text(), ports)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    config = folder / "nginx.conf"
    http = f"http {{ access_log off; {paths} {shipped} }}"
    config.write_text(f"daemon off; pid {folder / 'pid'}; events {{}} {http}")
    return config


def ask_until(done, url):
    with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
        replies = []
        while not done.is_set() and len(replies) < MOST_REQUESTS:
            reply = client.post("/classify", json=BODY)
            replies.append((reply.status_code, reply.text))
        return replies


def test_a_rolling_restart_under_load_fails_no_request(series_bundle, tmp_path):
    shutil.copytree(series_bundle, tmp_path / "models/waves")
    front, ports, done = free_port(), [free_port(), free_port()], threading.Event()
    flags = ("-c", write_config(tmp_path, front, ports), "-e", tmp_path / "errors")

    def start(port):
        return stack.enter_context(serve(tmp_path / "models", "--port", port))

    def wait_for_load(replica):
        wait_until(lambda: replica.metric("seqserve_requests_total") > 100, "a replica's share")

    with ExitStack() as stack:
        replicas = [start(port) for port in ports]
        nginx = stack.enter_context(daemon("nginx", *flags, port=front, ready="/health/ready"))
        expected = replicas[0].client.post("/classify", json=BODY).text
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        clients = [pool.submit(ask_until, done, nginx.base_url) for _ in range(CLIENTS)]
        try:
            for replica in replicas:
                wait_for_load(replica)
                assert replica.stop() == 0
                wait_for_load(start(replica.port))
        finally:
            done.set()
        replies = [reply for client in clients for reply in client.result()]

    print(f"{len(replies):,} requests")
    assert set(replies) == {(200, expected)}
    assert "Connection refused" in (tmp_path / "errors").read_text()  # nginx did lose a replica
