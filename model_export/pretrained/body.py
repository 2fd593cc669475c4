"""What each family of text checkpoints is read into."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Body:
    """Settings are fields of a `TextConfig`, and weights have a `TextClassifier`'s names."""

    settings: dict[str, Any]
    weights: dict[str, Tensor]
    head_settings: dict[str, Any]  # these two mean something only for a sequence classifier
    head_weights: dict[str, Tensor]
