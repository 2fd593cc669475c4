"""What a checkpoint's outputs mean: classes, several labels, or a number."""

from collections import Counter

from seqserve.core.errors import InputError

from .checkpoint import Checkpoint

SINGLE, MULTIPLE = "single_label_classification", "multi_label_classification"
THRESHOLD = 0.5  # of every label, as a checkpoint states none


def read_labels(checkpoint: Checkpoint, outputs: int) -> tuple[str, ...]:
    """A name that two classes share gets their numbers: ImageNet has two called "crane"."""
    given = checkpoint.config.get("id2label", {})
    names = [str(given.get(str(index), f"LABEL_{index}")) for index in range(outputs)]
    uses = Counter(names)
    return tuple(
        f"{name} ({index})" if uses[name] > 1 else name for index, name in enumerate(names)
    )


def read_thresholds(checkpoint: Checkpoint, outputs: int) -> tuple[float, ...]:
    """Empty unless it is a multi-label model."""
    return (THRESHOLD,) * outputs if checkpoint.config.get("problem_type") == MULTIPLE else ()


def is_regressor(checkpoint: Checkpoint, outputs: int) -> bool:
    checkpoint.require("problem_type", None, SINGLE, MULTIPLE, "regression")
    problem = checkpoint.config.get("problem_type")
    if problem == "regression" and outputs > 1:
        raise InputError(
            f"{checkpoint.name} has problem_type='regression' with {outputs} outputs. "
            "Only one is supported."
        )
    return outputs == 1 and problem != MULTIPLE
