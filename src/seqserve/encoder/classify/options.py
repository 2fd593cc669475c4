"""What a caller may ask of a classifier."""

from typing import Annotated

from pydantic import Field, PositiveFloat, StrictBool

from ...core.record import option
from ...routes.route import Count, Options

MAX_EXPLAINED_ITEMS = 256


class SignalOptions(Options):
    sample_rate: PositiveFloat | None = option(
        "Steps a second in the sequences. They are resampled to the model's rate.", "HZ"
    )

    def for_encoding(self) -> "ClassifyOptions":
        """Only the options: the service passes its whole request, which is a subclass."""
        return ClassifyOptions(**{name: getattr(self, name) for name in SignalOptions.model_fields})


class ClassifyOptions(SignalOptions):
    top_k: Count | None = option("Keep the likeliest classes only.", "N")
    explain: bool = Field(False, description="Add the importance of steps or characters.")
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = option(
        "Below this confidence, the label is left empty.", "SHARE"
    )
    window: StrictBool | Count | None = Field(
        None,
        description="Reads each sequence in windows of this many steps, or if true of the length "
        "that the model was trained on, and adds `segments`. A model that was trained on windows "
        "does so for long sequences unless this is false.",
    )

    @property
    def item_limit(self) -> tuple[int, str] | None:
        return (MAX_EXPLAINED_ITEMS, "explain") if self.explain else None
