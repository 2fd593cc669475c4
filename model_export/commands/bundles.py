"""`seqserve import` and `seqserve export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from seqserve.core.console import results

from .flags import Out, Promote

Data = Annotated[
    Path | None,
    Option(metavar="FILE", help="Real, labelled inputs for calibrating and checking INT8."),
]


def import_(
    source: Annotated[
        str, Argument(metavar="HUB_ID|FOLDER", help="A hub id may end in @revision.")
    ],
    out: Out,
    data: Data = None,
    blend: Annotated[
        bool, Option(help="Blend Chronos with classical forecasts, or let it answer alone.")
    ] = True,
    promote: Promote = False,
) -> None:
    """Make a bundle from a text or image classifier, a cross-encoder, a sentence-transformers
    model, or Chronos."""
    from ..api import import_model

    results.print(import_model(source, out, data=data, blend=blend, promote=promote).folder)


def export(
    model: Annotated[Path, Argument(metavar="MODELS/NAME")],
    data: Data = None,
    cuda_int8: Annotated[
        bool,
        Option("--cuda-int8", help="Add a CUDA graph with INT8 weights: smaller, but slower."),
    ] = False,
    promote: Promote = False,
) -> None:
    """Export a new version from a model's stored weights."""
    from ..api import export_model

    results.print(export_model(model, data=data, cuda_int8=cuda_int8, promote=promote).folder)
