"""The client's requests. An option that has no counterpart here may only keep its default."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from seqserve.core.errors import InputError, brief
from seqserve.forecaster.options import MAX_QUANTILES, Horizon

from ..decoding import Message

Percent = Annotated[float, Field(ge=0, lt=100)]
Size = Annotated[int, Field(ge=1, le=2**31)]

NO_TUNING = "A served model does not learn. Make one with `seqserve train forecaster`."
NO_CONTRIBUTIONS = "Forecasts are not split by feature."
APART = "Each series is read alone. Send series that move together as channels to /{}."


class Series(Message):
    """All series end to end. Each list of `X` is one covariate."""

    y: list[float | None]
    sizes: Annotated[list[Size], Field(min_length=1)]
    X: list[list[Any]] | None = None
    X_future: list[list[Any]] | None = None  # the coming values of the first covariates
    categorical_exog: list[NonNegativeInt] | None = None
    start_datetime: list[str] | None = None


class Request(Message):
    # By name: the reason why it may not differ from its default.
    lacking: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("finetune_steps", "finetune_depth", "finetune_loss"), NO_TUNING),
        **dict.fromkeys(("feature_contributions", "feature_contributions_type"), NO_CONTRIBUTIONS),
        "finetuned_model_id": "Pass a served model's name as `model`.",
        "clean_ex_first": "Each model has one way to read covariates.",
        "model_parameters": "Models take no parameters in a request.",
        "multivariate": APART.format("forecast"),
        "threshold_method": APART.format("anomalies"),
    }

    series: dict[str, Any]  # a `Series`, which is too large to check on the event loop
    model: str | None = None
    freq: str | None = None
    clean_ex_first: bool = True
    multivariate: bool = False
    finetune_steps: int = 0
    finetune_depth: int = 1
    finetune_loss: str = "default"
    finetuned_model_id: str | None = None
    model_parameters: dict[str, Any] | None = None

    def check_supported(self) -> None:
        for name, field in type(self).model_fields.items():
            if name in self.lacking and (given := getattr(self, name)) not in (field.default, {}):
                raise InputError(f"{name}: {brief(given)} is not supported. {self.lacking[name]}")


class Forecasting(Request):
    h: Horizon
    level: Annotated[list[Percent], Field(max_length=MAX_QUANTILES // 2)] | None = None
    feature_contributions: bool = False
    feature_contributions_type: str = "shapley"


class CrossValidation(Forecasting):
    n_windows: Size = 1
    step_size: Size | None = None
    hist_exog: list[NonNegativeInt] | None = None  # the covariates that are not known in advance
    refit: bool = True  # of a fine-tuning, so with none it means nothing
    full_history: bool = False  # in-sample values: as many windows as each series holds


class Detection(Request):
    level: Annotated[float, Field(ge=50, lt=100)] = 99


class OnlineDetection(Detection):
    lacking: ClassVar[dict[str, str]] = Request.lacking | {
        "step_size": "Each step is scored from all the steps before it. Leave it out."
    }

    detection_size: PositiveInt
    h: PositiveInt  # the client must send one
    step_size: int | None = None
    threshold_method: str = "univariate"
    hist_exog: list[NonNegativeInt] | None = None
    refit: bool = False
