"""`seqserve info`."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from ..core.console import results
from ..kinds import describe_signature, kind_of
from ..runtime import kernels
from ..runtime import session as runtime
from ..runtime.bundle import Bundle, GraphEntry, versions
from ..served import choose_versions, find_served, open_served
from .flags import AsJson

OptionalModel = Annotated[Path | None, Argument(metavar="[MODELS/NAME]")]
MOST_SCORES = 4  # of a graph, for a person
RULES = {
    "newest": "until a newer one passes its checks",
    "promoted": "which was promoted; newer ones wait for `seqserve promote`",
}


def info(model: OptionalModel = None, as_json: AsJson = False) -> None:
    """Show the CPU, kernels and providers in use, or check a model and show what it takes."""
    if bundle := open_served(model) if model else None:
        bundle.verify()
    if as_json:
        print(json.dumps(bundle_record(bundle) if bundle else machine_record()))
        return
    for name, fact in (describe_bundle(bundle) if bundle else describe_machine()).items():
        results.print(f"{name:<13} {fact}")


def cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    return found[1] if found else platform.machine()


def machine_record() -> dict[str, Any]:
    supported = list(kernels.supported_isas())
    return {
        "seqserve": version("seqserve"),
        "python": platform.python_version(),
        "cpu": cpu_name(),
        "cores": runtime.available_cpus(),
        "kernels": kernels.active_isa() if supported else None,
        "supported_kernels": supported,
        "runtime": list(runtime.installed_runtimes()),
        "providers": list(runtime.providers()),
    }


def describe_machine() -> dict[str, object]:
    found = machine_record()
    facts: dict[str, object] = {
        "seqserve": found["seqserve"],
        "python": found["python"],
        "cpu": f"{found['cpu']}, {found['cores']} core(s) usable",
        "kernels": f"{found['kernels']} (this CPU runs {', '.join(found['supported_kernels'])})"
        if found["kernels"]
        else "not loaded, so models run on the slower portable graph",
        "runtime": ", ".join(found["runtime"]),
        "providers": ", ".join(found["providers"]),
    }
    if len(found["runtime"]) > 1:
        facts["clash"] = (
            "these packages overwrite each other's files; uninstall both, then install one"
        )
    return facts


def bundle_record(bundle: Bundle) -> dict[str, Any]:
    """Gathers the manifest, and which of the model's versions are served."""
    kind, model = kind_of(bundle), bundle.folder.parent
    return {
        "name": bundle.name,
        "version": bundle.version,
        "versions": versions(model),
        "route": f"/{kind.route.name}",
        "routes": [f"/{name}" for name in kind.routes],
        "field": kind.task.field,
        **release_record(model),
        **bundle.manifest.model_dump(mode="json"),
    }


def release_record(model: Path) -> dict[str, Any]:
    choice = choose_versions(model)
    return {"served": find_served(model, choice), **choice.summary()}


def describe_bundle(bundle: Bundle) -> dict[str, object]:
    manifest, known = bundle.manifest, ", ".join(versions(bundle.folder.parent))
    facts: dict[str, object] = {"model": f"{bundle.name}, version {bundle.version} of {known}"}
    facts |= describe_release(release_record(bundle.folder.parent))
    facts["task"] = f"{manifest.task} ({manifest.kind})"
    facts |= describe_signature(bundle)
    facts["made"] = f"{manifest.created} by {manifest.producer}, format {manifest.format_version}"
    if source := manifest.source:
        facts["source"] = "@".join(filter(None, (source["name"], source.get("revision"))))
    facts |= {
        f"{each.device} {each.precision}": describe_graph(bundle, each) for each in manifest.graphs
    }
    facts["default"] = f"{manifest.precision} on a CPU: {manifest.precision_reason}"
    facts["files"] = f"{len(manifest.checksums)}, and each matches its checksum"
    return facts


def describe_release(release: dict[str, Any]) -> dict[str, str]:
    if release["served"] is None:
        return {}
    facts = {"served": f"version {release['served']}, {RULES[release['chosen']]}"}
    if canary := release["canary"]:
        facts["canary"] = f"version {canary['version']}, for {canary['share'] * 100:g}% of requests"
    return facts | {
        f"version {each['version']}": f"held back: {each['reason']}" for each in release["held"]
    }


def describe_graph(bundle: Bundle, graph: GraphEntry) -> str:
    size = sum((bundle.folder / name).stat().st_size for name in graph.files)
    scores = {name: value for name, value in (graph.scores or {}).items() if type(value) is float}
    parts = [f"{size / 1e6:.2f} MB", f"within {graph.error:.1e} of torch"]
    return ", ".join(
        parts + [f"{name} {value:.4g}" for name, value in scores.items()][:MOST_SCORES]
    )
