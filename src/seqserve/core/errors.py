"""Errors that a user can fix. Each message names the cause and the fix."""

import reprlib

from pydantic import ValidationError


class InputError(ValueError):
    """A mistake in a request, a file or a setting: HTTP 422, or exit status 2."""


class TooLargeError(InputError):
    """Input past a stated limit of size: HTTP 413."""


class BundleError(InputError):
    """A bundle that is missing, damaged or from a newer release."""


def describe_invalid(error: ValidationError) -> str:
    """Pydantic's findings on one line."""
    return "; ".join(
        f"{'.'.join(map(str, found['loc']))}: {found['msg']}".removeprefix(": ")
        for found in error.errors()
    )


_brief = reprlib.Repr()
_brief.maxlist, _brief.maxlevel, _brief.maxstring = 16, 2, 60


def brief(value: object) -> str:
    """A user's value for a message, cut short."""
    return _brief.repr(value)
