"""What judging any model that answers item by item needs: clusters, rows and shared items."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from ....core.arrays import Array, Floats
from ....core.errors import InputError
from ....core.items import Id, Roster
from ....io.options import Reading, Source
from ....routes.answers import id_column
from ....routes.assessment import Comparable, Entrant, SharedRows, unknown_training, warn_of_overlap
from ....routes.task import Runner
from ....runtime.bundle import LEARNED, Bundle, read_learned
from ..holdout import ItemHoldout
from ..task import ClassifierTask
from .learned import item_digests

if TYPE_CHECKING:
    import pyarrow as pa

WINDOW_RUNS = 20
SomeHoldout = TypeVar("SomeHoldout", bound=ItemHoldout)


def item_ids(items: Sequence[object]) -> list[Id]:
    return [item.get("id") if isinstance(item, Mapping) else None for item in items]


class ItemAssessment(Comparable):
    """Each item is a cluster. Windows of recordings resemble their neighbours, and go in runs."""

    def __init__(self, holdout: ItemHoldout, model: Runner) -> None:
        super().__init__(holdout, model)
        self.items = holdout.items
        self.kept: Array = np.arange(len(self.items))  # the items that `weighted` counts
        if getattr(model.task.contract, "window", None):
            self.cluster = "runs of windows"

    @property
    def clusters(self) -> int:
        return len(self.kept) if self.cluster == "items" else min(WINDOW_RUNS, len(self.kept))

    def weighted(self, weights: Floats) -> dict[str, float]:
        of_items, count = np.zeros(len(self.items)), len(self.kept)
        of_items[self.kept] = weights[np.arange(count) * self.clusters // count]
        return self.weighted_items(of_items)

    @abstractmethod
    def weighted_items(self, weights: Floats) -> dict[str, float]: ...

    @abstractmethod
    def columns(self) -> dict[str, Any]:
        """NumPy or Arrow columns, with a row for each item."""

    def rows(self, *, spelled: bool) -> Iterator["pa.Table"]:
        from ....io.arrow import table_of, text_array

        ids = item_ids(self.items)
        columns = {"id": id_column(Roster(len(ids), None if set(ids) == {None} else ids))}
        items = cast(Sequence[Mapping[str, Any]], self.items)
        for name in ("text", "pair"):
            if name in items[0]:
                columns[name] = text_array([item[name] for item in items])
        yield table_of(columns | self.columns())


def read_shared_items(
    entrants: Sequence[Entrant],
    source: Source,
    reading: Reading,
    label_cells: Callable[[SomeHoldout], Sequence[str]],
) -> SharedRows:
    """Leaves out the items that any model trained on, unless that leaves none."""
    found = [cast(SomeHoldout, each.task.read_holdout(source, reading)) for each in entrants]
    for each, holdout in zip(entrants, found, strict=True):
        if type(holdout) is not type(found[0]):
            raise InputError(
                f"Only one of {entrants[0].name} and {each.name} gives an item several labels. "
                "Compare models of one kind."
            )
        if item_ids(holdout.items) != item_ids(found[0].items):
            raise InputError(
                f"{entrants[0].name} and {each.name} cut the table into different items. "
                "Give all of them the same with --id or --window."
            )
    used, unknown = {}, []
    for each, holdout in zip(entrants, found, strict=True):
        if (learned := read_learned(each.bundle)) is not None:
            used[each.name] = np.isin(item_digests(holdout.items), learned)
        if learned is None or each.bundle.manifest.source:
            unknown.append(each.name)
    count, names = len(found[0].items), [name for name, mask in used.items() if mask.any()]
    kept = np.flatnonzero(~np.any([np.zeros(count, bool), *used.values()], 0)).tolist()
    notes, trained_on = [], [] if kept else names
    if trained_on:
        kept = list(range(count))
        notes.append(f"{warn_of_overlap(names)} Compare on items that none has seen.")
    elif names:
        notes.append(
            f"Left out {count - len(kept):,} item(s) that {' or '.join(names)} trained on."
        )
    holdouts = []
    for each, holdout in zip(entrants, found, strict=True):
        items, cells = holdout.items, label_cells(holdout)
        task = cast(ClassifierTask, each.task)
        holdouts.append(task.holdout([items[n] for n in kept], [cells[n] for n in kept]))
    notes += [unknown_training(unknown)] if unknown else []
    return SharedRows(holdouts, notes, trained_on)


def assess_unlearned_items(
    assess: Callable[[Any, Runner], ItemAssessment],
    label_cells: Callable[[SomeHoldout], Sequence[str]],
    holdout: SomeHoldout,
    candidate: Runner,
    served: Runner,
    bundle: Bundle,
    learned: Array | None,
) -> tuple[list[Comparable], float]:
    """`Judge.assess_unlearned`, for a route with these two functions."""
    known = [each for each in (read_learned(bundle), learned) if each is not None]
    if bundle.manifest.training and LEARNED not in bundle.manifest.checksums:
        return [], 0.0  # it may have learned any of them
    kept = np.arange(len(holdout.items))
    if known:
        kept = kept[~np.isin(item_digests(holdout.items), np.concatenate(known))]
    if not len(kept):
        return [], 0.0
    own = cast(ClassifierTask, served.task).holdout(holdout.items, label_cells(holdout))
    pair = assess(own, served), assess(holdout, candidate)
    for each in pair:
        each.kept = kept
    return list(pair), len(kept) / len(holdout.items)
