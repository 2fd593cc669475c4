"""Errors that a user can fix. Each message names the cause and the fix."""

import reprlib
from contextvars import ContextVar
from threading import Event

from pydantic import ValidationError

OWN_CHECK = "Value error, "  # Pydantic puts it before the messages of our validators


class InputError(ValueError):
    """A mistake in a request, a file or a setting: HTTP 422, or exit status 2."""


class TooLargeError(InputError):
    """Input past a stated limit of size: HTTP 413."""


class BundleError(InputError):
    """A bundle that is missing, damaged or from a newer release."""


class AbandonedError(BaseException):
    """The client left, or its deadline passed. No handler of bad input may catch this."""


# Set by the service around each piece of work that it hands to a thread.
ABANDONED: ContextVar[Event | None] = ContextVar("abandoned", default=None)


def stop_if_abandoned() -> None:
    """Raises if nobody waits for the work any more. A long loop calls this between its steps."""
    if (abandoned := ABANDONED.get()) and abandoned.is_set():
        raise AbandonedError


def describe_invalid(error: ValidationError) -> str:
    """Puts Pydantic's findings on one line."""
    return "; ".join(
        f"{'.'.join(map(str, found['loc']))}: {found['msg'].removeprefix(OWN_CHECK)}"
        for found in error.errors()
    ).removeprefix(": ")


_brief = reprlib.Repr()
_brief.maxlist, _brief.maxlevel, _brief.maxstring = 16, 2, 60


def quote_value(value: object) -> str:
    """Quotes a user's value for a message, cut short."""
    return _brief.repr(value)
