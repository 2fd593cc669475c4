"""Delimited text: its comments, its separator and its cells.

Arrow parses the blocks in which each line is one whole row. From the first other block, the `csv`
module does, since Arrow neither pads a short row nor says which line a row came from.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO, Final
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from ...core.errors import InputError
from ..numbers import SPELLINGS, is_missing, is_number, strip_signs
from ..options import Body
from ..roles import TEXTS
from ..table import Remarks, Table, check_width, is_text, one_array, simplify_name
from .header import (
    SAMPLE_ROWS,
    STARTS_AS_NUMBER,
    Heading,
    Row,
    find_heading,
    gather_rows,
    is_header,
    name_columns,
    strip_cells,
    trim_row,
)
from .streams import open_text

SEPARATORS = "\t;|,"  # a comma comes last, since it also marks decimals
NO_SEPARATOR = "\x1f"
STATED = re.compile(r'"?sep=([,;|\t])"?\s*')  # the first line of a file that is meant for Excel
COMMENT = re.compile(r'"?#(?!\d|N/A)|% |// ')
LATER_COMMENT = re.compile(r"(?m)^#(?:[ #-].*|(?:group|datatype|default),.*)?$")
NEXT_HEADER = re.compile(r"\n\n(?:#.*\n)+(.*)")
RULE = re.compile(r"(?m)^(?:(?=.*(?:-{4}|={4}|\|.?---))[-+|=:,; \t]+|```\w*)$")
# Google Analytics puts a row of totals, with no date, first or last.
TOTAL = re.compile(r'(?m)^,[-\d.,%" ]*\d["%]?(?:,Grand total$|$(?=\n\n|\n?\Z))')
CURRENCY = re.compile(r"USD|EUR|GBP|CHF|[$€£%]")
MAX_COMMENTS = 10_000  # lines above the table
RULED_LINES = 12  # how far down a line of dashes may stand
COUNTED_STEPS = 8  # fewer lines such as 1,900 and 2,400 may count up by chance
BLOCK_CHARACTERS = 1 << 20  # fits the cache
FIRST_BLOCKS = 4  # read as one, since the first piece shows the layout
NARROW_COLUMNS = 500  # a wider table has larger blocks, as each costs a call for each column

csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # its default refuses a long text


def read_delimited(
    source: Path | Body, encoding: str | None, header: bool | None, lone: bool, blank: Table
) -> Iterator[Table]:
    """Reads delimited text in pieces. With `lone`, it may be a single column of numbers."""
    with open_text(source, encoding, blank.remarks) as file:
        head, comments = read_head(file)
        ruled = [n for n, text in enumerate(head[:RULED_LINES]) if RULE.match(text)]
        head = ["\n" if n in ruled else text for n, text in enumerate(head)]
        if head and (stated := STATED.fullmatch(head[0])):
            separator, head[0] = stated[1], "\n"
        else:
            separator = choose_separator([line for line in head if line.strip()], lone, blank)
        # Tab-separated files and plain lists often hold quotes that are just text.
        quoted = separator not in ("\t", NO_SEPARATOR) or has_quoting(source, encoding, separator)
        decimal = blank.decimal or ("." if separator == "," else None)
        blank = replace(blank, decimal=decimal, separator=separator)
        skipped = max(0, len(comments) - 1)  # the last comment may name the columns
        if comments and (names := uncomment_header(comments[-1], head, separator)):
            head[skipped], comments = names, comments[:-1]
        sample = list(split_rows(head[skipped:], skipped + 1, separator, quoted, strict=False))
        if (heading := find_heading(sample, header, blank)) is None:
            return
        if heading.blank.decimal:
            blank.remarks.choices["decimal mark"] = repr(heading.blank.decimal)
        line = heading.first_line
        blocks = read_blocks("".join(head[line - 1 :]), file, heading.width)
        blocks = (RULE.sub("", block) for block in blocks) if ruled else blocks
        if heading.names and heading.width > 1:
            above = [text for text in head[: line - 1] if text.replace(separator, "").strip()]
            blocks = drop_furniture(blocks, above[-1], bool(comments), blank.remarks)
        yield from parse_blocks(blocks, heading, quoted)


def parse_blocks(blocks: Iterator[str], heading: Heading, quoted: bool) -> Iterator[Table]:
    """Makes a piece of each block that Arrow can parse, and then splits the rest row by row."""
    line, separator = heading.first_line, heading.blank.separator
    for block in blocks:
        if (columns := parse_block(block, heading, quoted)) is None:
            lines = chain.from_iterable(map(io.StringIO, chain([block], blocks)))
            yield from gather_rows(split_rows(lines, line, separator, quoted), heading)
            return
        count = len(columns[0])
        piece = name_columns(columns, np.arange(line, line + count, dtype=np.uint32), heading)
        if len(piece) < count:
            texts, left_out = block.split("\n"), np.setdiff1d(range(count), piece.rows - line)
            piece.empty_rows.extend(line + n for n in left_out.tolist() if separator in texts[n])
        yield piece
        line += count


def choose_separator(lines: list[str], lone: bool, blank: Table) -> str:
    separator = find_separator(lines)
    if not (lone and separator in ", " and is_column_of_numbers(lines, separator, blank.decimal)):
        return separator
    if separator == "," and not blank.decimal and all(line.count(",") == 1 for line in lines):
        blank.remarks.warn(
            "columns",
            f"Each line, such as {lines[-1].strip()!r}, was read as one number. If it is two, put "
            "a header such as `a,b` above them; --decimal names the decimal mark.",
        )
    return NO_SEPARATOR


def find_separator(lines: list[str]) -> str:
    """Finds the separator that splits most rows; among equals, the one that splits them evenly."""

    def fit(separator: str) -> tuple[int, int]:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return widths.total(), max(widths.values(), default=0)

    fits = {separator: fit(separator) for separator in SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    records = sum(1 for _ in csv.reader(lines, delimiter=best, skipinitialspace=True))
    if 2 * fits[best][0] >= records > 0:
        return NO_SEPARATOR if best != "\t" and is_under_one_name(lines, best) else best
    last = lines[-1].split() if lines else []
    numeric = any(map(is_number, last)) and all(is_number(c) or is_missing(c) for c in last)
    return " " if len(last) > 1 and numeric else NO_SEPARATOR


def is_under_one_name(lines: list[str], separator: str) -> bool:
    """Whether the separators below a lone name mark decimals, or belong to sentences."""
    name, *cells = (line.strip() for line in lines)
    if len(next(csv.reader([name], delimiter=separator))) > 1 or is_number(name):
        return False
    below = map(simplify_name, cells[0].split(separator))
    if simplify_name(name) in TEXTS and not any(cell in TEXTS for cell in below):
        return True
    splits = re.compile(rf"[{separator}](\S| [-+]?\d)")
    sentences = separator != "|" and not any(map(splits.search, cells))
    return sentences or all(is_number(cell) or is_missing(cell) for cell in cells)


def is_column_of_numbers(lines: list[str], separator: str, decimal: str | None) -> bool:
    """Whether lines such as `1,234`, `12,5` or `1 234` are one number each, and not two."""
    cells = [cell for line in lines if not is_missing(cell := line.strip())]
    if cells and not is_number(cells[0]):
        name = cells.pop(0)
        if separator == ",":  # a unit after the comma, as in `Sales, USD`, is no second name
            unit = name.partition(",")[2]
            if not (unit.startswith(" ") or CURRENCY.fullmatch(unit)):
                return False
        elif re.search(r"\d", name) or len({len(cell.split()) for cell in (name, *cells)}) == 1:
            return False
    cells = list(map(strip_signs, cells))
    spellings = [SPELLINGS[decimal]] if decimal else SPELLINGS.values()
    if not cells or not any(all(map(spelling.fullmatch, cells)) for spelling in spellings):
        return False
    firsts = [cell.partition(separator)[0] for cell in cells]
    if decimal or len(firsts) < 3 or not all(map(str.isdecimal, firsts)):
        return True
    if all(map(SPELLINGS["."].fullmatch, cells)) and len(cells) < COUNTED_STEPS:
        return True
    counts_up = all(int(after) == int(before) + 1 for before, after in pairwise(firsts))
    return not (counts_up and (firsts[0] in ("0", "1") or len(firsts[0]) > 3))  # steps or years


def read_head(file: IO[str]) -> tuple[list[str], list[str]]:
    """Reads the first lines, and those of them down to the last comment above the table.

    The comments are blank in the first list, so that each row keeps its number.
    """
    head: list[str] = []
    count = 0
    for line in islice(file, MAX_COMMENTS):
        head.append(line)
        if COMMENT.match(line):
            count = len(head)
        elif line.strip():
            break
    else:
        count = 0  # there is nothing else, so they are data
    head = [normalize("NFC", line) for line in (*head, *islice(file, SAMPLE_ROWS - 1))]
    return ["\n"] * count + head[count:], head[:count]


def uncomment_header(comment: str, head: list[str], separator: str) -> str | None:
    """Gives the header, if it starts with `#`, as NumPy's does and as `#,name,value` does."""
    names = re.sub(r"^#\s*(?=\w)(?!of )", "", comment)
    lines = [names, *filter(str.strip, head)]
    first, *rows = (trim_row(cells) for _, cells in split_rows(lines, 1, separator, True, False))
    check_width(max(map(len, (first, *rows))))
    if not any(len(row) == len(first) for row in rows):
        return None
    if not is_header(rows[0], rows[1:]):
        return None if any(map(is_number, first)) else names
    has_numbers = any(map(STARTS_AS_NUMBER.match, chain(*rows[1:])))
    return None if has_numbers or comment.startswith("# ") or len(first) == 1 else names


def drop_furniture(
    blocks: Iterable[str], header: str, commented: bool, remarks: Remarks
) -> Iterator[str]:
    """Blanks a header that comes again, as in joined files, and a commented file's comments.

    Comments above another header start a second table, which is not read.
    """
    for block in blocks:
        # Looking for one letter is a hundred times as fast as looking for a line.
        if all(letter in block for letter in header[:16]) and header in block:
            block = f"\n{block}".replace("\n\ufeff", "\n").replace(f"\n{header}", "\n\n")[1:]
        if commented and header[0] != "," and (total := TOTAL.search(block)):
            remarks.warn("notes", f"The row of totals, {total[0][:40]!r}, was left out.")
            block = TOTAL.sub("", block)
        if commented and "#" in block:
            for found in NEXT_HEADER.finditer(block):
                if found[1] and not re.search(r"\d", found[1]):
                    start = found[1].strip()[:40]
                    remarks.warn("tables", f"Only the first table was read, and not {start!r}.")
                    yield LATER_COMMENT.sub("", block[: found.start() + 1])
                    return
            block = LATER_COMMENT.sub("", block)
        yield block


def read_blocks(start: str, file: IO[str], width: int = 1) -> Iterator[str]:
    """Yields blocks of whole lines. Only the file's last block may end in a blank one."""
    size = BLOCK_CHARACTERS * min(1 + width // NARROW_COLUMNS, 16)
    while block := start + file.read(size * (FIRST_BLOCKS if start else 1)):
        rest = [file.readline()]
        while last := file.readline():
            rest.append(last)
            if last.strip():
                break
        block, start = block + "".join(rest), ""
        block = block.replace("\0", "") if "\0" in block else block  # fixed widths pad with NUL
        yield block if block.isascii() else normalize("NFC", block)


def has_quoting(source: Path | Body, encoding: str | None, separator: str) -> bool:
    """Whether there are quotes, and all of them pair up around cells."""
    with open_text(source, encoding) as file:
        if not any('"' in block for block in read_blocks("", file)):
            return False
    with open_text(source, encoding) as file:
        try:
            for _ in csv.reader(file, delimiter=separator, strict=True):
                pass
        except csv.Error:
            return False
    return True


def parse_block(block: str, heading: Heading, quoted: bool) -> list[pa.Array] | None:
    """Parses a block with Arrow; None unless each line is one row, as wide as the first."""
    separator, has_quotes = heading.blank.separator, quoted and '"' in block
    if separator == " " or not separator.isascii():
        return None
    if has_quotes:
        last_line = block[block.rfind("\n", 0, -1) + 1 :]
        if f'{separator} "' in block or last_line.count('"') % 2:
            return None
    data, names = block.encode(), list(map(str, range(heading.width)))
    wanted = heading.blank.wanted_types
    types = dict.fromkeys(names, pa.string())
    for place, name in zip(names, heading.names or (), strict=False):
        types[place] = wanted.get(name, types[place])
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 1),
            arrow_csv.ParseOptions(
                delimiter=separator, quote_char=has_quotes and '"', ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False, column_types=types, null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        if not wanted:
            return None
        wanted.clear()  # a cell is spelled in some other way, so the rest stay text
        return parse_block(block, heading, quoted)
    if has_quotes and len(table) != block.count("\n", 0, -1) + 1:
        return None
    columns = list(map(one_array, table.columns))
    spaced = " " in block or not block.isascii() or (separator != "\t" and "\t" in block)
    return [strip_cells(each) if spaced and is_text(each) else each for each in columns]


def split_rows(
    lines: Iterable[str], first: int, separator: str, quoted: bool, strict: bool = True
) -> Iterator[Row]:
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    line = first
    try:
        rows = csv.reader(
            lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
        )
        for cells in rows:
            yield line, cells
            line = first + rows.line_num
    except csv.Error as error:
        raise InputError(f"Row {line} cannot be read ({error}). Check its quotes.") from None
