"""`MODELS/NAME/release.json`: the versions that were promoted, and the canary."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from ..core.errors import BundleError, describe_invalid
from ..core.record import Record

RELEASES = "release.json"

Version = Annotated[str, Field(pattern=r"^[0-9]+$")]


class Canary(Record):
    version: Version
    share: float = Field(gt=0, lt=1)  # of the requests


class Releases(Record):
    promoted: tuple[Version, ...] = ()  # oldest first: the last is served, and rollback drops it
    canary: Canary | None = None
    follow_after: Version | None = None  # versions after this one go live by themselves

    @property
    def follows(self) -> bool:
        """Whether new versions go live by themselves."""
        return not self.promoted or self.follow_after is not None

    def list_versions(self) -> list[str]:
        """Lists every version that the file names."""
        others = self.canary.version if self.canary else None, self.follow_after
        return [*self.promoted, *filter(None, others)]


def read_releases(model: Path) -> Releases:
    """Reads `release.json`. A model of which nothing was ever promoted has none."""
    try:
        return Releases.model_validate_json((model / RELEASES).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Releases()
    except (OSError, ValidationError) as error:
        cause = describe_invalid(error) if isinstance(error, ValidationError) else error.strerror
        raise BundleError(
            f"{model / RELEASES} cannot be read ({cause}). Delete it, and promote a version again."
        ) from error
