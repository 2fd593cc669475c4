"""The one way in for a series classifier's data: any file, folder, body or data frame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ...data.console import progress
from ...data.errors import InputError
from ...data.panel import Panel
from ..folders import list_files
from ..formats.streams import format_suffix
from ..options import Body, Reading, Source
from ..spellings import unify
from ..table import listed
from .archives import read_ts
from .arff import read_arff
from .binary import read_mat, read_npy, read_npz, read_wav
from .example import Example, Expected
from .recordings import Recordings, packed
from .tabular import read_recording, read_tabular
from .windows import cut

READERS: dict[str, Callable[[Path, Expected], Iterator[Example]]] = {
    ".ts": read_ts,
    ".arff": read_arff,
    ".npz": read_npz,
    ".npy": read_npy,
    ".mat": read_mat,
    ".wav": read_wav,
}
RECORDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".npy", ".mat", ".wav")

DEFAULT_WINDOW = 1024
LONGEST_WHOLE = 4096  # longer recordings in a folder are cut into windows unasked
MAX_WINDOW_VALUES = 500_000_000


def read_recordings(source: Source, reading: Reading, expected: Expected) -> Iterator[Recordings]:
    """Whole sequences in pieces, with the channels that the source has."""
    expected = replace(expected, encoding=reading.encoding)
    if isinstance(source, Path) and source.is_dir():
        pieces = packed(read_folder(source, reading, expected))
    elif isinstance(source, Path) and (reader := READERS.get(format_suffix(source))):
        pieces = packed(reader(source, expected))
    else:
        pieces = read_tabular(source, reading, expected)
    done, rate = 0, expected.sample_rate
    for piece in pieces:
        if rate and piece.sample_rate not in (None, rate):
            raise InputError(
                f"{piece.ids[0] or 'The recording'} is sampled at {piece.sample_rate} Hz, and the "
                f"training data at {rate} Hz. Resample it."
            )
        yield replace(piece, first=done)
        done += len(piece)
        rate = rate if expected.channels else rate or piece.sample_rate


def read_folder(folder: Path, reading: Reading, expected: Expected) -> Iterator[Example]:
    """`FOLDER/LABEL/FILE`. Hidden files, READMEs and other kinds of file are passed over."""
    files = [file for file in list_files(folder, RECORDINGS) if file.stem.lower() != "readme"]
    if expected.labelled:
        files = [file for file in files if len(file.parts) > 1]
    if not files:
        raise InputError(
            f"{folder} has no recordings in class folders. Put each class's files "
            f"({', '.join(RECORDINGS)}) in a folder named after the class."
        )
    for file in files:
        path, label = folder / file, file.parts[0] if len(file.parts) > 1 else None
        if reader := READERS.get(path.suffix.lower()):
            found = list(reader(path, expected))
        else:
            try:
                found = examples([read_recording(path, reading, expected)], None, None, False)
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        yield from (replace(each, label=label, id=file.as_posix()) for each in found)


def with_model_channels(
    source: Source, reading: Reading, expected: Expected
) -> Iterator[Recordings]:
    if isinstance(source, Path):  # and so no request
        expected = replace(expected, tell=cache(progress.print))
    pieces = read_recordings(source, reading, expected)
    return (piece.with_channels(expected.channels) for piece in pieces)


def read_for_model(
    source: Source, reading: Reading, expected: Expected, *, labelled: bool
) -> Iterator[tuple[Panel, list[str] | None]]:
    """Panels with the model's channels, cut into windows as its training data was."""
    window = reading.window or expected.window
    if window and reading.stride and isinstance(source, Body) and 16 * reading.stride < window:
        raise InputError(f"`stride` is {reading.stride}. It takes at least a 16th of {window}.")
    done = 0
    for whole in with_model_channels(source, reading, replace(expected, labelled=labelled)):
        items, _ = cut(whole, window, reading.stride, labelled=labelled)
        for panel, labels in replace(items, first=done).panels() if len(items) else ():
            yield panel, labels.tolist() if labelled else None
        done += len(items)


def read_examples(source: Source, reading: Reading, expected: Expected) -> list[Example]:
    """The labelled items that `read_for_model` gives, one by one."""
    pieces = with_model_channels(source, reading, expected)
    return examples(pieces, reading.window or expected.window, reading.stride, True)


def examples(
    pieces: Iterable[Recordings], window: int | None, stride: int | None, labelled: bool
) -> list[Example]:
    """Each sequence or window, as a view of its recording."""
    found = []
    for whole in pieces:
        whole.raise_first()
        items, sources = cut(whole, window, stride, labelled=labelled)
        for index, source in enumerate(sources.tolist()):
            start, stop = int(items.starts[index]), int(items.stops[index])
            example = Example(
                items.values[start:stop],
                items.labels[index],
                items.ids[index],
                items.names,
                items.sample_rate,
                whole.first + source if window else None,
                start - int(whole.starts[source]),
            )
            found.append(example)
    return found


def read_for_training(
    source: Source, reading: Reading, channels: Sequence[str] = ()
) -> tuple[list[Example], tuple[str, ...], int | None]:
    """Labelled examples, their channels, and the window that they were cut with."""
    expected = Expected(channels=tuple(channels), tell=cache(progress.print))
    pieces = list(read_recordings(source, reading, expected))
    if not pieces:
        raise InputError(f"{source} has no sequences. Check that it was saved whole.")
    first = pieces[0].channels
    names = [set(piece.names) for piece in pieces if piece.names]
    shared = tuple(name for name in first if all(name in each for each in names)) or first
    if shared != first:
        expected.tell(f"Reading the channels that every recording has: {listed(shared)}.")
    wanted = reading.target or tuple(channels) or shared
    pieces = [piece.with_channels(wanted) for piece in pieces]

    window = reading.window
    lengths = np.concatenate([piece.stops - piece.starts for piece in pieces])
    in_folder = isinstance(source, Path) and source.is_dir()
    if not window and in_folder and np.median(lengths) > LONGEST_WHOLE:
        window = DEFAULT_WINDOW
    stride = reading.stride or (window and max(1, window // 4))
    if window and stride:
        if int(lengths.sum()) * len(wanted) * window / stride > MAX_WINDOW_VALUES:
            raise InputError(
                f"Windows of {window} every {stride} steps are too many. Raise --stride."
            )
        expected.tell(f"Cutting windows of {window:,} steps, one every {stride:,}.")
    found = examples(pieces, window, stride, True)
    labels = unify((each.label for each in found), expected.tell)
    respelled = zip(found, labels, strict=True)
    return [replace(each, label=label) for each, label in respelled], wanted, window
