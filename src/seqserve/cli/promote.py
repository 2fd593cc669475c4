"""`seqserve promote` and `seqserve rollback`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import promotion
from ..core.console import results
from ..core.errors import InputError, brief
from . import flags
from .evaluate import EVALUATION, ScoredReading
from .flags import Given, with_flags

IfBetter = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="Only if it beats the served version on rows that neither learned."
    ),
]
Share = Annotated[
    str | None,
    Option(metavar="SHARE", help="Give it only this share of the requests, such as 0.1 or 10%."),
]
Follow = Annotated[
    bool,
    Option("--follow", help="Let later versions that pass their checks go live by themselves."),
]


@with_flags
def promote(
    model: flags.ModelPath,
    version: Annotated[str, Argument(metavar="VERSION")],
    *,
    if_better: IfBetter = None,
    canary: Share = None,
    follow: Follow = False,
    given: Annotated[Given, EVALUATION],
    reading: ScoredReading,
) -> None:
    """Serve a version of a model. From then on no newer one goes live, except with --follow."""
    share = None if canary is None else parse_share(canary)
    keywords = given | reading.model_dump(exclude_unset=True)
    served = promotion.promote(
        model,
        version,
        if_better=if_better,
        canary=share,
        follow=follow,
        show=lambda comparison: results.print(f"{comparison}\n"),
        **keywords,
    )
    results.print(served)


def rollback(model: flags.ModelPath) -> None:
    """End a canary, or else serve the version that was served before this one."""
    results.print(promotion.rollback(model))


def parse_share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise InputError(f"--canary is {brief(text)}. Give a share, such as 0.1 or 10%.") from None
