"""seqserve beside its peers. Servers take turns, and only the one being timed is awake."""

from contextlib import ExitStack
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from statistics import median
from typing import Any

from msgspec.structs import replace

from seqserve.data.console import progress
from seqserve.runtime.session import available_cpus

from . import processes, subjects
from .closed_loop import Throughput, wrk
from .fixed_rate import Load
from .processes import Running

OURS = "seqserve"
CONNECTIONS = 64
RATE_SHARES = (0.25, 0.5, 0.75, 1.0, 1.25)  # of the best peer's closed-loop rate


@dataclass(frozen=True)
class Scenario:
    name: str
    items: int
    connections: int

    def run(self, server: Running) -> Throughput:
        with server.resumed() as port:
            return wrk(port, subjects.body(self.items), self.connections)

    def merit(self, result: Throughput) -> float:
        """Requests a second; for a lone request, at its median latency."""
        return 1000 / result.p50 if self.connections == 1 else result.rate


ONE = Scenario("1 sequence a request", 1, CONNECTIONS)
MANY = Scenario("32 sequences a request", 32, CONNECTIONS)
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


def start_all(stack: ExitStack, folder: Path) -> Field:
    """Every server at every setting, with its answers checked, and suspended."""
    stock = subjects.fastest_stock(subjects.export(folder / "models"), folder)
    progress.print(f"The peers run {Path(stock.graph).name} in batches of up to {stock.piece}")
    cores = available_cpus()
    starts = {
        (OURS, f"workers={workers}"): processes.seqserve(folder / "models", "--workers", workers)
        for workers in (1, cores)
    }
    for name, choices in peer_settings(cores).items():
        for choice in choices:
            label = ", ".join(f"{key}={value}" for key, value in choice.items())
            starts[name, label] = processes.peer(name, replace(stock, **choice))
    field: Field = {}
    for (name, label), start in starts.items():
        server = field.setdefault(name, {})[label] = stack.enter_context(start)
        # Stock INT8 strays from fp32 on some CPUs, so each side has a stock graph to agree with.
        twin = (
            replace(stock, graph=stock.graph.replace("-int8", "-fp32")) if name == OURS else stock
        )
        if subjects.difference(server.ask(subjects.body(32)), twin) > 0.02:
            raise RuntimeError(f"{name} does not give the answers of {Path(twin.graph).name}.")
        server.suspend()
    return field


def best_settings(field: Field, scenario: Scenario, tries: int) -> dict[str, str]:
    merits = {name: dict.fromkeys(servers, 0.0) for name, servers in field.items()}
    for _ in range(tries):
        for name, servers in field.items():
            for label, server in servers.items():
                merits[name][label] += scenario.merit(scenario.run(server)) / tries
    for name, found in merits.items():
        tried = "; ".join(f"{label}: {merit:,.0f}/s" for label, merit in found.items())
        progress.print(f"{scenario.name}, {name}. {tried}")
    return {name: max(found, key=found.__getitem__) for name, found in merits.items()}


def race(field: Field, scenario: Scenario, chosen: dict[str, str], rounds: int) -> dict[str, Any]:
    turns = [
        {name: scenario.run(field[name][chosen[name]]) for name in field} for _ in range(rounds)
    ]
    typical = {
        name: Throughput(*map(median, zip(*(astuple(turn[name]) for turn in turns), strict=True)))
        for name in field
    }
    rival = max(field.keys() - {OURS}, key=lambda name: scenario.merit(typical[name]))
    ratios = [scenario.merit(turn[OURS]) / scenario.merit(turn[rival]) for turn in turns]
    ratios = sorted(1 / ratio if scenario is LONE else ratio for ratio in ratios)
    return {
        "servers": {name: {"settings": chosen[name], **asdict(typical[name])} for name in field},
        "best_peer": rival,
        "ratio": median(ratios),
        "ratio_range": [ratios[0], ratios[-1]],
    }


def at_fixed_rates(field: Field, chosen: dict[str, str], top_rate: float) -> dict[str, Any]:
    """Latencies in ms. A server stops at the first rate that it cannot keep up with."""
    curves: dict[str, list[dict[str, float]]] = {name: [] for name in field}
    able = list(field)
    for share in RATE_SHARES:
        rate = round(share * top_rate, -2)
        for name in able.copy():
            with field[name][chosen[name]].resumed() as port:
                outcomes = Load(port, subjects.body(1), 256).run(rate, 1.5)
            if outcomes.answered_in_time < 0.95 * rate * 1.5:
                able.remove(name)
            else:
                curves[name].append(
                    {"rate": rate, **{f"p{p}": outcomes.ms(p) for p in (50, 95, 99)}}
                )
    return curves


def compare(folder: Path, rounds: int) -> dict[str, Any]:
    with ExitStack() as stack:
        field = start_all(stack, folder)
        chosen = {each: best_settings(field, each, 1 + rounds // 5) for each in (ONE, MANY)}
        # A peer may change its settings for a lone request. seqserve keeps those of the load.
        unbatched = {
            name: {label: server for label, server in servers.items() if "batch" not in label}
            for name, servers in field.items()
            if name != OURS
        }
        chosen[LONE] = best_settings(unbatched, LONE, 1) | {OURS: chosen[ONE][OURS]}
        races = {each.name: race(field, each, chosen[each], rounds) for each in chosen}
        first = races[ONE.name]
        top_rate = first["servers"][first["best_peer"]]["rate"]
        return {"closed_loop": races, "fixed_rate": at_fixed_rates(field, chosen[ONE], top_rate)}
