"""`seqserve audit`."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Option

from seqserve.cli.flags import File, with_flags
from seqserve.cli.output import WRITERS, choose_writer, open_output
from seqserve.core.errors import InputError
from seqserve.io.writing import FORMATS

from .flags import Channels, MultiLabel, WindowedReading

Encoder = Annotated[
    str | None,
    Option("--from", metavar="HUB_ID|FOLDER", help="The encoder that compares texts."),
]
Output = Annotated[
    Path | None, Option(metavar="FILE", help=f"Takes {', '.join(WRITERS)}. By default, prints CSV.")
]


@with_flags
def audit(
    file: File,
    reading: WindowedReading,
    base: Encoder = None,
    output: Output = None,
    multi_label: MultiLabel = False,
    channel: Channels = None,
) -> None:
    """List a file's rows by how doubtful their label is, from out-of-fold predictions."""
    choose_writer(output)  # it refuses an unknown kind of file before the work
    if not file.exists():
        raise InputError(f"{file} does not exist. Check the path.")
    if output and output.resolve() == file.resolve():
        raise InputError(f"--output would replace the input {output}. Choose another name.")

    import pyarrow as pa

    from ..training.audit import audit_labels
    from ..training.targets import Classes, LabelSets

    reading = reading.model_copy(update={"target": tuple(channel or ())})
    table = pa.table(audit_labels(file, reading, LabelSets if multi_label else Classes, base))
    suffix = (output and output.suffix.lower()) or ".csv"
    with open_output(output) as stream:
        if suffix == ".json":
            stream.write(msgspec.json.encode(table.to_pylist()) + b"\n")
        elif suffix == ".jsonl":
            stream.write(msgspec.json.Encoder().encode_lines(table.to_pylist()))
        else:
            next(each for each in FORMATS if each.suffix == suffix).write(stream, [table])
        stream.flush()
