"""The one way in for a table: a file, a folder of files, a request's body or a data frame."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from ...core.errors import InputError, TooLargeError, stop_if_abandoned
from ..numbers import blank_words, is_number
from ..options import Body, NamedFrame, Reading, Source
from ..table import (
    MAX_BODY_COLUMNS,
    MAX_COLUMNS,
    Table,
    as_arrow,
    gather_parts,
    join_tables,
    quote_names,
    text_array,
)
from .delimited import read_delimited
from .excel import read_workbook
from .frames import from_frame, read_columnar
from .json import JSON_LINES, JSON_SUFFIXES, read_json
from .streams import COMPRESSED, find_format, format_suffix, list_files

COLUMNAR = dict.fromkeys((".parquet", ".pq"), "Parquet")
COLUMNAR |= dict.fromkeys((".arrow", ".arrows", ".feather"), "Arrow")
EXCEL = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, *EXCEL, *COLUMNAR)
ROW_BYTES = 32  # what a row of a request takes once it is read, however short it is
LINE_BYTES = 8 << 20
PART_SUFFIXES = (".csv", ".tsv", ".json", *JSON_LINES, *EXCEL, *COLUMNAR)  # of a folder's files
PART_NAME = re.compile(r"(part|data)[-_.]\d")  # as Spark, Arrow, Dask and DuckDB name them
NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL", "")
FILE_COLUMN = "file"


def read_table(
    source: Source, reading: Reading, *, header: bool | None = None, lone: bool = False
) -> Table:
    return join_tables(list(read_pieces(source, reading, header=header, lone=lone)))


def read_pieces(
    source: Source,
    reading: Reading,
    *,
    header: bool | None = None,
    lone: bool = False,
    name_files: bool = False,
) -> Iterator[Table]:
    """Yields at least one piece, and none empty. Those of a file are of bounded size.

    With `lone`, the table may be a single column of numbers, so that `1,234` is not two. With
    `name_files`, a folder that has no partitions gets a column of its files' names.
    """
    decimal, most = reading.decimal, MAX_BODY_COLUMNS if isinstance(source, Body) else MAX_COLUMNS
    blank = Table(
        decimal=decimal, decimal_stated=bool(decimal), missing=reading.na, most_columns=most
    )
    pieces: Iterable[Table]
    if isinstance(source, Path) and source.is_dir():
        files = filter(len, read_folder(source, reading, header, lone, blank, name_files))
        pieces = map(join_tables, gather_parts(files, lambda each: len(each) * len(each.columns)))
    elif isinstance(source, Path | Body):
        pieces = read_file(source, reading, header, lone, blank)
    else:
        pieces = [from_frame(source.frame if isinstance(source, NamedFrame) else source, blank)]
    words, rows = [word for word in reading.na if not is_number(word)], 0
    for piece in filter(len, pieces):
        stop_if_abandoned()
        rows += len(piece)
        check_rows(source, rows)
        yield blank_words(piece, words) if words else piece
    if not rows:
        name = source if isinstance(source, Path | Body | NamedFrame) else "The table"
        advice = blank.remarks.explain() or " Check that it was saved whole."
        raise InputError(f"{name} has no rows of data.{advice}")


def check_rows(source: Source, rows: int) -> None:
    if isinstance(source, Body) and rows > (most := source.limit // ROW_BYTES):
        raise TooLargeError(f"The table has over {most:,} rows. Send it in several parts.")


def check_lines(body: Body) -> None:
    """Refuses text with too many lines, or too long a one, before it is split into cells."""
    end = b"\n" if b"\n" in body.data else b"\r"
    if len(body.data) > LINE_BYTES:
        check_rows(body, body.data.count(end))
    for start in range(0, len(body.data) - LINE_BYTES, LINE_BYTES // 8):
        if body.data.find(end, start, start + LINE_BYTES) < 0:
            raise TooLargeError(f"A line has over {LINE_BYTES:,} bytes. Write one step a row.")


def read_file(
    source: Path | Body, reading: Reading, header: bool | None, lone: bool, blank: Table
) -> Iterator[Table]:
    """Reads a file in pieces, by its format. Each piece starts as a copy of `blank`."""
    suffix, earlier = find_format(source), len(blank.empty_rows)  # those of a folder's other files
    if suffix in COLUMNAR:
        pieces = read_columnar(source, COLUMNAR[suffix], blank)
    elif suffix in EXCEL:
        pieces = read_workbook(source, reading.sheet, header, blank)
    elif suffix in JSON_SUFFIXES and isinstance(source, Path):
        pieces = read_json(source, reading.encoding, blank)
    else:
        if isinstance(source, Body):
            check_lines(source)
        pieces = read_delimited(source, reading.encoding, header, lone, blank)
    for piece in pieces:
        if blank.empty_rows:
            skipped = earlier + np.searchsorted(blank.empty_rows[earlier:], piece.rows)
            piece = replace(piece, skipped=skipped) if skipped.any() else piece
        yield piece


def holds_parts(folder: Path) -> bool:
    """Whether a pipeline wrote this folder as one table, unlike a folder of recordings."""
    return any("=" in path.name or PART_NAME.match(path.name) for path in folder.iterdir())


def list_parts(folder: Path) -> list[Path]:
    """Lists a folder's data files, with 2 before 10, and without Spark's, such as `_temporary`."""
    if (folder / "_delta_log").exists() or any(folder.glob("metadata/*.metadata.json")):
        raise InputError(
            f"{folder} is a Delta or Iceberg table, whose files include deleted rows. "
            "Export it as Parquet, or pipe a query's result in."
        )
    files = [
        file
        for file in list_files(folder, (*PART_SUFFIXES, *COMPRESSED))
        if not any(part.startswith(("_", "~$")) and "=" not in part for part in file.parts)
        and (folder / file).is_file()
        and (folder / file).stat().st_size
        and format_suffix(folder / file) in PART_SUFFIXES
    ]
    if not files:
        raise InputError(f"{folder} has no Parquet or CSV files. Check the path.")
    files = [file for file in files if file.suffix != ".json"] or files  # else it is metadata
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def read_partitions(files: Sequence[Path]) -> dict[str, pa.Array]:
    """Makes a column of each key of folders such as `store=12`, with a cell for each file."""
    pairs = [dict(p.split("=", 1) for p in file.parent.parts if "=" in p) for file in files]
    columns = {}
    for key in dict.fromkeys(key for each in pairs for key in each):
        cells = [unquote(each.get(key, "")) for each in pairs]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", cell) for cell in cells):
            columns[unquote(key)] = as_arrow(np.array(cells, np.int64))
        else:
            texts = [None if cell in NULL_PARTITIONS else cell for cell in cells]
            columns[unquote(key)] = pa.array(texts) if None in texts else text_array(cells)
    return columns


def read_folder(
    folder: Path, reading: Reading, header: bool | None, lone: bool, blank: Table, name_files: bool
) -> Iterator[Table]:
    """Reads the files one after another, with their Hive partitions as columns."""
    files = list_parts(folder)
    keys = read_partitions(files)
    if name_files and not keys and len(files) > 1 and not PART_NAME.match(files[0].name):
        stems = (file.with_suffix("") if file.suffix in COMPRESSED else file for file in files)
        keys = {FILE_COLUMN: text_array([stem.with_suffix("").as_posix() for stem in stems])}
    blank = replace(blank, partitions={key: len(cells.unique()) for key, cells in keys.items()})
    names: list[str] = []
    for place, file in enumerate(files):
        try:
            for piece in read_file(folder / file, reading, header, lone, blank):
                names = names or piece.names
                if not ({*names} <= {*piece.names} or {*names} >= {*piece.names}):
                    raise InputError(
                        f"It has the columns {quote_names(piece.names)}, and earlier files have "
                        f"{quote_names(names)}. Keep the files of one table in the folder."
                    )
                added = {key: pa.repeat(cells[place], len(piece)) for key, cells in keys.items()}
                yield replace(piece, columns=added | piece.columns)
        except InputError as error:
            named = str(error).startswith(str(folder / file))
            raise error if named else InputError(f"{folder / file}: {error}") from None
