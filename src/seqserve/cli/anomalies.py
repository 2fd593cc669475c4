"""`seqserve anomalies`."""

from typing import Annotated

from ..anomalies.options import AnomalyOptions
from ..io.options import Stepping
from ..model import load
from . import flags
from .flags import Flags, with_flags
from .output import Output
from .predict import Plot, ReadingFlags, answer_file


@with_flags
def anomalies(
    model: flags.ModelPath,
    file: flags.File,
    options: Annotated[
        AnomalyOptions, Flags(AnomalyOptions, without=("truncate", *Stepping.model_fields))
    ],
    reading: ReadingFlags,
    output: Output = None,
    plot: Plot = None,
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
) -> None:
    """Score each step of the series in a file, from the steps before it. Takes any forecaster."""
    loaded = load(model, device=device, precision=precision)
    answer_file(loaded, loaded.route("anomalies"), file, reading, options, output, plot)
