"""Answers as the caller's own kind of table."""

from collections.abc import Iterable
from typing import Any

import narwhals
import pyarrow as pa

from ..options import is_table
from .formats import with_rows


def same_kind(tables: Iterable[pa.Table], given: Any) -> Any:
    """The tables joined, in the library that `given` is from; or in pandas if it is no table."""
    joined = pa.concat_tables(with_rows(tables), promote_options="permissive")
    if isinstance(given, pa.Table | pa.RecordBatch):
        return joined
    if not is_table(given):
        return joined.to_pandas()
    library = narwhals.get_native_namespace(narwhals.from_native(given, allow_series=True))
    return narwhals.from_arrow(joined, backend=library).to_native()
