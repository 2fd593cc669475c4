"""A multi-label model's section: each label's threshold and scores."""

from typing import Any

from seqserve.encoder.classify.set_scores import LabelSetHoldout
from seqserve.model import Model


def set_section(holdout: LabelSetHoldout, model: Model) -> dict[str, Any]:
    outcome = holdout.before_refit or holdout.outcome(model)
    columns = outcome.labels, model.task.contract.thresholds, outcome.truth.sum(0)
    return {
        "refit": holdout.before_refit is not None,
        "scores": outcome.scores(),
        "rows": list(zip(*columns, *outcome.by_label(), strict=False)),  # the model's own labels
    }
