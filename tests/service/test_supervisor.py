import os
import re
import subprocess
import sys

import httpx
import psutil
import pytest

from load_tests.serving.fixed_rate import LOST, REFUSED
from tests.servers import PATIENCE, serve, wait_until
from tests.service.calls import SINE, answer, connect, keeps_answering, loaded, raw_post


def test_sigterm_fails_readiness_and_answers_every_accepted_request(one_model):
    with serve(one_model, "--workers", 2, "--drain-seconds", 1.5) as server:
        workers = server.workers()
        with connect(server) as slow, loaded(server) as counts:
            request = raw_post({"sequences": [SINE]})
            slow.sendall(request[:-1])
            server.process.terminate()
            wait_until(lambda: server.client.get("/health/ready").status_code == 503)
            wait_until(lambda: counts[REFUSED], "the port to close")
            slow.sendall(request[-1:])
            assert slow.recv(65536).startswith(b"HTTP/1.1 200")
            assert server.process.wait(PATIENCE) == 0
        assert counts.keys() == {200, REFUSED}
        assert not any(worker.is_running() for worker in workers)


def test_a_killed_worker_is_replaced_and_the_metrics_stay_right(one_model):
    def answered():
        return server.metric("seqserve_requests_total", status="200")

    with serve(one_model, "--workers", 2) as server:
        with loaded(server, connections=32) as counts:
            keeps_answering(counts)
        assert answered() == counts[200]
        wait_until(lambda: server.metric("seqserve_request_seconds_count") == counts[200])
        assert server.metric("seqserve_workers") == 2

        before, (victim, survivor) = answered(), server.workers()
        with loaded(server, connections=32) as counts:
            held = [each for each in victim.net_connections() if each.status == "ESTABLISHED"]
            victim.kill()
            wait_until(lambda: sum("Loaded" in line["message"] for line in server.log()) == 3)
            keeps_answering(counts)
        assert counts.keys() <= {200, LOST}
        assert counts[LOST] <= len(held) < 32
        assert survivor in server.workers()

        wait_until(lambda: server.metric("seqserve_workers") == 2)
        assert server.metric("seqserve_worker_restarts_total") == 1
        assert server.metric("seqserve_queue_depth") == 0
        assert 0 <= answered() - before - counts[200] <= counts[LOST]


def test_no_worker_outlives_its_parent(one_model):
    def is_alive(worker):
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with serve(
        one_model / "waves", "--workers", 2, env={"TMPDIR": str(one_model.parent)}
    ) as server:
        assert answer(server.client.post("/classify", json={"sequences": [SINE]}))
        workers = server.workers()
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to end")
        with pytest.raises(httpx.ConnectError):
            server.client.get("/health/live")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["{models}/nowhere"], "is not a folder"),
        (["{models}/waves/1"], "holds no model"),
        (["{models}", "--port", "{port}"], "Cannot listen on 127.0.0.1:"),
        (["{models}", "--precision", "fp16", "--device", "cpu"], "no fp16 graph for cpu"),
        (["{models}", "--grpc-port", "{port}"], "another --host or --grpc-port"),
        (["{models}", "--api-key-file", "{models}/keys"], "cannot be read: No such file"),
        (["{models}", "--workers", "0"], "workers"),
        (["{models}", "--api-key", ""], "api_key"),
    ],
)
def test_a_mistake_gives_one_message(one_model, server, flags, said):
    flags = [flag.format(models=one_model, port=server.port) for flag in flags]
    command = [sys.executable, "-m", "seqserve", "serve", *flags]
    variables = os.environ | {"SEQSERVE_PORT": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert said in line


def test_a_terminal_shows_the_address_and_each_model_once(one_model):
    (one_model / "broken/1").mkdir(parents=True)
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "seqserve", "serve", one_model, "--port=0", "--workers=2"]
    shown = ""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "dumb"}) as process:
        os.close(terminal)
        try:
            while "Ctrl-C" not in shown:
                shown += os.read(screen, 4096).decode()
            url = re.search(r"Serving at (http://127\.0\.0\.1:\d+)", shown)[1]
            httpx.post(f"{url}/classify", json={"sequences": [SINE]}, trust_env=False)
            while " ms" not in shown:
                shown += os.read(screen, 4096).decode()
        finally:
            process.terminate()
    os.close(screen)
    banner, _, requests = shown.partition("Ctrl-C")
    assert re.search(r"waves +1 +/classify +sequences", banner)
    assert (banner.count("waves"), banner.count("did not load"), shown.count("{")) == (1, 1, 0)
    assert "200 /classify waves, 1 item" in requests
