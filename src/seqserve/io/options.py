"""Where a table comes from, and what a user may say about how to read it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeAlias

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from ..core.record import Record, option

CSV, TSV, TEXT = "text/csv", "text/tab-separated-values", "text/plain"
PARQUET, ARROW = "application/vnd.apache.parquet", "application/vnd.apache.arrow.stream"
EXCEL = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
TABLE_TYPES = (CSV, TSV, TEXT, PARQUET, ARROW, EXCEL)
WINDOWS_A_STEP = 4  # by default, each step of a recording is answered in this many windows


@dataclass(frozen=True, slots=True)
class Body:
    """A table in a request."""

    data: bytes
    media_type: str = CSV  # one of TABLE_TYPES
    charset: str | None = None
    limit: int = 256 << 20  # bytes that Parquet, Arrow or Excel may unpack to
    name: str = "The table"  # in messages

    def __str__(self) -> str:
        return self.name


class Frame(Protocol):
    """A pandas, polars or Arrow table, or a pandas or polars Series."""

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True, slots=True)
class NamedFrame:
    """A data frame in place of a second file. Messages call it by its keyword, such as `test`."""

    frame: Frame
    keyword: str

    def __str__(self) -> str:
        return f"`{self.keyword}`"


Source: TypeAlias = Path | Body | Frame | NamedFrame


def is_table(value: object) -> bool:
    """Whether this is a `Frame`. A Series counts if it holds numbers: it is then one series."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__}
    dtype: Any = getattr(value, "dtype", None)
    if ("pandas", "Series") in kinds:
        return dtype.kind in "iuf"
    if ("polars", "Series") in kinds:
        return bool(dtype.is_numeric())
    return not kinds.isdisjoint(TABLE_CLASSES)


TABLE_CLASSES = {
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("polars", "LazyFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
}

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
]


class Stepping(Record):
    """How the rows of a series become its steps, in a table or in a request's items."""

    frequency: str | None = option(
        "The step, such as 15min, h, D, B (weekdays), W, M, Q, Y or irregular.", "STEP"
    )
    aggregate: Literal["sum", "mean", "count", "last"] | None = option(
        "Makes one step of the rows in each period of `frequency`: sum, mean, count or last.", "HOW"
    )
    fill: float | None = option(
        "The value of a step that has no row, such as 0 for a day without sales.", "VALUE"
    )

    def steps(self) -> dict[str, Any]:
        """Gives these three options as keywords, without those of a subclass."""
        return {"frequency": self.frequency, "aggregate": self.aggregate, "fill": self.fill}


class Reading(Stepping):
    """Flags of `train`, `evaluate` and `predict`, or the query string of a request with a table.

    What is left out is inferred, or taken from the model.
    """

    id: str | None = option("The column that names the series or item. Takes `a,b` too.", "COLUMN")
    time: str | None = option("The column of times. Takes `date,hour` too.", "COLUMN")
    target: Names = option("A column to forecast. Repeat it for several.", "COLUMN", ())
    future: Names = option("A covariate known in advance. Repeat it for several.", "COLUMN", ())
    static: Names = option("A column that is fixed for a series, such as its store.", "COLUMN", ())
    future_file: Path | None = option("A table with the coming values of those.", "FILE")
    label: str | None = option("The column of classes.", "COLUMN")
    text: str | None = option("The column of texts.", "COLUMN")
    pair: str | None = option("The column with the second text of each pair.", "COLUMN")
    keep: Names = option("Columns to copy to the output, as in `a,b`.", "COLUMNS", ())

    date_format: str | None = option("As for strptime, such as %d/%m/%Y.", "FORMAT")
    time_zone: str | None = option("The zone of the times, such as Europe/Berlin.", "ZONE")
    encoding: str | None = option("The encoding of a text file, such as windows-1252.", "NAME")
    decimal: Literal[".", ","] | None = option("The decimal mark: a point or a comma.", "MARK")
    sheet: str | None = option("The sheet of a workbook.", "NAME")
    na: Names = option("A word or number that marks a missing value. May be repeated.", "WORD", ())

    window: PositiveInt | None = option("Reads in windows of N steps, or N tokens of a text.", "N")
    stride: PositiveInt | None = option(
        "Steps or tokens from one window or forecast origin to the next.", "N"
    )
    segments: bool = Field(
        False, description="Answer each recording or text as a whole, with its runs of labels."
    )
    sample_rate: PositiveFloat | None = option(
        "Steps a second. Recordings are resampled to the rate of the training data.", "HZ"
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Expected:
    """What is known of labelled sequences beforehand. It settles what a file leaves open."""

    labelled: bool = True
    numeric: bool = False  # the labels are numbers to predict, and not classes
    multi_label: bool = False  # an item has any number of labels
    channels: tuple[str, ...] = ()  # this and the next six come from a model
    labels: tuple[str, ...] = ()
    steps: int | None = None  # where all of its training items had one length
    columns: Mapping[str, str] = field(default_factory=dict)  # --label, --id and --time in training
    window: int | None = None
    sample_rate: float | None = None
    per_step: bool = False  # a number to predict changes at each step
    encoding: str | None = None
    on_note: Callable[[str], object] = lambda note: None  # hears how the file was understood
