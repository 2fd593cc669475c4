"""Why the engine cannot take a request. Each transport gives these its own status."""


class UnknownModelError(Exception):
    """No such model or version."""


class NotReadyError(Exception):
    """The model cannot answer now, and may later."""


class OverloadedError(Exception):
    """Too much work is waiting."""

    def __init__(self, message: str = "The model's queue is full. Try again shortly.") -> None:
        super().__init__(message)
