"""What a caller may ask of a classifier, a regressor or an embedder."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, StrictBool

from ...core.record import option
from ...io.options import Reading
from ...routes.route import Count, Options

MAX_EXPLAINED_ITEMS = 256


class WindowOptions(Options):
    """How an item becomes the rows that the model reads."""

    sample_rate: PositiveFloat | None = option(
        "Steps a second in the sequences. They are resampled to the model's rate.", "HZ"
    )
    window: StrictBool | Count | None = Field(
        None,
        description="Reads every item in windows of this many steps or tokens, or if true of the "
        "model's own length. By default only long items are, and if false none is.",
    )
    stride: Annotated[Count, Field(le=10**9)] | None = Field(
        None, description="Steps or tokens from one window to the next. By default they overlap."
    )

    @property
    def in_windows(self) -> bool:
        """Whether the caller asked for windows, by name or by an option that needs them."""
        return bool(self.stride if self.window is None else self.window)

    def share_flags(self, reading: Reading) -> tuple[Self, Reading]:
        window = reading.window or reading.segments or self.window
        options = self.model_copy(update={"window": window, "stride": reading.stride})
        if self.window is None:
            return options, reading
        return options, reading.model_copy(update={"segments": True})

    def for_encoding(self) -> "ClassifyOptions":
        """Copies these options alone: the service passes its whole request, which is a subclass."""
        return ClassifyOptions(**{name: getattr(self, name) for name in WindowOptions.model_fields})


class ClassifyOptions(WindowOptions):
    top_k: Count | None = option("Keep the likeliest classes only.", "N")
    explain: bool = Field(False, description="Add the importance of steps or characters.")
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = option(
        "Below this confidence, the label is left empty.", "SHARE"
    )
    normal: str | None = option(
        "The label that means that nothing is wrong. Any other confident segment decides the "
        "answer.",
        "LABEL",
    )

    @property
    def in_windows(self) -> bool:
        return super().in_windows or (self.window is None and self.normal is not None)

    def share_flags(self, reading: Reading) -> tuple[Self, Reading]:
        """With `normal`, a recording is answered as a whole."""
        options, reading = super().share_flags(reading)
        if self.normal is None:
            return options, reading
        return options, reading.model_copy(update={"segments": True})

    @property
    def item_limit(self) -> tuple[int, str] | None:
        return (MAX_EXPLAINED_ITEMS, "explain") if self.explain else None
