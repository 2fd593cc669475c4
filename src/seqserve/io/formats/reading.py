"""The one way in for a table of any format."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...core.errors import InputError
from ..options import Body, Reading, Source
from ..table import MAX_BODY_COLUMNS, Table, join_tables
from .columnar import columnar_pieces
from .delimited import delimited_pieces
from .excel import excel_pieces
from .frames import from_frame
from .json import JSON_SUFFIXES, json_pieces
from .streams import format_suffix

COLUMNAR = dict.fromkeys((".parquet", ".pq"), "Parquet")
COLUMNAR |= dict.fromkeys((".arrow", ".arrows", ".feather"), "Arrow")
EXCEL = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, *EXCEL, *COLUMNAR)


def read_table(
    source: Source, reading: Reading, *, header: bool | None = None, lone: bool = False
) -> Table:
    return join_tables(list(read_pieces(source, reading, header=header, lone=lone)))


def read_pieces(
    source: Source, reading: Reading, *, header: bool | None = None, lone: bool = False
) -> Iterator[Table]:
    """At least one piece, and none empty. Those of a file are of bounded size.

    With `lone`, the table may be a single column of numbers, so that `1,234` is not two.
    """
    empty = True
    for piece in pieces_of(source, reading, header, lone):
        if len(piece):
            empty = False
            yield piece
    if empty:
        name = source if isinstance(source, Path) else "The table"
        raise InputError(f"{name} has no rows of data. Check that it was saved whole.")


def pieces_of(source: Source, reading: Reading, header: bool | None, lone: bool) -> Iterable[Table]:
    blank = Table({}, np.arange(0), decimal=reading.decimal, decimal_stated=bool(reading.decimal))
    if not isinstance(source, Path | Body):
        return [from_frame(source, blank)]
    if isinstance(source, Body):
        blank = replace(blank, most_columns=MAX_BODY_COLUMNS)
    suffix = format_suffix(source)
    if suffix in COLUMNAR:
        return columnar_pieces(source, COLUMNAR[suffix], blank)
    if suffix in EXCEL:
        return excel_pieces(source, header, blank)
    if suffix in JSON_SUFFIXES and isinstance(source, Path):
        return json_pieces(source, reading.encoding, blank)
    if suffix in (".xls", ".ods"):
        raise InputError(f"{source} is in a format that is not read. Save it as .xlsx or CSV.")
    return delimited_pieces(source, reading.encoding, header, lone, blank)
