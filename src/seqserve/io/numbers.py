"""One number, as people and spreadsheets spell it."""

import re
from collections.abc import Iterable
from unicodedata import normalize

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?", "-"})
SPACES = " \u00a0\u202f'\u2019"
UNITS = re.compile(r" ?(?:(?:US|[ACR])?\$|[€£¥₹₩₽₺₪%]|CHF|EUR|GBP|USD|zł|Kč|kr\.?) ?")
NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
LONGEST = 64  # characters in a number with such marks


def spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    """The pattern suits Arrow's regular expressions too."""
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}{SPACES}]\d{{3}})+"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if thousands == "," else ""  # 12,34,567
    whole = rf"(?:\d+|{grouped}{lakhs})"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


SPELLINGS = {".": spelling(".", ","), ",": spelling(",", ".")}
OTHER_MARK = {".": ",", ",": "."}


def undressed(cell: str) -> str:
    """Without a currency or percent sign, and with an accountant's minus as the plain one."""
    if len(cell) > LONGEST or not cell.lstrip("-").strip("0123456789.,"):
        return cell
    bare = UNITS.sub("", normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
    negative = NEGATIVE.fullmatch(bare)
    return f"-{negative[1] or negative[2]}" if negative else bare


def is_number(cell: str) -> bool:
    cell = undressed(cell)
    return any(pattern.fullmatch(cell) for pattern in SPELLINGS.values())


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that only one mark explains: `1,5` does, `1,500` does not."""
    for cell in cells:
        if not cell.isdigit():
            bare = undressed(cell)
            marks = [mark for mark, pattern in SPELLINGS.items() if pattern.fullmatch(bare)]
            if len(marks) == 1:
                return marks[0]
    return None
