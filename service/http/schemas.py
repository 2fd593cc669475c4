"""The bodies of requests and replies, for validation and for OpenAPI.

Items are described here and validated by the library, which also serves Python and the commands.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation

from seqserve.routes.forecast.base import MAX_HORIZON
from seqserve.routes.task import Options

from ..process.settings import MAX_QUANTILES

Channel = list[float | None]
Columns = dict[str, Channel | list[str | None]]
Values = Channel | list[Channel] | Columns


def as_whole(given: object) -> object:
    """In JSON, 24.0 is a whole number."""
    return int(given) if isinstance(given, float) and given.is_integer() else given


Count = Annotated[int, Field(ge=1), BeforeValidator(as_whole)]
Horizon = Annotated[int, Field(ge=1, le=MAX_HORIZON), BeforeValidator(as_whole)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class SequenceItem(Body):
    values: Values = Field(description="One channel, steps of channels, or named channels.")
    id: str | int | None = Field(None, description="Echoed in the answer.")
    timestamps: list[str] | list[float] | None = Field(None, description="One for each step.")
    future: Columns | None = Field(None, description="Covariates known over the horizon.")


class TextItem(Body):
    text: str
    pair: str | None = None
    id: str | int | None = None


class ImageItem(Body):
    image: str = Field(description="A file in base64.")
    id: str | int | None = None


Sequences = Annotated[
    list[SkipValidation[Channel | list[Channel] | SequenceItem]], Field(min_length=1)
]
Texts = Annotated[list[SkipValidation[str | TextItem]], Field(min_length=1)]
Images = Annotated[list[SkipValidation[str | ImageItem]], Field(min_length=1)]


class ModelRequest(Body):
    model: str | None = Field(None, description="Optional when one model fits or is the default.")
    version: str | int | None = Field(None, description="By default the one being served.")
    truncate: bool = Field(True, description="False refuses an item longer than the model reads.")
    sequences: Sequences | None = None

    def options(self) -> Options:
        return Options(truncate=self.truncate)


class ClassifyRequest(ModelRequest):
    texts: Texts | None = None
    images: Images | None = Field(None, description="Files in base64, never URLs.")
    top_k: Count | None = Field(None, description="Keep the likeliest classes only.")
    explain: bool = Field(False, description="Add the importance of steps or characters.")

    def options(self) -> Options:
        return Options(top_k=self.top_k, explain=self.explain, truncate=self.truncate)


class ForecastRequest(ModelRequest):
    horizon: Horizon | None = Field(None, description="Steps ahead. By default the model's own.")
    quantiles: list[Annotated[float, Field(gt=0, lt=1)]] | None = Field(
        None, max_length=MAX_QUANTILES, description="Levels within the range of the model's own."
    )

    def options(self) -> Options:
        levels = None if self.quantiles is None else tuple(self.quantiles)
        return Options(horizon=self.horizon, quantiles=levels, truncate=self.truncate)


class Importance(Body):
    start: int
    end: int
    score: float


class Answer(Body):
    model_config = ConfigDict(extra="allow")

    id: str | int | None = None
    warnings: list[str] = Field([], description="What was done to the input, such as truncation.")


class Prediction(Answer):
    label: str
    confidence: float
    probabilities: dict[str, float]
    importance: list[Importance] | None = None


Path = list[float] | list[list[float]] | dict[str, list[float]]


class Forecast(Answer):
    point: Path = Field(description="The median, in the form that the values had.")
    quantiles: dict[str, Path] = {}
    timestamps: list[str] | list[float] | None = None


class ModelReply(Body):
    model: str
    version: str
    inputs: list[Any] | None = Field(None, description="With `echo`: items as they were read.")


class ClassifyReply(ModelReply):
    predictions: list[Prediction]


class ForecastReply(ModelReply):
    forecasts: list[Forecast]


class ModelSummary(Body):
    name: str
    version: str
    task: Literal["classifier", "forecaster"]
    route: Literal["/classify", "/forecast"]
    field: str = Field(description="The request field that holds its items.")
    device: str
    precision: str
    reason: str = Field(description="Why it runs on this device at this precision.")
    kernels: bool = Field(description="Whether the native kernels are in use.")
    created: str


class ModelList(Body):
    models: list[ModelSummary]


class ModelDetails(ModelSummary):
    versions: list[str] = Field(description="On disk; a request may name any.")
    contract: dict[str, Any] = Field(description="Its labels or channels, lengths and scaling.")
    scores: dict[str, Any] | None = Field(description="Of this graph, on validation data.")
    example: dict[str, Any] = Field(description="A request body that it answers.")


class Health(Body):
    status: Literal["live", "ready"]


class Problem(Body):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    error: str | None = Field(None, description="Repeats `detail` under /v2.")
