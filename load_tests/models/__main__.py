"""Times whole models on one thread, beside PyTorch, stock ONNX Runtime and OpenVINO."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from seqserve.runtime import kernels

from ..hardware import cpu_name, hold_peers

Results = dict[str, dict[str, Any]]


def show(results: Results) -> None:
    table = Table(
        "Workload", "ms", "Speed-up", "Of peak", "2 threads", "MB", "Each peer at its best"
    )
    for name, found in results.items():
        peers = (f"{peer} {x['ms']:.3g} ms ({x['recipe']})" for peer, x in found["peers"].items())
        table.add_row(
            name,
            f"{found['ms']:.3g}",
            f"{found['speedup']:.2f}" if found["peers"] else "",
            f"{found['share_of_peak']:.0%}",
            *(
                f"{found[key]:.2f}" if key in found else ""
                for key in ("two_thread_gain", "mb_above_idle")
            ),
            "\n".join(peers),
        )
    console = Console(highlight=False)
    console.print(table)
    int8, fp32 = (max(x["peak_gmacs"][key] for x in results.values()) for key in ("int8", "fp32"))
    console.print(f"One core's peak: {int8:.0f} (INT8) and {fp32:.0f} (fp32) G multiply-adds/s.")
    for name, found in results.items():
        if growth := found.get("time_for_ten_times_the_steps"):
            console.print(f"{name}: ten times the steps take {growth:.1f} times as long.")


def draw(results: Results, path: Path) -> None:
    compared = {name: found for name, found in results.items() if found["peers"]}
    rows = -(-len(compared) // 2)
    figure = Figure(figsize=(9, 1.7 * rows), layout="constrained")
    for place, (name, found) in enumerate(compared.items(), 1):
        panel = figure.add_subplot(rows, 2, place)
        times = {"seqserve": found["ms"]} | {peer: x["ms"] for peer, x in found["peers"].items()}
        colours = ["#0072b2", *["#999999"] * len(found["peers"])]
        bars = panel.barh(list(times), list(times.values()), color=colours)
        panel.bar_label(
            bars, fmt=lambda ms: f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.3g} ms", padding=3
        )
        panel.set(title=f"{name}: {found['speedup']:.1f} times the best peer", xticks=[])
        panel.margins(x=0.35)
        panel.invert_yaxis()
    figure.savefig(path, dpi=90)


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help="By default, all.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    seconds: Annotated[float, typer.Option(help="Of final timing, for each workload.")] = 4,
    files: Annotated[Path | None, typer.Option(help="Keep the exported models here.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw the times in this image.")] = None,
) -> None:
    """Times whole models on one thread, beside PyTorch, stock ONNX Runtime and OpenVINO."""
    if not kernels.library_path():
        sys.exit("The native kernels did not load: reinstall seqserve.")
    print(f"{cpu_name()}, kernels on {kernels.active_isa()}; {hold_peers()}.", file=sys.stderr)
    from .comparison import compare  # a peer reads the CPU's features when it is imported
    from .peers import installed, openvino
    from .workloads import WORKLOADS

    if unknown := set(workloads or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{min(unknown)} is not one of: {', '.join(WORKLOADS)}")
    if openvino not in installed():
        print("OpenVINO is left out: `pip install --group bench` adds it.", file=sys.stderr)
    results: Results = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in workloads or WORKLOADS:
            print(f"Timing {name}", file=sys.stderr)
            results[name] = compare(name, files or Path(folder), seconds)
    if chart:
        draw(results, chart)
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        show(results)


if __name__ == "__main__":
    typer.run(main)
