"""The errors of a single time."""

from typing import SupportsInt

from ...core.errors import InputError, brief


class CellError(InputError):
    """One time cannot be read. The caller knows what to call its position."""

    def __init__(self, position: SupportsInt, message: str) -> None:
        super().__init__(message)
        self.position = int(position)


class OrderError(CellError):
    """The first of some dates whose day and month could be either way round."""

    def __init__(self, cell: str) -> None:
        super().__init__(
            0,
            f"is {cell!r}, and no date shows whether the day or the month comes first. Write dates "
            "as 2024-01-31, or state the format, as in --date-format '%d/%m/%Y'.",
        )


def no_such_week(position: SupportsInt, cell: str) -> CellError:
    return CellError(
        position,
        f"is {cell!r}, a week that its year does not have in ISO 8601. If your weeks are numbered "
        "another way, give the date on which each starts.",
    )


def no_time(position: SupportsInt) -> CellError:
    return CellError(position, "has no time. Give it one, or remove it.")


def unreadable(position: SupportsInt, cell: object) -> CellError:
    if int(position) == 0:  # the others may well be spelled the same way
        return CellError(
            0,
            f"is {brief(cell)}, which is not a time in a known spelling. Write it as 2024-01-31 or "
            "2024-01-31T08:00, or state the format, as in --date-format '%d/%b/%Y'.",
        )
    return CellError(
        position,
        f"is {brief(cell)}, which is not a time like the others. Write it as 2024-01-31 or "
        "2024-01-31T08:00, or remove it.",
    )
