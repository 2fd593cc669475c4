"""Scores a Prometheus range query for anomalies, and prints each event as a line of JSON.

    python examples/prometheus/score.py 'sum by (job) (rate(http_requests_total[5m]))' --last 12

It needs only the standard library. The exit status is 1 if there was an event, and 2 for an error.
`SEQSERVE_API_KEY` holds the service's key, if it has one.
"""

import argparse
import json
import math
import os
import sys
import time
from datetime import UTC, datetime
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

SERIES_AT_ONCE = 20  # so that whole weeks end within the service's deadline


def post(url: str, body: str, headers: dict[str, str]) -> Any:
    try:
        with urlopen(Request(url, body.encode(), headers), timeout=120) as reply:
            return json.load(reply)
    except URLError as error:
        cause = error.read().decode() if isinstance(error, HTTPError) else error.reason
        print(f"error: {url}: {cause}", file=sys.stderr)
        sys.exit(2)


def on_grid(samples: list[tuple[float, str]], start: int, step: int, steps: int) -> list[Any]:
    """One value for each step. Prometheus leaves out those with no sample, and may send NaN."""
    values: list[float | None] = [None] * steps
    for moment, text in samples:
        if math.isfinite(value := float(text)):
            values[round((moment - start) / step)] = value
    return values


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", help="In PromQL. Take the rate of a counter.")
    parser.add_argument("--prometheus", default="http://127.0.0.1:9090")
    parser.add_argument("--seqserve", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="zero-shot")
    parser.add_argument("--step", type=int, default=300, help="In seconds.")
    parser.add_argument("--steps", type=int, default=2016, help="By default, a week.")
    parser.add_argument("--end", type=int, default=int(time.time()), help="In Unix time.")
    parser.add_argument("--last", type=int, help="Score only the newest N steps.")
    parser.add_argument("--level", type=float, default=0.999)
    given = parser.parse_args()

    end = given.end - given.end % given.step
    start = end - (given.steps - 1) * given.step
    query = urlencode({"query": given.query, "start": start, "end": end, "step": given.step})
    found = post(f"{given.prometheus}/api/v1/query_range", query, {})["data"]["result"]
    if not found:
        print("error: the query gives no series in that range.", file=sys.stderr)
        return 2

    moments = range(start, end + 1, given.step)
    times = [datetime.fromtimestamp(moment, UTC).isoformat() for moment in moments]
    headers = {"Content-Type": "application/json", "X-API-Key": os.getenv("SEQSERVE_API_KEY", "")}
    options = {"model": given.model, "level": given.level, "last": given.last, "on_error": "skip"}
    events = 0
    for first in range(0, len(found), SERIES_AT_ONCE):
        part = found[first : first + SERIES_AT_ONCE]
        sequences = [
            {"values": on_grid(each["values"], start, given.step, given.steps), "timestamps": times}
            for each in part
        ]
        body = json.dumps({"sequences": sequences, **options})
        answers = post(f"{given.seqserve}/anomalies", body, headers)["anomalies"]
        for series, answer in zip(part, answers, strict=True):
            if "error" in answer:
                print(f"skipped {series['metric']}: {answer['error']}", file=sys.stderr)
            for event in answer.get("events", ()):
                print(json.dumps({"metric": series["metric"], **event}))
                events += 1
    return 1 if events else 0


if __name__ == "__main__":
    sys.exit(main())
