"""`seqserve info`."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument

from ..data.console import results
from ..data.errors import brief
from ..runtime import kernels
from ..runtime import session as runtime
from ..runtime.bundle import Bundle, open_bundle, versions
from ..runtime.manifest import GraphEntry


def info(model: Annotated[Path | None, Argument(metavar="[MODELS/NAME]")] = None) -> None:
    """Show the CPU, kernels and providers in use, or check a bundle and show its contents."""
    facts = describe_bundle(open_bundle(model)) if model else describe_machine()
    for name, fact in facts.items():
        results.print(f"{name:<13} {fact}")


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    return found[1] if found else platform.machine()


def describe_machine() -> dict[str, object]:
    supported = ", ".join(kernels.supported_isas())
    packages = runtime.installed_runtimes()
    facts: dict[str, object] = {
        "seqserve": version("seqserve"),
        "python": platform.python_version(),
        "cpu": f"{cpu_name()}, {runtime.available_cpus()} core(s) usable",
        "kernels": f"{kernels.active_isa()} (this CPU runs {supported})"
        if supported
        else "not loaded, so models run on the slower portable graph",
        "runtime": ", ".join(packages),
        "providers": ", ".join(runtime.providers()),
    }
    if len(packages) > 1:
        facts["clash"] = (
            "these packages overwrite each other's files; uninstall both, then install one"
        )
    return facts


def describe_bundle(bundle: Bundle) -> dict[str, object]:
    bundle.verify()
    manifest, known = bundle.manifest, ", ".join(versions(bundle.folder.parent))
    facts: dict[str, object] = {
        "model": f"{bundle.name}, version {bundle.version} of {known}",
        "task": f"{manifest.task} ({manifest.kind})",
        "made": f"{manifest.created} by {manifest.producer}, format {manifest.format_version}",
    }
    if source := manifest.source:
        facts["source"] = "@".join(filter(None, (source["name"], source.get("revision"))))
    facts |= {name: brief(value) for name, value in manifest.contract.items()}
    facts |= {
        f"{each.device} {each.precision}": describe_graph(bundle, each) for each in manifest.graphs
    }
    facts["default"] = f"{manifest.precision} on a CPU: {manifest.precision_reason}"
    facts["files"] = f"{len(manifest.checksums)}, and each matches its checksum"
    return facts


def describe_graph(bundle: Bundle, graph: GraphEntry) -> str:
    size = sum((bundle.folder / name).stat().st_size for name in graph.files)
    scores = {name: value for name, value in (graph.scores or {}).items() if type(value) is float}
    parts = [f"{size / 1e6:.2f} MB", f"within {graph.error:.1e} of torch"]
    return ", ".join(parts + [f"{name} {value:.4g}" for name, value in scores.items()])
