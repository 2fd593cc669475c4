"""`seqserve compare`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from ..core.console import results
from ..evaluate.compare import check_comparable, compare_models
from ..kinds import ROUTES
from ..model import load
from . import flags
from .evaluate import AsJson, ScoredReading
from .flags import Flags, Given, with_flags

EVALUATION = Flags(*(route.evaluation for route in ROUTES.values() if route.command == "predict"))


@with_flags
def compare(
    file: flags.File,
    models: Annotated[list[Path], Argument(metavar="MODELS/NAME[/VERSION]...")],
    given: Annotated[Given, EVALUATION],
    reading: ScoredReading,
    as_json: AsJson = False,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score models on the same rows, and say which differences are more than chance."""
    loaded = [load(path, device=device, precision=precision) for path in models]
    check_comparable(loaded)
    why = f"{models[0]} is a {loaded[0].task.serves}."
    evaluation = EVALUATION.applied(loaded[0].main_route.evaluation, given, why)
    found = compare_models(loaded, file, reading, evaluation)
    if as_json:
        print(json.dumps(asdict(found), allow_nan=False))
    else:
        results.print(str(found))
