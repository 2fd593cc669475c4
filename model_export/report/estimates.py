"""A regressor's section: its answers against the truth, and its worst errors."""

from typing import Any

import numpy as np

from seqserve.encoder.regress.holdout import NumericHoldout
from seqserve.model import Model

from .charts import MOST_POINTS, Chart, Line
from .classes import MISTAKES, show_item


def estimate_section(holdout: NumericHoldout, model: Model) -> dict[str, Any]:
    estimated = holdout.before_refit or holdout.estimated(model)
    truth, values = estimated.truth, estimated.values
    shown = np.argsort(values)[:: -(-len(values) // MOST_POINTS)]
    lines = [
        Line(values[shown], truth[shown], "first dotted scattered", "items"),
        Line(values[shown], values[shown], "guide", "exact"),
    ]
    if estimated.intervals is not None:
        low, high = estimated.intervals[shown].T
        lines += [
            Line(values[shown], low, "second", "interval"),
            Line(values[shown], high, "second"),
        ]
    return {
        "refit": holdout.before_refit is not None,
        "scores": estimated.scores(model.task.contract.target.mean),
        "chart": Chart("True value by answer", "answer", lines),
        "mistakes": [
            {
                "truth": truth[n],
                "answer": values[n],
                "item": show_item(holdout.items[n], model.task),
            }
            for n in np.argsort(-np.abs(values - truth), kind="stable")[:MISTAKES]
        ],
    }
