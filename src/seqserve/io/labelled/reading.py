"""The one way in for a series classifier's data: any file, folder, body or data frame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ...core.arrays import Array
from ...core.console import progress
from ...core.errors import InputError, TooLargeError
from ...core.panel import Panel
from ...core.times import Times
from ..cells import Tell, unify
from ..formats.reading import holds_parts
from ..formats.streams import format_suffix, list_files
from ..options import WINDOWS_A_STEP, Body, Reading, Source
from ..table import listed
from .archives import read_ts
from .arff import read_arff
from .binary import read_mat, read_npy, read_npz, read_wav
from .example import Example, Expected
from .recordings import Recordings, packed
from .tabular import read_recording, read_tabular
from .windows import cut, training_windows

READERS: dict[str, Callable[[Path, Expected], Iterator[Example]]] = {
    ".ts": read_ts,
    ".arff": read_arff,
    ".npz": read_npz,
    ".npy": read_npy,
    ".mat": read_mat,
    ".wav": read_wav,
}
RECORDINGS = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".npy", ".mat", ".wav")

WINDOW_BYTES = 512  # what a window takes, besides its values and its id
MAX_WINDOW_VALUES = 500_000_000


def read_recordings(source: Source, reading: Reading, expected: Expected) -> Iterator[Recordings]:
    """Whole sequences in pieces, with the channels that the source has."""
    expected = replace(expected, encoding=reading.encoding)
    if isinstance(source, Path) and source.is_dir() and not holds_parts(source):
        pieces = packed(read_folder(source, reading, expected))
    elif isinstance(source, Path) and (reader := READERS.get(format_suffix(source))):
        pieces = packed(reader(source, expected))
    else:
        pieces = read_tabular(source, reading, expected)
    done = 0
    for piece in pieces:
        yield replace(piece, first=done, sample_rate=reading.sample_rate or piece.sample_rate)
        done += len(piece)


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
                whole = read_recording(path, reading, expected)
                found = examples(whole, whole, np.arange(len(whole)))
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        yield from (replace(each, label=label, id=file.as_posix()) for each in found)


def with_model_channels(
    source: Source, reading: Reading, expected: Expected
) -> Iterator[Recordings]:
    pieces = read_recordings(source, reading, expected)
    return (piece.with_channels(expected.channels) for piece in pieces)


def at_rate(pieces: Iterable[Recordings], rate: float | None, tell: Tell) -> Iterator[Recordings]:
    for piece in pieces:
        if rate and piece.sample_rate not in (None, rate):
            tell(f"Resampling from {piece.sample_rate:g} to {rate:g} Hz.")
        yield piece.at_rate(rate)


def model_windows(
    source: Source, reading: Reading, expected: Expected
) -> Iterator[tuple[Recordings, Recordings, Array]]:
    """Pieces with the model's channels and rate, their windows, and the recording of each."""
    if isinstance(source, Path):  # and so no request
        expected = replace(expected, tell=cache(progress.print))
    pieces = with_model_channels(source, reading, expected)
    for whole in at_rate(pieces, expected.sample_rate, expected.tell):
        window, stride = (
            steps and max(1, round(steps / whole.pace))
            for steps in (reading.window, reading.stride)
        )
        window = window or expected.window
        if window and stride and isinstance(source, Body) and 16 * stride < window:
            raise InputError(f"`stride` is {stride}. It takes at least a 16th of {window}.")
        if window and isinstance(source, Body):
            check_windows(source, whole, stride or max(1, window // WINDOWS_A_STEP))
        labelled, per_step = expected.labelled, expected.per_step
        yield whole, *cut(whole, window, stride, labelled=labelled, per_step=per_step)


def check_windows(body: Body, whole: Recordings, stride: int) -> None:
    """Refuses a request's windows before they are cut. Each repeats its recording's id."""
    counts = (whole.stops - whole.starts) // stride
    if counts @ [WINDOW_BYTES + 4 * len(str(id)) for id in whole.ids] > body.limit:
        raise TooLargeError(
            f"The table makes {counts.sum():,} windows, which is too many with their ids. "
            "Make `window` or `stride` larger, or send less at once."
        )


def read_for_model(
    source: Source, reading: Reading, expected: Expected, *, labelled: bool
) -> Iterator[tuple[Panel, list[str] | None]]:
    """Panels with the model's channels, cut into windows as its training data was."""
    done, notes = 0, list[str]()
    expected = replace(expected, labelled=labelled, tell=cache(notes.append))
    for _, items, _ in model_windows(source, reading, expected):
        for panel, labels in replace(items, first=done).panels() if len(items) else ():
            panel.roster.layout = " ".join(notes)
            yield panel, labels.tolist() if labelled else None
        done += len(items)


def read_whole(
    source: Source, reading: Reading, expected: Expected
) -> Iterator[tuple[Panel, float | None, dict[int, Times]]]:
    """Whole recordings with the model's channels, their rate, and their times by place."""
    if isinstance(source, Path):
        expected = replace(expected, tell=cache(progress.print))
    for whole in with_model_channels(source, reading, replace(expected, labelled=False)):
        for panel, _ in whole.panels():
            times, first = {}, panel.roster.first - whole.first
            if whole.times is not None:
                for place in panel.places.tolist():
                    rows = slice(whole.starts[first + place], whole.stops[first + place])
                    times[place] = whole.times[rows]
            yield panel, whole.sample_rate, times


def read_examples(source: Source, reading: Reading, expected: Expected) -> list[Example]:
    """The labelled items that `read_for_model` gives, one by one."""
    return [each for found in model_windows(source, reading, expected) for each in examples(*found)]


def examples(whole: Recordings, items: Recordings, sources: Array) -> list[Example]:
    """Each sequence or window that `cut` gave, as a view of its recording."""
    whole.raise_first()
    found = []
    for index, source in enumerate(sources.tolist()):
        start, stop = int(items.starts[index]), int(items.stops[index])
        example = Example(
            items.values[start:stop],
            items.labels[index],
            items.ids[index],
            items.names,
            items.sample_rate,
            None if items is whole else whole.first + source,
            start - int(whole.starts[source]),
        )
        found.append(example)
    return found


def read_for_training(
    source: Source,
    reading: Reading,
    channels: Sequence[str] = (),
    *,
    numeric: bool = False,
    multi_label: bool = False,
) -> tuple[list[Example], tuple[str, ...], int | None]:
    """Labelled examples at the first one's rate, their channels, and the window that cut them."""
    expected = Expected(numeric=numeric, channels=tuple(channels), tell=cache(progress.print))
    expected = replace(expected, multi_label=multi_label)
    pieces = list(read_recordings(source, reading, expected))
    if not pieces:
        raise InputError(f"{source} has no sequences. Check that it was saved whole.")
    first = pieces[0].channels
    names = [set(piece.names) for piece in pieces if piece.names]
    shared = tuple(name for name in first if all(name in each for each in names)) or first
    if shared != first:
        expected.tell(f"Reading the channels that every recording has: {listed(shared)}.")
    wanted = reading.target or tuple(channels) or shared
    chosen = (piece.with_channels(wanted) for piece in pieces)
    pieces = list(at_rate(chosen, pieces[0].sample_rate, expected.tell))

    per_step = numeric and any(piece.step_labels is not None for piece in pieces)
    lengths = np.concatenate([piece.stops - piece.starts for piece in pieces])
    in_folder = isinstance(source, Path) and source.is_dir()
    window, stride = training_windows(reading, lengths, per_step=per_step, in_folder=in_folder)
    if window and stride:
        if int(lengths.sum()) * len(wanted) * window / stride > MAX_WINDOW_VALUES:
            raise InputError(
                f"Windows of {window} every {stride} steps are too many. Raise --stride."
            )
        expected.tell(f"Cutting windows of {window:,} steps, one every {stride:,}.")
    found = [
        example
        for whole in pieces
        for example in examples(
            whole, *cut(whole, window, stride, labelled=True, per_step=per_step)
        )
    ]
    if numeric or multi_label:
        return found, wanted, window
    labels = unify((each.label for each in found), expected.tell)
    respelled = zip(found, labels, strict=True)
    return [replace(each, label=label) for each, label in respelled], wanted, window
