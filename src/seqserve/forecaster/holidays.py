"""A country's public holidays, as covariates that are known in advance."""

from functools import lru_cache

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError, brief
from ..core.record import Record
from .covariates import Covariate

YEARS = (1900, 2100)  # outside them, no day is a holiday
MAX_NAMES = 24
HOLIDAY_NAME = "holiday's name"
FLAGS = ("holiday", "step before a holiday", "step after a holiday")


class Holidays(Record):
    country: str  # such as US, or DE-BY for one of its regions
    span: int = 1  # the days in a step
    names: tuple[str, ...] = ()  # the holidays that have an effect of their own

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        named = Covariate(name=HOLIDAY_NAME, categories=self.names)
        return *(Covariate(name=name) for name in FLAGS), named

    def columns(self, days: Floats) -> Floats:
        """Days since 1970 [...] -> [..., covariates]. An undated step's are missing."""
        dated = ~np.isnan(days)
        first = np.floor(np.where(dated, days, 0)).astype(np.int64)
        dates, names = self.around(first[dated])
        # The holidays before each of four edges: of the step before, this step and the next.
        counts = dates.searchsorted(first[..., None] + self.span * np.arange(-1, 3))
        after, during, before = np.moveaxis(np.diff(counts) > 0, -1, 0)
        places = self.covariates[-1].numbers(np.append(names, np.array(None)))
        which = np.where(during, places[counts[..., 1]], -1)
        return np.where(dated[..., None], np.stack([during, before, after, which], -1), np.nan)

    def around(self, days: Array) -> tuple[Array, Array]:
        """The dates and names of the holidays in these days' years, and in the two beside them."""
        edges = np.array([days.min(), days.max()] if days.size else [0, 0])
        first, last = (edges.astype("M8[D]").astype("M8[Y]").astype(int) + 1970).clip(*YEARS)
        years = [holidays_in(self.country, year) for year in range(first - 1, last + 2)]
        dates, names = zip(*years, strict=True)
        return np.concatenate(dates), np.concatenate(names)


@lru_cache(maxsize=1024)
def holidays_in(country: str, year: int) -> tuple[Array, Array]:
    """Rising days since 1970, and their names."""
    import holidays  # it takes a while, and few models need it

    code, _, region = country.upper().partition("-")
    try:
        # Names would otherwise follow the machine's locale, and a bundle stores them.
        language = holidays.country_holidays(code).default_language
        found = holidays.country_holidays(code, region or None, year, language=language)
    except NotImplementedError:
        raise InputError(
            f"--holidays does not know {brief(country)}. Give a country's ISO code, such as US or "
            "GB, or one with a region, such as DE-BY."
        ) from None
    dates = sorted(found)
    return np.array(dates, "M8[D]").astype(np.int64), np.array([found[d] for d in dates], object)


def describe_holidays(country: str, days: Floats, step_days: float) -> Holidays:
    """A holiday gets an effect of its own if it falls within `days` twice or more."""
    if np.isnan(days).any():
        raise InputError("--holidays needs dates. Name their column with --time.")
    calendar = Holidays(country=country, span=max(1, round(step_days)))
    dates, names = calendar.around(np.floor(days).astype(np.int64))
    inside = (dates > days.min() - 1) & (dates <= days.max())
    distinct, counts = np.unique(names[inside], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:MAX_NAMES]
    return calendar.model_copy(update={"names": tuple(distinct[order][counts[order] > 1])})
