"""What a caller may ask of a classifier."""

from pydantic import Field

from ...data.record import option
from ..route import Count, Options

MAX_EXPLAINED_ITEMS = 256


class ClassifyOptions(Options):
    top_k: Count | None = option("Keep the likeliest classes only.", "N")
    explain: bool = Field(False, description="Add the importance of steps or characters.")

    @property
    def item_limit(self) -> tuple[int, str] | None:
        return (MAX_EXPLAINED_ITEMS, "explain") if self.explain else None
