"""`seqserve compare`, `promote` and `rollback`: choosing the version to serve."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import promotion
from ..core.console import results
from ..core.errors import InputError, quote_value
from ..evaluate.compare import check_comparable, compare_models
from ..kinds import ROUTES
from ..model import load
from . import flags
from .evaluate import EVALUATION, AsJson, ScoredReading
from .flags import Flags, Given, with_flags

COMPARISON = Flags(*(route.evaluation for route in ROUTES.values() if route.command == "predict"))


@with_flags
def compare(
    file: flags.File,
    models: Annotated[list[Path], Argument(metavar="MODELS/NAME[/VERSION]...")],
    given: Annotated[Given, COMPARISON],
    reading: ScoredReading,
    as_json: AsJson = False,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score models on the same rows, and say which differences are more than chance."""
    loaded = [load(path, device=device, precision=precision) for path in models]
    check_comparable(loaded)
    why = f"{models[0]} is a {loaded[0].task.serves}."
    evaluation = COMPARISON.make_record(loaded[0].main_route.evaluation, given, why)
    found = compare_models(loaded, file, reading, evaluation)
    if as_json:
        print(json.dumps(asdict(found), allow_nan=False))
    else:
        results.print(str(found))


IfBetter = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="Only if it beats the served version on rows that neither learned, or in the record "
        "at this path or URL.",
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
        raise InputError(
            f"--canary is {quote_value(text)}. Give a share, such as 0.1 or 10%."
        ) from None
