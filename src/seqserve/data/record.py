"""The base of every typed setting and stored description."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Immutable, and a misspelt key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
