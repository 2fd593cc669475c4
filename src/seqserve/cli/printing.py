"""What the commands print for a person: tables of scores, and the facts of `info`."""

import platform
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.console import align_columns, format_score
from ..kinds import describe_signature, kind_of
from ..runtime import kernels
from ..runtime import session as runtime
from ..runtime.bundle import Bundle, GraphEntry, versions
from ..served import choose_versions, find_served
from ..task import Scores

SHOWN_ROWS = 12  # of a table of scores; `--json` has them all
MATRIX_CLASSES = 12  # with more, the commonest mistakes are listed instead
NAME_LENGTH = 40
MOST_SCORES = 4  # of a graph, for a person
RULES = {
    "newest": "until a newer one passes its checks",
    "promoted": "which was promoted; newer ones wait for `seqserve promote`",
}


# Scores


def describe_scores(scores: Scores) -> str:
    """Lays out a row for each score and a column for each baseline, then the other facts."""
    columns = {"model": scores, **scores["baselines"]}
    names = [name for name, value in scores.items() if value is None or type(value) is float]
    cells = {
        name: [format_score(column[name]) if name in column else "" for column in columns.values()]
        for name in names
    }
    lines = align_columns([["", *columns], *([name, *row] for name, row in cells.items())])
    shown = {*names, "baselines", "notes"}
    facts = (f"{name}: {value}" for name, value in scores.items() if name not in shown)
    return "\n".join([*lines, ", ".join(facts), *scores.get("notes", ())])


def describe_details(details: Scores) -> Iterator[str]:
    """Yields a paragraph for each table of details."""
    if records := details.get("by_series"):
        order = np.argsort([-(record["mase"] or 0) for record in records], kind="stable")
        yield list_records(
            "By series:", "The {} of {} series with the highest MASE:", records, order
        )
    if records := details.get("by_version"):
        order = np.arange(len(records))[::-1]
        yield list_records("By version:", "The newest {} of {} versions:", records, order)
    if records := details.get("by_step"):
        order = np.linspace(0, len(records) - 1, SHOWN_ROWS).round().astype(int)
        yield list_records(
            "By step of the horizon:", "{} of the horizon's {} steps:", records, order
        )
    if records := details.get("by_class"):
        order = np.argsort([record["f1"] for record in records], kind="stable")
        yield list_records("By class:", "The {} of {} classes with the lowest F1:", records, order)
    if found := details.get("confusion"):
        yield describe_confusion(list(map(format_cell, found["labels"])), np.array(found["matrix"]))


def list_records(title: str, cut_title: str, records: list[Scores], order: Array) -> str:
    """Lays out all records, or the first of `order` if they are many."""
    if len(records) > SHOWN_ROWS:
        title = cut_title.format(SHOWN_ROWS, f"{len(records):,}")
        records = [records[index] for index in order[:SHOWN_ROWS]]
    rows = ([format_cell(value) for value in record.values()] for record in records)
    return "\n".join([title, *align_columns([list(records[0]), *rows])])


def format_cell(value: object) -> str:
    if value is None or isinstance(value, float):
        return format_score(value)
    return " ".join(str(value).split())[:NAME_LENGTH]


def describe_confusion(labels: list[str], matrix: Array) -> str:
    if len(labels) <= MATRIX_CLASSES:
        title, header = "Confusion matrix, with a row for each true class:", ["", *labels]
        rows = [[label, *map(str, row)] for label, row in zip(labels, matrix, strict=True)]
    else:
        title, header = "The commonest mistakes:", ["actual", "predicted", "items"]
        np.fill_diagonal(matrix, 0)
        commonest = np.argwhere(matrix)[np.argsort(-matrix[matrix > 0], kind="stable")[:SHOWN_ROWS]]
        rows = [
            [labels[true], labels[given], str(matrix[true, given])] for true, given in commonest
        ]
    return "\n".join([title, *align_columns([header, *rows])])


# What `info` says


def gather_machine_facts() -> dict[str, Any]:
    listing = Path("/proc/cpuinfo")
    named = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    supported = list(kernels.supported_isas())
    return {
        "seqserve": version("seqserve"),
        "python": platform.python_version(),
        "cpu": named[1] if named else platform.machine(),
        "cores": runtime.available_cpus(),
        "kernels": kernels.active_isa() if supported else None,
        "supported_kernels": supported,
        "runtime": list(runtime.installed_runtimes()),
        "providers": list(runtime.providers()),
    }


def describe_machine() -> dict[str, object]:
    found = gather_machine_facts()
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


def gather_bundle_facts(bundle: Bundle) -> dict[str, Any]:
    """Gathers the manifest, and which of the model's versions are served."""
    kind, model = kind_of(bundle), bundle.folder.parent
    return {
        "name": bundle.name,
        "version": bundle.version,
        "versions": versions(model),
        "route": f"/{kind.route.name}",
        "routes": [f"/{name}" for name in kind.routes],
        "field": kind.task.field,
        **gather_release_facts(model),
        **bundle.manifest.model_dump(mode="json"),
    }


def gather_release_facts(model: Path) -> dict[str, Any]:
    choice = choose_versions(model)
    return {"served": find_served(model, choice), **choice.summary()}


def describe_bundle(bundle: Bundle) -> dict[str, object]:
    manifest, known = bundle.manifest, ", ".join(versions(bundle.folder.parent))
    facts: dict[str, object] = {"model": f"{bundle.name}, version {bundle.version} of {known}"}
    facts |= describe_release(gather_release_facts(bundle.folder.parent))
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
