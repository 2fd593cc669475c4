"""Sequences in binary files: `.npz`, `.npy`, MATLAB and WAV."""

import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np

from ...core.arrays import Array, Floats
from ...core.errors import InputError, brief
from ..cells import label_text
from .archives import without_padding
from .example import Example, Expected

MAX_UNPACKED_BYTES = 4 << 30
VALUE_KEYS = ("x", "values", "data", "sequences", "arr_0")
LABEL_KEYS = ("y", "labels", "label", "target", "arr_1")
RECORD_NUMBER = re.compile(r"^[A-Za-z]\d+_")  # X105_DE_time and X106_DE_time are one channel
DAMAGE: tuple[type[Exception], ...] = (
    *(ValueError, TypeError, LookupError, EOFError, OSError, MemoryError, OverflowError),
    *(SyntaxError, TokenError, RuntimeError, BadZipFile, struct.error, zlib.error),
)


@contextmanager
def decoding(path: Path, fix: str, *others: type[Exception]) -> Iterator[None]:
    faults = DAMAGE + others
    try:
        yield
    except faults as error:
        if isinstance(error, InputError | FileNotFoundError):
            raise
        raise InputError(f"{path} cannot be read ({str(error)[:120]}). {fix}") from None


def as_floats(array: Array, where: object) -> Floats:
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise InputError(f"{where} holds {array.dtype} {array.shape}. It takes real numbers.")
    if np.isinf(array).any():
        raise InputError(f"{where} holds an infinite number. Use NaN for a missing value.")
    return array.astype(np.float64)


def steps_first(array: Array, expected: Expected) -> Array:
    """Orders the last two axes as [steps, channels]: by the model's, or else steps are longer."""
    rows, columns = array.shape[-2:]
    count = len(expected.channels)
    swap = rows == count != columns if count in (rows, columns) else rows < columns
    return array.swapaxes(-1, -2) if swap else array


def many_examples(array: Array, path: Path, expected: Expected) -> list[Floats]:
    if array.ndim not in (2, 3):
        raise InputError(
            f"{path} has values of shape {array.shape}. "
            "Save [items, steps] or [items, steps, channels]."
        )
    values = as_floats(array, path)
    values = values[..., None] if array.ndim == 2 else steps_first(values, expected)
    return [without_padding(each) for each in values]


def read_npz(path: Path, expected: Expected) -> Iterator[Example]:
    with decoding(path, "Save plain arrays with numpy.savez(file, X=values, y=labels)."):
        with ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over 4 GiB. Split it, or use a folder.")
        with np.load(path) as file:
            keys = {key.lower(): key for key in file}
            # Of a file with both parts, training reads the one, and a trained model the other.
            parts = ("test", "train") if expected.labels else ("train", "test")
            part = next((each for each in parts if f"x_{each}" in keys), None)
            wanted = ([f"x_{part}"], [f"y_{part}"]) if part else (VALUE_KEYS, LABEL_KEYS)
            chosen = [next((keys[n] for n in names if n in keys), None) for names in wanted]
            found = [None if key is None else np.asarray(file[key]) for key in chosen]
    array, labels = found
    if array is None or (labels is None and expected.labelled):
        raise InputError(f"{path} holds {brief(list(keys.values()))}. Name the arrays X and y.")
    expected.tell(f"Reading {' and '.join(filter(None, chosen))} of {path.name}.")
    items = many_examples(array, path, expected)
    if labels is not None and labels.size != len(items):
        raise InputError(
            f"{path} has {len(items):,} items, and labels of shape {labels.shape}. "
            "Give one label for each item."
        )
    cells = [None] * len(items) if labels is None else labels.ravel().tolist()
    for values, label in zip(items, cells, strict=True):
        yield Example(values, None if label is None or label != label else label_text(label))


def read_npy(path: Path, expected: Expected) -> Iterator[Example]:
    """One recording; or, where the shape cannot be one, an item a row."""
    with decoding(path, "Save a plain array with numpy.save."), path.open("rb") as file:
        array = np.lib.format.read_array(file)
    count = len(expected.channels)
    if array.ndim == 1:
        yield Example(as_floats(array, path)[:, None])
    elif array.ndim == 2 and (count != 1 or 1 in array.shape):
        yield Example(steps_first(as_floats(array, path), expected))
    else:
        yield from map(Example, many_examples(array, path, expected))


def read_mat(path: Path, expected: Expected) -> Iterator[Example]:
    """The longest numeric variables are the channels."""
    from scipy.io import loadmat, matlab

    fix = "Save it from MATLAB with the -v7 option."
    with path.open("rb") as file, decoding(path, fix, matlab.MatReadError):
        variables = loadmat(file)
    arrays = {
        name: steps_first(each, Expected())
        for name, each in sorted(variables.items())
        if isinstance(each, np.ndarray) and each.ndim == 2 and each.dtype.kind in "biuf"
    }
    if not arrays:
        raise InputError(f"{path} holds no numeric vector or matrix. Save the signal as one.")
    steps = max(map(len, arrays.values()))
    signals = {name: each for name, each in arrays.items() if len(each) == steps}
    short = [RECORD_NUMBER.sub("", name) for name in signals]
    stems = short if len(set(short)) == len(short) else list(signals)
    names = tuple(
        stem if each.shape[1] == 1 else f"{stem}_{column + 1}"
        for stem, each in zip(stems, signals.values(), strict=True)
        for column in range(each.shape[1])
    )
    values = as_floats(np.hstack(list(signals.values())), path)
    yield Example(values, channels=names if len(signals) > 1 or short != list(signals) else None)


def read_wav(path: Path, expected: Expected) -> Iterator[Example]:
    """Samples run from -1 to 1, whatever the bit depth."""
    from scipy.io import wavfile

    fix = "Save it as PCM or floating-point WAV."
    with decoding(path, fix, UnboundLocalError, ZeroDivisionError), warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about chunks of metadata
        rate, samples = wavfile.read(path)
    values = as_floats(samples, path).reshape(len(samples), -1)
    if samples.dtype.kind != "f":
        values = values / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    yield Example(values, sample_rate=int(rate))
