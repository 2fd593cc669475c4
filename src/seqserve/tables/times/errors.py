"""The errors of a single time."""

from ...data.errors import InputError, brief


class CellError(InputError):
    """One time cannot be read. The caller knows what to call its position."""

    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = int(position)


def no_time(position: int) -> CellError:
    return CellError(position, "has no time. Give it one, or remove it.")


def unreadable(position: int, cell: object) -> CellError:
    return CellError(
        position,
        f"is {brief(cell)}, which is not a time like the others. Write it as 2024-01-31 or "
        "2024-01-31T08:00, or remove it.",
    )
