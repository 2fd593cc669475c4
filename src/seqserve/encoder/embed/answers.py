"""Vectors as an array, as JSON and as the columns of a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...routes.answers import Answer, AnswerGroup
from ...routes.route import AnswerSchema


class Embedding(AnswerSchema):
    vector: list[float]


@dataclass(slots=True)
class Embeddings(AnswerGroup):
    item_places: Array
    vectors: Array  # float32 [items, width]
    tokens: int  # that the model read for them all

    @property
    def places(self) -> Array:
        return self.item_places

    def records(self, part: slice) -> list[Answer]:
        return [{"vector": vector} for vector in self.vectors[part].tolist()]

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        """A column for each number, which every format and every library can take."""
        columns = np.ascontiguousarray(self.vectors.T)
        return 1, {f"vector_{index}": column for index, column in enumerate(columns)}
