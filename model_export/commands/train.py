"""`seqserve train`."""

import typer

from .train_classifier import classifier
from .train_forecaster import forecaster

app = typer.Typer(no_args_is_help=True)
app.command()(classifier)
app.command()(forecaster)
