"""What the record costs, how fresh its scores stay, and the client beside a loaded model."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

import seqserve

from .serving import processes
from .serving.closed_loop import wrk
from .serving.defaults import CLASSIFIER, DATES, FORECASTER, MONTHS, Subject, monthly

CONNECTIONS = 32
TURN_SECONDS = 2
HORIZON = 100  # so that 100,000 series make 10 million pairs


def measure_cost(subject: Subject, model: Path, record: str, rounds: int) -> str:
    """Loads one worker with and without a record, in turns, with requests of one item.

    The writer may find a spare core, so it also gives the CPU time of all of the worker's threads.
    """
    body, turns = subject.body(1), dict[bool, list[tuple[float, float]]]()
    with ExitStack() as stack:
        start = partial(processes.seqserve, model, "--workers", 1, first=body, route=subject.route)
        servers = {False: start(), True: start("--record", record)}
        running = {records: stack.enter_context(each) for records, each in servers.items()}
        for _ in range(rounds):
            for records, server in running.items():
                before = server.count_cpu_seconds()
                rate = wrk(server.port, subject.route, body, CONNECTIONS, TURN_SECONDS).rate
                time.sleep(0.6)  # for its last write
                spent = server.count_cpu_seconds() - before
                turns.setdefault(records, []).append((rate, 1e6 * spent / rate / TURN_SECONDS))
    (plain, cpu), (recorded, more) = (np.median(turns[records], 0) for records in (False, True))
    return (
        f"{subject.name}: {plain:,.0f} requests a second, {recorded:,.0f} recorded "
        f"({recorded / plain - 1:+.1%}); {cpu:.0f} and {more:.0f} µs of CPU for each"
    )


def make_series(count: int) -> pd.DataFrame:
    dates = np.tile(np.array(DATES, "M8[us]"), count)
    ids = np.arange(count).repeat(MONTHS)
    return pd.DataFrame({"id": ids, "date": dates, "value": monthly(count).ravel()})


def time_call(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure_client(model: Path, table: pd.DataFrame) -> str:
    with processes.seqserve(model, first=FORECASTER.body(1), route=FORECASTER.route) as server:
        both = seqserve.load(model), seqserve.connect(f"http://127.0.0.1:{server.port}", model.name)
        turns = [[time_call(partial(each.predict, table)) for each in both] for _ in range(2)]
    pd.testing.assert_frame_equal(turns[0][0][1], turns[0][1][1], check_exact=True)
    local, served = (min(seconds for seconds, _ in own) for own in zip(*turns, strict=True))
    return (
        f"the same table: loaded {local:.2f} s, client {served:.2f} s ({served / local:.2f} times)"
    )


def measure_freshness(model: Path, table: pd.DataFrame, record: str) -> str:
    """Fills a record, and then times a correction from its request to the live scores."""
    first = FORECASTER.body(1)
    with processes.seqserve(model, "--record", record, first=first, route="/forecast") as server:
        connect = partial(seqserve.connect, f"http://127.0.0.1:{server.port}", model.name)
        forecasts = connect().predict(table, horizon=HORIZON)
        actuals = forecasts[["id", "time"]].assign(actual=forecasts.point + 1)

        def wait_for(is_shown: Callable[[dict[str, Any]], bool]) -> None:
            deadline = time.monotonic() + 60
            while not is_shown(connect().details["live"].get("1", {})):
                if time.monotonic() > deadline:
                    raise TimeoutError("The live scores did not follow within a minute.")
                time.sleep(0.05)

        storing, _ = time_call(partial(connect().feedback, actuals))
        lag, _ = time_call(partial(wait_for, lambda live: live.get("pairs", 0) >= len(actuals)))
        wrong, start = actuals.sample(1000, random_state=0), time.perf_counter()
        connect().feedback(wrong.assign(actual=wrong.actual + len(actuals)))
        wait_for(lambda live: live["mae"] > 1000)
    return (
        f"{len(actuals):,} actuals stored in {storing:.1f} s, and all scored {lag:.1f} s later; "
        f"1,000 corrections showed after {time.perf_counter() - start:.1f} s"
    )


def main(
    parts: Annotated[list[str] | None, typer.Argument(help="cost, client or freshness.")] = None,
    series: int = 100_000,
    rounds: int = 5,
    classifier: Annotated[
        Path | None, typer.Option(help="Of one channel, or one is trained.")
    ] = None,
    forecaster: Annotated[Path | None, typer.Option(help="Monthly, or one is trained.")] = None,
    record: Annotated[str | None, typer.Option(help="An empty PostgreSQL database.")] = None,
) -> None:
    """Measure the record, on SQLite unless a URL is given, and the client. `cost` needs wrk."""
    warnings.simplefilter("ignore")
    parts, models = parts or ["cost", "client", "freshness"], Path("build/serving/models")
    forecaster = forecaster or FORECASTER.trained(models, epochs=1)
    with TemporaryDirectory() as folder:
        if "cost" in parts:
            classifier = classifier or CLASSIFIER.trained(models, epochs=1)
            for subject, model in ((CLASSIFIER, classifier), (FORECASTER, forecaster)):
                print(
                    measure_cost(subject, model, record or f"{folder}/cost.db", rounds), flush=True
                )
        if "client" in parts:
            print(
                f"{series:,} series,", measure_client(forecaster, make_series(series)), flush=True
            )
        if "freshness" in parts:
            print(measure_freshness(forecaster, make_series(series), record or f"{folder}/full.db"))


if __name__ == "__main__":
    typer.run(main)
