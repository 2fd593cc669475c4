"""What a comparison found, as data and as text."""

from dataclasses import dataclass
from typing import Literal

from ..core.console import aligned, cell
from ..routes.task import Scores
from .bootstrap import LEVEL

Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Difference:
    """One model against another that was given before it."""

    model: str
    against: str
    verdict: Verdict  # unclear while the deciding score's interval holds 0
    won: float  # the share of series or items on which `model` has the smaller error
    lost: float
    scores: dict[str, Scores]  # by name: `difference`, which is model minus against, and `interval`


@dataclass(frozen=True, repr=False)
class Comparison:
    """Its fields are the keys of `compare --json`, and it prints as the command does."""

    models: list[Scores]  # in the order given: `name`, `evaluate`'s scores, `count`, `per_second`
    differences: list[Difference]  # for every pair
    decided_by: str  # a score's name
    counted: str  # what `count` counts
    won_of: str  # what `won` and `lost` are shares of
    resampled: str  # what the bootstrap drew, such as "767 series"
    notes: list[str]

    def difference(self, one: int, other: int) -> Difference:
        """For the models at these places in `models`, in either order."""
        places = range(len(self.models))
        pair = {self.models[places[each]]["name"] for each in (one, other)}
        return next(each for each in self.differences if {each.model, each.against} == pair)

    def beats(self, one: int, other: int) -> bool:
        """Whether the model at the place `one` is better than that at `other`, beyond chance."""
        found = self.difference(one, other)
        return found.verdict == ("better" if found.model == self.models[one]["name"] else "worse")

    def sentence(self, found: Difference) -> str:
        verb = {"better": "beats", "worse": "loses to", "unclear": "cannot be told from"}
        return (
            f"{found.model} {verb[found.verdict]} {found.against} in {self.decided_by}. "
            f"It wins {found.won:.0%} of the {self.won_of}, and loses {found.lost:.0%}."
        )

    def __repr__(self) -> str:
        first = self.models[0]
        names = [name for name, value in first.items() if type(value) is float]
        rows = [["", *(each["name"] for each in self.models)]]
        for name in names:
            if name != "per_second":
                rows.append([name, *(cell(each.get(name)) for each in self.models)])
        speeds = (f"{each['per_second']:,.0f}" for each in self.models)
        rows.append([f"{self.counted} a second", *speeds])
        rows.append(["precision", *(each["precision"] for each in self.models)])
        lines = aligned(rows)
        for found in self.differences:
            rows = [["", "difference", f"{LEVEL:.0%} interval"]]
            for name, each in found.scores.items():
                ends = " to ".join(map(signed, each["interval"] or ())) or "undefined"
                rows.append([f"  {name}", signed(each["difference"]), ends])
            lines += ["", self.sentence(found), *aligned(rows)]
        horizon = f" of {first['horizon']} steps" if "horizon" in first else ""
        scored = f"Each model was scored on the same {first['count']:,} {self.counted}{horizon}."
        return "\n".join(
            [*lines, "", f"{scored} The intervals resample {self.resampled}.", *self.notes]
        )


def signed(value: float) -> str:
    return f"{'+' * (value > 0)}{cell(value)}"
