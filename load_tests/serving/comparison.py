"""seqserve beside its peers. Servers take turns, and only the one being timed is awake."""

from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

from seqserve.core.console import progress
from seqserve.runtime.session import available_cpus

from . import processes
from .closed_loop import Throughput, wrk
from .defaults import Subject, same_answers
from .fixed_rate import Load
from .peers.stock import Setup
from .processes import Running

OURS = "seqserve"
PEERS = ("FastAPI", "mosec", "LitServe")
CONNECTIONS = 64
RATE_SHARES = (0.5, 1.0, 1.5)  # of the best peer's closed-loop rate


@dataclass(frozen=True)
class Scenario:
    name: str
    items: int
    connections: int

    def run(self, server: Running, subject: Subject) -> Throughput:
        with server.resumed() as port:
            return wrk(port, subject.route, subject.body(self.items), self.connections)

    def merit(self, result: Throughput) -> float:
        """Requests a second; for a lone request, at its median latency."""
        return 1000 / result.p50 if self.connections == 1 else result.rate


ONE = Scenario("1 sequence a request", 1, CONNECTIONS)
MANY = Scenario("32 sequences a request", 32, 8)  # more would queue past the end of a turn
LONE = Scenario("a lone request", 1, 1)

Field = dict[str, dict[str, Running]]  # by server, then by settings


def peer_settings(cores: int) -> dict[str, list[dict[str, int]]]:
    return {
        "FastAPI": [{"workers": 1}, {"workers": cores}, {"workers": cores, "batch": 32}],
        "mosec": [
            {"workers": 1},
            {"workers": cores + 1},
            {"workers": cores, "batch": 8},
            {"workers": cores, "batch": 32},
        ],
        "LitServe": [{"workers": 1}, {"workers": cores, "fronts": cores, "batch": 16}],
    }


def start_all(
    stack: ExitStack, subject: Subject, model: Path, stock: Setup, peers: Collection[str]
) -> Field:
    """Every server at every setting, with its answers checked, and suspended."""
    cores, first = available_cpus(), subject.body(1)
    ours = partial(processes.seqserve, model, "--workers", first=first, route=subject.route)
    starts = {(OURS, f"workers={workers}"): ours(workers) for workers in (1, cores)}
    for name, choices in peer_settings(cores).items():
        for choice in choices if name in peers else ():
            label = ", ".join(f"{key}={value}" for key, value in choice.items())
            starts[name, label] = processes.peer(name, replace(stock, **choice), first)
    field: Field = {}
    expected = None
    for (name, label), start in starts.items():
        server = field.setdefault(name, {})[label] = stack.enter_context(start)
        reply = server.ask(subject.body(32))
        if not same_answers(expected := expected or reply, reply):
            raise RuntimeError(f"{name} does not give the answers of {OURS}.")
        server.suspend()
    return field


def best_settings(field: Field, subject: Subject, scenario: Scenario) -> dict[str, str]:
    merits = {
        name: {
            label: scenario.merit(scenario.run(each, subject)) for label, each in servers.items()
        }
        for name, servers in field.items()
    }
    for name, found in merits.items():
        tried = "; ".join(f"{label}: {merit:,.0f}/s" for label, merit in found.items())
        progress.print(f"{scenario.name}, {name}. {tried}")
    return {name: max(found, key=found.__getitem__) for name, found in merits.items()}


def race(
    servers: dict[str, Running], subject: Subject, scenario: Scenario, rounds: int
) -> dict[str, Any]:
    """`ratio` is of the medians over the rounds: our speed over that of the best other."""
    turns = [
        {name: scenario.run(server, subject) for name, server in servers.items()}
        for _ in range(rounds)
    ]
    typical = {
        name: Throughput(*map(median, zip(*(astuple(turn[name]) for turn in turns), strict=True)))
        for name in servers
    }
    rival = max(servers.keys() - {OURS}, key=lambda name: scenario.merit(typical[name]))
    ratios = [scenario.merit(turn[OURS]) / scenario.merit(turn[rival]) for turn in turns]
    return {
        "servers": {name: asdict(typical[name]) for name in servers},
        "best_peer": rival,
        "ratio": scenario.merit(typical[OURS]) / scenario.merit(typical[rival]),
        "ratio_range": [min(ratios), max(ratios)],
    }


def at_fixed_rates(servers: dict[str, Running], subject: Subject, top: float) -> dict[str, Any]:
    """Latencies in ms. A server stops at the first rate that it cannot keep up with."""
    curves: dict[str, list[dict[str, float]]] = {name: [] for name in servers}
    able = list(servers)
    for share in RATE_SHARES:
        rate = round(share * top, -1)
        for name in able.copy():
            with servers[name].resumed() as port:
                outcomes = Load(port, subject.body(1), 256, route=subject.route).run(rate, 1)
            if outcomes.answered_in_time < 0.95 * rate:
                able.remove(name)
            else:
                curves[name].append(
                    {"rate": rate, **{f"p{p}": outcomes.ms(p) for p in (50, 95, 99)}}
                )
    return curves


def compare(
    subject: Subject, model: Path, stock: Setup, peers: Collection[str], rounds: int
) -> dict[str, Any]:
    progress.print(f"The peers run {Path(stock.graph).name} in batches of up to {stock.piece}")
    with ExitStack() as stack:
        field = start_all(stack, subject, model, stock, peers)
        chosen = {each: best_settings(field, subject, each) for each in (ONE, MANY)}
        # Alone, a request is quickest with one worker and no batching. seqserve keeps its default.
        chosen[LONE] = dict.fromkeys(field, "workers=1") | {OURS: [*field[OURS]][-1]}
        picks = {each: {n: field[n][label] for n, label in chosen[each].items()} for each in chosen}
        races: dict[str, dict[str, Any]] = {
            each.name: race(picks[each], subject, each, rounds) | {"settings": chosen[each]}
            for each in chosen
        }
        first = races[ONE.name]
        top = first["servers"][first["best_peer"]]["rate"]
        return {
            "peer_graph": Path(stock.graph).name,
            "closed_loop": races,
            "fixed_rate": at_fixed_rates(picks[ONE], subject, top),
        }
