"""What a smaller model gained and lost, measured on the graphs that are served."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from seqserve.encoder.classify.holdout import LabelledHoldout
from seqserve.model import Model, load
from seqserve.runtime.bundle import Bundle
from seqserve.runtime.session import find_graph

TIMED_TOKENS = 4000
TURNS = 5


def milliseconds(models: Sequence[Model], items: Sequence[object]) -> list[float]:
    """Each model's CPU time for one item, from raw item to answer. The models take turns."""
    tokens = np.cumsum([rows.width for rows in models[0].task.first_rows(items)])
    items = items[: int(np.searchsorted(tokens, TIMED_TOKENS)) + 1]

    def turn(model: Model) -> float:
        start = time.thread_time()
        model.ask(model.task.route, items)
        return 1e3 * (time.thread_time() - start) / len(items)

    turns = [[turn(model) for model in models] for _ in range(TURNS)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def megabytes(bundle: Bundle) -> float:
    files = find_graph(bundle, "cpu", "auto").files
    return sum((bundle.folder / name).stat().st_size for name in files) / 1e6


def compare(before: Bundle, after: Bundle, holdout: LabelledHoldout | None) -> str:
    """A table, from each bundle's default CPU graph on one thread."""
    bundles = before, after
    models = [load(each.folder, device="cpu", threads=1) for each in bundles]
    encoders = [each.manifest.architecture["config"]["encoder"] for each in bundles]
    rows = [["", "before", "after", ""]]
    for name in ("layers", "width", "heads", "ff_width"):
        rows.append([name, *(str(encoder[name]) for encoder in encoders), ""])
    rows.append(["precision", *(model.session.precision for model in models), ""])
    old, new = map(megabytes, bundles)
    rows.append(["MB", f"{old:.3g}", f"{new:.3g}", f"{new / old:.0%} of the size"])
    old, new = milliseconds(models, holdout.spread(256) if holdout else models[0].task.probes())
    rows.append(["ms an item", f"{old:.3g}", f"{new:.3g}", f"{old / new:.2f} times as fast"])
    if holdout:
        for name in ("accuracy", "macro_f1"):
            old, new = (holdout.score(model)[name] for model in models)
            rows.append([name, f"{old:.4f}", f"{new:.4f}", f"{100 * (new - old):+.2f} points"])
        same = np.equal(*(holdout.outcome(model).predicted for model in models)).mean()
        rows.append(["same label", "", f"{same:.4f}", f"of {len(holdout.items):,} items"])
    return "\n".join("{:<12}{:>10}{:>10}   {}".format(*row).rstrip() for row in rows)
