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

    def present(self, model: Path) -> list[str]:
        """The promoted versions that are still on disk, latest first."""
        found = [each for each in reversed(self.promoted) if (model / each).is_dir()]
        if self.promoted and not found:
            raise BundleError(
                f"Version {self.promoted[-1]} of {model} was promoted, and is not there. "
                "Copy it back, or choose another with `seqserve promote`."
            )
        return list(dict.fromkeys(found))

    def named(self) -> list[str]:
        return [*self.promoted, *([self.canary.version] if self.canary else [])]


def read_releases(model: Path) -> Releases:
    """Empty for a model of which nothing was ever promoted."""
    try:
        return Releases.model_validate_json((model / RELEASES).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Releases()
    except (OSError, ValidationError) as error:
        cause = describe_invalid(error) if isinstance(error, ValidationError) else error.strerror
        raise BundleError(
            f"{model / RELEASES} cannot be read ({cause}). Delete it, and promote a version again."
        ) from error
