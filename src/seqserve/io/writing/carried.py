"""A table's own columns that come back beside the answers: `--keep`, and the parts of an id."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.arrays import Array
from ...core.items import Carried
from ..arrow import as_arrow
from ..cells import flat_column
from ..options import Reading
from ..roles import Names, role_columns
from ..table import Table

CarriedNames = tuple[Names, Names] | None  # the kept columns, and the parts of the id


def carried_names(table: Table, reading: Reading, id: Names) -> CarriedNames:
    """From a file's first piece. None where there is nothing to carry."""
    if not reading.keep and len(id) < 2:
        return None
    kept = dict.fromkeys(name for flag in reading.keep for name in role_columns(table, flag))
    if id == ("id",):  # it comes back anyway
        kept.pop("id", None)
    return tuple(kept), id if len(id) > 1 else ()


def carry(table: Table, names: CarriedNames, rows: Array | None = None) -> Carried | None:
    """The cells of these rows, or of all."""
    if names is None:
        return None

    def cells(name: str) -> pa.Array:
        column = flat_column(table, name)
        column = column if rows is None else column.take(as_arrow(rows))
        if pa.types.is_floating(column.type):  # NaN is an empty cell
            return pc.if_else(pc.is_nan(column), pa.nulls(len(column), column.type), column)
        return column

    return Carried(*({name: cells(name) for name in group} for group in names))


def take_carried(carried: Carried, rows: Array) -> Carried:
    indices, groups = as_arrow(rows), (carried.kept, carried.id_parts)
    return Carried(
        *({name: cells.take(indices) for name, cells in each.items()} for each in groups)
    )


def with_carried(answers: pa.Table, carried: Carried, places: Array) -> pa.Table:
    """Kept columns go after `id`, and the id's parts last, so that they move no other column.

    One with the name of an answer's column, such as `label`, comes back as `input_label`.
    """
    carried = take_carried(carried, places)
    for place, (name, cells) in enumerate((carried.kept | carried.id_parts).items(), 1):
        place = place if name in carried.kept else answers.num_columns
        while name in answers.column_names:
            name = f"input_{name}"
        answers = answers.add_column(place, name, cells)
    return answers


def kept_records(carried: Carried, start: int, stop: int) -> list[dict[str, object]]:
    """The kept cells of the items [start, stop), for JSON."""
    columns = (each[start:stop] for each in carried.kept.values())
    cells = (
        (each.cast(pa.string()) if pa.types.is_temporal(each.type) else each).to_pylist()
        for each in columns
    )
    return [dict(zip(carried.kept, row, strict=True)) for row in zip(*cells, strict=True)]


def newest_rows(offsets: Array, moments: Array | None) -> Array:
    """Each series' latest row, or without times its last. A series with no rows gets any."""
    lasts = (offsets[1:] - 1).clip(0)
    if moments is None:
        return lasts
    series = np.arange(len(lasts)).repeat(np.diff(offsets))
    return np.asarray(np.lexsort((moments, series))[lasts])
