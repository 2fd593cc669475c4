"""What a column's name says about the times in it."""

import re

from ..table import simple

TIME_NAMES = ("ds", "timestamp", "datetime", "date", "time")
STEP_NAMES = ("t", "step", "period", "epoch", "timeidx", "year", "month", "week", "day", "hour")
TIME_PARTS = ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
SHORT = {
    **dict.fromkeys(("yr", "fy", "jahr"), "year"),
    **dict.fromkeys(("qtr", "fq", "quartal"), "quarter"),
    **dict.fromkeys(("mth", "monat", "yyyymm", "yearmonth"), "month"),
    **dict.fromkeys(("wk", "kw", "cw", "woche", "yyyyww", "yearweek", "weekofyear"), "week"),
    **dict.fromkeys(("hr", "he", "hourending"), "hour"),
    **dict.fromkeys(("ds", "dt", "datetime", "datum", "yyyymmdd"), "date"),
    **dict.fromkeys(("timestamp", "ts", "epoch", "unix"), "time"),
}
WITHIN_YEAR = {"period": "period", **dict.fromkeys(("doy", "dayofyear", "julianday"), "ordinal")}
PART = re.compile(r"(?:iso|fiscal|financial|calendar)?(.+?)(?:number|num|no\.?|nr\.?)?")
WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def time_part(name: str) -> str | None:
    """The part of a time that the name stands for, as `week` for `ISO week no`."""
    found = PART.fullmatch(simple(name))
    part = found and SHORT.get(found[1], found[1])
    return part if part in TIME_PARTS else None


def part_beside_year(name: str) -> str | None:
    """Also `period` and the day of the year, which mean nothing alone."""
    found = PART.fullmatch(simple(name))
    return time_part(name) or (WITHIN_YEAR.get(found[1]) if found else None)


def named_unit(name: str) -> str:
    """`date`, `week`, `month`, `quarter`, `year` or `time` if the name has such a word, else ''."""
    words = [simple(name), time_part(name), *map(str.lower, WORDS.findall(name[:200]))]
    meant = {SHORT.get(word, word) for word in words if word}
    units = ("date", "week", "month", "quarter", "year", "time")
    return next((unit for unit in units if unit in meant), "")
