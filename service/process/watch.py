"""`seqserve watch`: turns a PromQL query into anomaly metrics that Prometheus can scrape."""

import base64
import logging
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import HTTPException
from typing import Annotated, Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from typer import Option

from seqserve.anomalies.route import AnomalyOptions
from seqserve.cli.flags import Flags, ModelPath, with_flags
from seqserve.core.errors import InputError
from seqserve.model import Model, load

from . import logs

HISTORY_STEPS = 4320  # read at the start, and after Prometheus was down: three days of minutes
QUERY_STEPS = 240  # in one range query
SHOWN_STEPS, KEPT_STEPS = 10, 1440  # that a series may be absent: with metrics, and with a state
MAX_SERIES, MAX_REPLY_BYTES = 10_000, 2**28
LAG_SECONDS, RETRY_SECONDS, TIMEOUT_SECONDS = 2, 10, 60
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
GAUGES = {
    "seqserve_anomaly_score": "The newest step's anomaly score, from 0 to 1.",
    "seqserve_anomaly_active": "1 while the series has an open event.",
    "seqserve_anomaly_expected": "The value that was expected of the newest step.",
}
ASKED = Flags(
    AnomalyOptions,
    without=tuple(AnomalyOptions.model_fields.keys() - {"level", "direction"}),
)

log = logging.getLogger("seqserve")
Labels = tuple[tuple[str, str], ...]


class Samples(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []  # a native histogram has none


class Matrix(msgspec.Struct):
    result: list[Samples]


class Reply(msgspec.Struct):
    data: Matrix


class RefusedQueryError(InputError):
    """Prometheus says that the query itself is wrong."""


class Prometheus:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError("--prometheus takes a URL, such as http://localhost:9090.")
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._authorization = None
        if parts.username:
            pair = unquote(f"{parts.username}:{parts.password or ''}").encode()
            self._authorization = f"Basic {base64.b64encode(pair).decode()}"
        elif token := os.environ.get("SEQSERVE_PROMETHEUS_TOKEN", "").strip():
            self._authorization = f"Bearer {token}"

    def query_range(self, query: str, start: int, end: int, step: int) -> list[Samples]:
        form = urlencode({"query": query, "start": start, "end": end, "step": step})
        request = Request(f"{self.url}/api/v1/query_range", form.encode())
        if self._authorization:
            request.add_unredirected_header("Authorization", self._authorization)
        try:
            with urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
                body = reply.read(MAX_REPLY_BYTES + 1)
        except HTTPError as error:
            kind = RefusedQueryError if error.code == 400 else OSError
            raise kind(f"{error}: {error.read(500).decode(errors='replace')}") from None
        if len(body) > MAX_REPLY_BYTES:
            raise OSError("the reply is too large. Add up its series with `sum by`.")
        return msgspec.json.decode(body, type=Reply).data.result


@dataclass(frozen=True, slots=True)
class Watched:
    state: str
    seen: int  # the time of its last sample
    gauges: tuple[float | None, ...]  # in the order of `GAUGES`


class Watcher(Collector):
    """Polls on one thread, and is scraped on others. `series` is replaced, never changed."""

    def __init__(self, model: Model, query: str, step: int, options: AnomalyOptions) -> None:
        self.model, self.query, self.step, self.options = model, query, step, options
        self.series: dict[Labels, Watched] = {}
        self.read_until = 0  # in Unix time
        self.up = self.caught_up = False
        self.left_out = 0

    def poll(self, prometheus: Prometheus) -> None:
        """Scores the steps since the last poll."""
        step = self.step
        newest = int(time.time() - min(LAG_SECONDS, step / 2)) // step * step
        oldest = max(self.read_until + step, newest - (HISTORY_STEPS - 1) * step)
        for start in range(oldest, newest + 1, QUERY_STEPS * step):
            end = min(start + (QUERY_STEPS - 1) * step, newest)
            self.score(prometheus.query_range(self.query, start, end, step), end)
        self.up = self.caught_up = True

    def score(self, found: list[Samples], end: int) -> None:
        since = end - KEPT_STEPS * self.step
        series = {labels: each for labels, each in self.series.items() if each.seen > since}
        items: dict[Labels, dict[str, Any]] = {}
        room, left_out = MAX_SERIES - len(series), 0
        for each in found:
            labels = tuple(sorted(each.metric.items()))
            samples = {at: x for at, text in each.values if abs(x := float(text)) <= 1e100}
            if not samples or each.metric.get("__name__") in GAUGES:
                continue
            if labels not in series and (room := room - 1) < 0:
                left_out += 1
                continue
            times = [datetime.fromtimestamp(at, UTC).isoformat() for at in samples]
            state = series[labels].state if labels in series else None
            items[labels] = {"values": [*samples.values()], "timestamps": times, "state": state}
            series[labels] = Watched("", int(max(samples)), ())
        asked = self.options.model_dump(include={"level", "direction"})
        asked |= {"frequency": f"{self.step}s", "last": 1, "state": True, "on_error": "skip"}
        answers = self.model.anomalies(items.values(), **asked)["anomalies"] if items else []
        for labels, answer in zip(items, answers, strict=True):
            if "error" in answer:
                log.warning("%s starts anew. %s", dict(labels), answer["error"])
                del series[labels]
                continue
            # Every series has a gap after Prometheus was down, so a gap pages nobody.
            active = any(each["open"] and each["kind"] != "missing" for each in answer["events"])
            gauges = answer["scores"][0], float(active), answer["expected"][0]
            series[labels] = Watched(answer["state"], series[labels].seen, gauges)
        if left_out and not self.left_out:
            log.warning("Only %d series are watched. Add them up with `sum by`.", MAX_SERIES)
        self.series, self.read_until, self.left_out = series, end, left_out

    def collect(self) -> Iterator[GaugeMetricFamily]:
        since = self.read_until - SHOWN_STEPS * self.step
        shown = {k: v for k, v in self.series.items() if v.seen > since and self.caught_up}
        own = [tuple(pair for pair in labels if pair[0] != "__name__") for labels in shown]
        alike = Counter(own)
        families = [GaugeMetricFamily(name, meaning) for name, meaning in GAUGES.items()]
        for (labels, watched), bare in zip(shown.items(), own, strict=True):
            named = dict(bare)
            if alike[bare] > 1:  # only their names tell them apart
                named["metric_name"] = dict(labels).get("__name__", "")
            for family, value in zip(families, watched.gauges, strict=True):
                if value is not None:
                    family.add_sample(family.name, named, value)
        yield from families
        yield GaugeMetricFamily("seqserve_watch_up", "1 if the last poll succeeded.", self.up)
        meaning = "Series of the query that are past the limit, and not watched."
        yield GaugeMetricFamily("seqserve_watch_left_out", meaning, self.left_out)


def parse_step(text: str) -> int:
    """Parses a duration as Prometheus spells it, and gives its seconds."""
    parts = re.findall(r"(\d{1,6})([smhd]|$)", text)
    seconds = sum(int(count) * SECONDS[unit or "s"] for count, unit in parts)
    if "".join(map("".join, parts)) != text or not 1 <= seconds <= SECONDS["d"]:
        raise InputError(f"--step is {text!r}. It takes 1s to 1d, such as 15s, 1m or 1h.")
    return seconds


@with_flags
def watch(
    model: ModelPath,
    prometheus: Annotated[
        str, Option(metavar="URL", envvar="SEQSERVE_PROMETHEUS", help="Where to query.")
    ],
    query: Annotated[str, Option(metavar="PROMQL", help="The series to watch.")],
    options: Annotated[AnomalyOptions, ASKED],
    step: Annotated[str, Option(metavar="TIME", help="From one value to the next.")] = "1m",
    host: Annotated[str, Option(envvar="SEQSERVE_HOST", help="The address to listen on.")] = (
        "127.0.0.1"
    ),
    port: Annotated[int, Option(min=1, max=65535, help="The port of /metrics.")] = 9464,
) -> None:
    """Poll a Prometheus query, and expose an anomaly score for each of its series."""
    source, seconds = Prometheus(prometheus), parse_step(step)
    watcher = Watcher(loaded := load(model, device="cpu", threads=1), query, seconds, options)
    loaded.anomalies([[0]])  # a model that cannot score a lone series is refused now
    (registry := CollectorRegistry()).register(watcher)
    try:
        start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(f"{host}:{port}: {error.strerror}. Choose another --port.") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs.configure()
    with logs.flush_periodically(), suppress(KeyboardInterrupt):
        log.info("Watching %s. The metrics are at http://%s:%d/metrics", source.url, host, port)
        keep_polling(watcher, source)


def keep_polling(watcher: Watcher, prometheus: Prometheus) -> None:
    """Polls at each step. A failure is tried again, unless the query was never accepted."""
    last_failure = ""
    while True:
        try:
            watcher.poll(prometheus)
            wait, failure = watcher.read_until + watcher.step + LAG_SECONDS - time.time(), ""
        except (OSError, HTTPException, ValueError) as error:
            if isinstance(error, RefusedQueryError) and not watcher.read_until:
                raise InputError(f"Prometheus refuses the query. {error}") from None
            wait, failure, watcher.up = RETRY_SECONDS, str(error), False
        if failure != last_failure:
            log.warning("%s: %s", prometheus.url, failure or "it answers again.")
        last_failure = failure
        time.sleep(min(max(wait, 0.1), watcher.step))
