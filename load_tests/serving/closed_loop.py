"""Closed-loop load from wrk: each connection sends its next request when it has an answer."""

import json
import subprocess
from dataclasses import dataclass
from tempfile import NamedTemporaryFile

SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [==[BODY]==]
function done(run, latency)
  local errors = run.errors
  print(string.format("[%f, %f, %f, %d]", run.requests / run.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


@dataclass(frozen=True)
class Throughput:
    rate: float  # requests a second
    p50: float  # ms
    p99: float


def wrk(port: int, route: str, body: bytes, connections: int, seconds: int = 1) -> Throughput:
    with NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(SCRIPT.replace("BODY", body.decode()))
        script.flush()
        flags = ["-t1", f"-c{connections}", f"-d{seconds}s", "-s", script.name]
        output = subprocess.check_output(["wrk", *flags, f"http://127.0.0.1:{port}{route}"])
    rate, p50, p99, errors = json.loads(output.splitlines()[-1])
    if errors:
        raise RuntimeError(f"{errors} requests failed:\n{output.decode()}")
    return Throughput(rate, p50, p99)
