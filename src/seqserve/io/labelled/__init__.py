"""A series classifier's data: tables, archive files, arrays and folders of recordings."""

from .example import Example, Expected
from .reading import read_examples, read_for_model, read_for_training, read_recordings, read_whole
from .recordings import Recordings

__all__ = [
    "Example",
    "Expected",
    "Recordings",
    "read_examples",
    "read_for_model",
    "read_for_training",
    "read_recordings",
    "read_whole",
]
