"""The answers of a multi-label model: each label whose probability reaches its own threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from ...core.arrays import Array, Floats
from ...routes.answers import Answer
from .answers import Predictions
from .segments import Cuts, Segment

JOINER = "|"  # between the labels in a table's cell


@dataclass(slots=True)
class LabelSetPredictions(Predictions):
    """`label` and `confidence` are those of the likeliest label that an item has."""

    thresholds: Floats  # [labels]

    def chosen(self, part: slice | Array = slice(None)) -> Array:
        """bool [items, labels]."""
        return np.asarray((self.probabilities[part] >= self.thresholds) & ~self.blank[part, None])

    def ranked(self, part: slice) -> tuple[list[int], Array]:
        """Where each item's labels start, and all of them end to end, the likeliest first."""
        chosen = self.chosen(part)
        items, classes = np.nonzero(chosen)
        order = np.lexsort((-self.probabilities[part][chosen], items))
        return np.searchsorted(items, np.arange(len(chosen) + 1)).tolist(), classes[order]

    def label_lists(self, part: slice) -> list[list[str]]:
        starts, classes = self.ranked(part)
        names = np.array(self.labels, object)[classes].tolist()
        return list(map(names.__getitem__, map(slice, starts, starts[1:])))

    def confidences(self, part: slice) -> Floats:
        """The probability of each item's first label, or the highest if it has none."""
        shares, chosen = self.probabilities[part], self.chosen(part)
        best = (shares + chosen).argmax(1)
        return np.asarray(shares[np.arange(len(best)), best])

    def records(self, part: slice) -> list[Answer]:
        confidence = self.confidences(part).tolist()
        found = zip(
            Predictions.records(self, part), self.label_lists(part), confidence, strict=True
        )
        return [
            {"labels": names, **record, "label": names[0] if names else None, "confidence": share}
            for record, names, share in found
        ]

    def item_columns(self, items: slice | Array) -> dict[str, Any]:
        from ...io.arrow import texts_at

        columns = Predictions.item_columns(self, items)
        del columns["label"], columns["confidence"]
        chosen = self.chosen(items)
        packed = np.packbits(chosen, 1)
        _, firsts, codes = np.unique(packed, return_index=True, return_inverse=True, axis=0)
        names = np.array(self.labels, object)
        cells = [JOINER.join(names[chosen[first]]) for first in firsts]
        return {"labels": texts_at(cells, codes), **columns}

    def counted(self) -> Array:
        return np.nonzero(self.chosen())[1]


def label_segments(
    cuts: Cuts, index: int, shares: Floats, labels: Sequence[str], thresholds: Floats
) -> list[Segment] | None:
    """For each label, the runs of an item's windows that have it. They may overlap."""
    found = (
        segment
        for n in np.flatnonzero((shares[cuts.rows_of(index)] >= thresholds).any(0)).tolist()
        for segment in cuts.find_segments(index, shares[:, n : n + 1], [labels[n]], thresholds[n])
        or ()
        if segment["label"] is not None
    )
    return sorted(found, key=itemgetter("start")) or None
