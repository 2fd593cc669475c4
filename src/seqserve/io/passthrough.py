"""A table's own columns that come back beside the answers: the id, its parts, and `--keep`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.arrays import Array
from ..core.items import PassthroughColumns
from .cells import get_flat_column
from .options import Reading
from .roles import Names, role_columns
from .table import Table, as_arrow, restore_type


@dataclass(frozen=True)
class PassthroughNames:
    kept: Names
    id_parts: Names
    id_type: pa.DataType | None

    def __iter__(self) -> Iterator[Names]:
        """The two groups of columns whose cells are needed."""
        return iter((self.kept, self.id_parts))


CarriedNames = PassthroughNames | None


def choose_kept_columns(table: Table, reading: Reading, id: Names) -> CarriedNames:
    """Chooses what goes back with the answers, from a file's first piece. None if nothing does."""
    id_type = table.stored_types.get(id[0]) if len(id) == 1 else None
    if not reading.keep and len(id) < 2 and id_type in (None, pa.int64(), pa.large_string()):
        return None
    kept = dict.fromkeys(name for flag in reading.keep for name in role_columns(table, flag))
    if id == ("id",):  # it comes back anyway
        kept.pop("id", None)
    return PassthroughNames(tuple(kept), id if len(id) > 1 else (), id_type)


def copy_kept_cells(
    table: Table, names: CarriedNames, rows: Array | None = None
) -> PassthroughColumns | None:
    """Copies the named columns' cells in these rows, or in all."""
    if names is None:
        return None

    def cells(name: str) -> pa.Array:
        column = get_flat_column(table, name)
        column = column if rows is None else column.take(as_arrow(rows))
        if pa.types.is_floating(column.type):  # NaN is an empty cell
            column = pc.if_else(pc.is_nan(column), pa.nulls(len(column), column.type), column)
        return restore_type(column, table.stored_types.get(name))

    kept, id_parts = ({name: cells(name) for name in group} for group in names)
    return PassthroughColumns(kept, id_parts, names.id_type)


def take_carried(carried: PassthroughColumns, rows: Array) -> PassthroughColumns:
    indices, groups = as_arrow(rows), (carried.kept, carried.id_parts)
    kept, id_parts = ({name: cells.take(indices) for name, cells in g.items()} for g in groups)
    return replace(carried, kept=kept, id_parts=id_parts)


def newest_rows(offsets: Array, moments: Array | None) -> Array:
    """Each series' latest row, or without times its last. A series with no rows gets any."""
    lasts = (offsets[1:] - 1).clip(0)
    if moments is None:
        return lasts
    series = np.arange(len(lasts)).repeat(np.diff(offsets))
    return np.asarray(np.lexsort((moments, series))[lasts])
