"""The one way in for a series classifier's data: any file or folder, as examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median

from ..data.console import progress
from ..data.errors import InputError
from ..routes.classify.series import SeriesContract, default_channels
from .archives import read_arff, read_ts
from .binary import read_mat, read_npy, read_npz, read_wav
from .example import Example, Expected, windows
from .folders import list_files
from .header import simple
from .labelled_tables import read_recording, read_tabular
from .options import Reading, Source
from .spellings import unify
from .table import listed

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


def read_examples(source: Source, reading: Reading, expected: Expected) -> Iterator[Example]:
    if isinstance(source, Path) and source.is_dir():
        return read_folder(source, reading, expected)
    if isinstance(source, Path) and (reader := READERS.get(source.suffix.lower())):
        return reader(source, expected)
    return read_tabular(source, reading, expected)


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
            examples = list(reader(path, expected))
        else:
            try:
                examples = list(read_recording(path, reading, expected))
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
        yield from (replace(each, label=label, id=file.as_posix()) for each in examples)


def with_channels(example: Example, wanted: Sequence[str], number: int) -> Example:
    """The wanted channels in order: by name where both sides have names, or else by position."""
    count = example.values.shape[1]
    names = example.channels or default_channels(count)
    if names == wanted:
        return example
    places = {simple(name): place for place, name in enumerate(names)}
    if all(simple(name) in places for name in wanted):
        values = example.values[:, [places[simple(name)] for name in wanted]]
        return replace(example, values=values, channels=tuple(wanted))
    if count == len(wanted) and (count == 1 or default_channels(count) in (names, wanted)):
        return example
    raise InputError(
        f"Sequence {example.id or number + 1} has {count} channel(s), {listed(names)}. "
        f"It needs {len(wanted)}: {listed(wanted)}."
    )


def cut(
    examples: Iterable[Example], window: int | None, stride: int | None, *, labelled: bool
) -> Iterator[Example]:
    """Windows where they are asked for. With `labelled`, every result has a label."""
    for number, example in enumerate(examples):
        name = f"Sequence {example.id or number + 1}"
        if labelled and example.step_labels is not None and not window:
            raise InputError(
                f"{name} has several labels. Name the column that tells the sequences apart with "
                "--id, or label windows by their last step with --window STEPS."
            )
        if labelled and example.step_labels is None and example.label is None:
            raise InputError(f"{name} has no label. Give every sequence one, or remove it.")
        if not window:
            yield example
            continue
        pieces = windows(example, number, window, stride or window)
        yield from (piece for piece in pieces if piece.label is not None or not labelled)


def read_for_model(
    source: Source, reading: Reading, contract: SeriesContract, *, labelled: bool
) -> Iterator[Example]:
    """Examples with the model's channels, cut into windows as its training data was."""
    steps = contract.max_steps if contract.min_steps == contract.max_steps else None
    expected = Expected(labelled, contract.channels, contract.labels, steps, contract.columns)
    if isinstance(source, Path):  # and so no request
        expected = replace(expected, tell=cache(progress.print))

    def checked() -> Iterator[Example]:
        for number, example in enumerate(read_examples(source, reading, expected)):
            check_rate(example, contract.sample_rate)
            yield with_channels(example, contract.channels, number)

    window = reading.window or contract.window
    if window and reading.stride and not isinstance(source, Path) and 16 * reading.stride < window:
        raise InputError(f"`stride` is {reading.stride}. It takes at least a 16th of {window}.")
    return cut(checked(), window, reading.stride, labelled=labelled)


def check_rate(example: Example, rate: int | None) -> None:
    if rate and example.sample_rate not in (None, rate):
        raise InputError(
            f"{example.id or 'The recording'} is sampled at {example.sample_rate} Hz, and the "
            f"training data at {rate} Hz. Resample it."
        )


def read_for_training(
    path: Path, reading: Reading, channels: Sequence[str] = ()
) -> tuple[list[Example], tuple[str, ...], int | None]:
    """Labelled examples, their channels, and the window that they were cut with."""
    expected = Expected(channels=tuple(channels), tell=cache(progress.print))
    examples = list(read_examples(path, reading, expected))
    if not examples:
        raise InputError(f"{path} has no sequences. Check that it was saved whole.")
    first = examples[0].channels or default_channels(examples[0].values.shape[1])
    names = [set(each.channels) for each in examples if each.channels]
    shared = tuple(name for name in first if all(name in each for each in names)) or first
    if shared != first:
        expected.tell(f"Reading the channels that every recording has: {listed(shared)}.")
    wanted = reading.target or tuple(channels) or shared
    for example in examples:
        check_rate(example, examples[0].sample_rate)
    labels = unify((each.label for each in examples), expected.tell)
    examples = [
        with_channels(replace(each, label=labels[number]), wanted, number)
        for number, each in enumerate(examples)
    ]

    window, lengths = reading.window, [len(each.values) for each in examples]
    if not window and path.is_dir() and median(lengths) > LONGEST_WHOLE:
        window = DEFAULT_WINDOW
    stride = reading.stride or (window and max(1, window // 4))
    if window and stride:
        if sum(lengths) * len(wanted) * window / stride > MAX_WINDOW_VALUES:
            raise InputError(
                f"Windows of {window} every {stride} steps are too many. Raise --stride."
            )
        expected.tell(f"Cutting windows of {window:,} steps, one every {stride:,}.")
    return list(cut(examples, window, stride, labelled=True)), wanted, window
