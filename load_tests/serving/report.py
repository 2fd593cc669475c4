"""The comparison as Markdown tables and a chart."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .comparison import LONE, OURS

COLOURS = {OURS: "#0072b2", "FastAPI": "#e69f00", "mosec": "#009e73", "LitServe": "#cc79a7"}


def race_table(title: str, race: dict[str, Any]) -> str:
    (low, high), settings = race["ratio_range"], race.get("settings", {})
    rows = (
        f"| {name} | {settings.get(name, '')} | {row['rate']:,.0f} "
        f"| {row['p50']:.2f} | {row['p99']:.2f} |\n"
        for name, row in race["servers"].items()
    )
    return (
        f"{title}: {race['ratio']:.2f} times as fast as {race['best_peer']} "
        f"(single rounds: {low:.2f} to {high:.2f})\n\n"
        f"| Server | Settings | Requests/s | p50 ms | p99 ms |\n|---|---|--:|--:|--:|\n"
    ) + "".join(rows)


def tables(subject: str, found: dict[str, Any]) -> str:
    lines = [race_table(f"{subject}, {name}", race) for name, race in found["closed_loop"].items()]
    lines += ["| Server | Fixed rate | p50 ms | p95 ms | p99 ms |\n|---|--:|--:|--:|--:|"]
    for name, curve in found["fixed_rate"].items():
        row = "| {} | {rate:,.0f} | {p50:.2f} | {p95:.2f} | {p99:.2f} |"
        lines += [row.format(name, **point) for point in curve]
    return "\n".join(lines) + "\n"


def draw(found: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    *panels, curves = figure.subplots(2, 2).flat
    for panel, (scenario, race) in zip(panels, found["closed_loop"].items(), strict=True):
        lone, servers = scenario == LONE.name, race["servers"]
        values = [row["p50" if lone else "rate"] for row in servers.values()]
        bars = panel.barh(list(servers), values, color=[COLOURS[name] for name in servers])
        panel.bar_label(bars, fmt="{:.2f}" if lone else "{:,.0f}", padding=3)
        panel.set(title=scenario.capitalize(), xlabel="median ms" if lone else "requests/s")
        panel.margins(x=0.15)
        panel.invert_yaxis()
    for name, curve in found["fixed_rate"].items():
        rates = [point["rate"] for point in curve]
        for key, style, label in (("p50", "o-", name), ("p99", ".:", None)):
            times = [point[key] for point in curve]
            curves.plot(rates, times, style, color=COLOURS[name], label=label if curve else None)
    curves.set(title="Fixed rate: p50, and p99 dotted", xlabel="requests/s", ylabel="ms")
    curves.set_yscale("log")
    curves.legend(fontsize="small")
    figure.savefig(path, dpi=90)
