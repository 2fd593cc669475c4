"""What `serve` shows a person once it is up."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def show_banner(fields: dict[str, Any], models: list[dict[str, Any]]) -> None:
    """The models, then where to reach them. `fields` are those of the log's line."""
    console = Console(stderr=True, highlight=False, markup=False)
    table = Table("Model", "Version", "Route", "Takes", "Runs on", box=None, pad_edge=False)
    for model in models:
        runs = f"{model['device']}, {model['precision']}"
        runs += "" if model["loaded"] else ", from first use"
        cells = (model["name"], model["version"], model["route"], model["field"], runs)
        table.add_row(*map(Text, cells))
    if models:
        console.print(table, "")
    grpc = f", and gRPC on port {fields['grpc_port']}" if "grpc_port" in fields else ""
    console.print(f"Serving at {fields['url']}{grpc}", style="bold")
    workers = f"{fields['workers']} worker(s)"
    console.print(f"Open it to try the models, or /docs for the API. {workers}; Ctrl-C stops.")
