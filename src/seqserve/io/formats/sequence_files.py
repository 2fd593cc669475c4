"""Files of sequences that are no tables: `.ts`, ARFF, `.npz`, `.npy`, MATLAB and WAV."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from ...core.arrays import Array, Floats
from ...core.errors import InputError, quote_value
from ..cells import label_text
from ..numbers import is_missing
from ..options import Expected
from ..recordings import Recordings, split_runs
from .streams import explain_damage, open_text

Lines = Iterator[tuple[int, str]]
Case = tuple[Floats, str | None]  # one line of an archive's file: [steps, channels], and its label

STAMPED_VALUE = re.compile(r"\([^()]*,([^(),]*)\)")
QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
ATTRIBUTE = re.compile(rf"({QUOTED}|[^\s{{]+)\s*(.*)")
BEFORE_COMMENT = re.compile(rf"(?:{QUOTED}|[^%])*+")
CELL = re.compile(rf"(?:^|,)((?:{QUOTED}|[^,])*+)")
NUMERIC = re.compile(r"(numeric|real|integer)\b", re.IGNORECASE)  # a range may follow
WEIGHT = re.compile(r",\s*\{[^{}]*\}$")  # of an instance, which is not used
ESCAPED = re.compile(r"""\\(['"%\\])""")

MAX_UNPACKED_BYTES = 4 << 30
VALUE_KEYS = ("x", "values", "data", "sequences", "arr_0")
LABEL_KEYS = ("y", "labels", "label", "target", "arr_1")
RECORD_NUMBER = re.compile(r"^[A-Za-z]\d+_")  # X105_DE_time and X106_DE_time are one channel


def read_content_lines(path: Path, encoding: str | None) -> Lines:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if (line := line.strip()) and line[0] not in "#%":
                yield number, line


def read_tags(path: Path, lines: Lines) -> list[tuple[str, str]]:
    """Reads the header's `@name value` lines. Leaves `lines` at the data."""
    tags: list[tuple[str, str]] = []
    for number, line in lines:
        if not line.startswith("@"):
            raise InputError(
                f"Line {number} of {path} is {quote_value(line)}, and comes before `@data`. "
                "Start a comment with %, or add the header."
            )
        name, *value = line.split(None, 1)
        if name.lower().partition("%")[0] == "@data":
            return tags
        tags.append((name[1:].lower(), "".join(value)))
    raise InputError(f"{path} has no `@data` line. Check that it was saved whole.")


def parse_cells(cells: Sequence[str]) -> Floats:
    try:
        values = np.array(cells, np.float64)
    except ValueError:
        values = np.array([np.nan if is_missing(cell.strip()) else float(cell) for cell in cells])
    if np.isinf(values).any():
        raise ValueError("a value is infinite")
    return values


def parse_case(channels: Sequence[Sequence[str]], where: str) -> Floats:
    """Parses each channel's cells into [steps, channels]. Trailing missing values are padding."""
    try:
        columns = [parse_cells(cells) for cells in channels]
    except ValueError as error:
        raise InputError(f"{where}: {str(error)[:100]}. Write a number, or ? if missing.") from None
    values = np.full((max(map(len, columns)), len(columns)), np.nan)
    for place, column in enumerate(columns):
        values[: len(column), place] = column
    filled = np.flatnonzero(~np.isnan(values).all(1))
    return values[: filled[-1] + 1] if len(filled) else values


def gather_cases(cases: Iterable[Case]) -> Iterator[Recordings]:
    for run in split_runs(cases, itemgetter(0)):
        yield Recordings.from_arrays(*zip(*run, strict=True))


def check_classes(where: object, expected: Expected) -> None:
    """Refuses a file whose targets are numbers, if classes are wanted."""
    if expected.labelled and not expected.numeric:
        raise InputError(
            f"{where} is a regression file: its targets are numbers, not classes. "
            "Group the targets into classes, or give a file with class labels."
        )


def match_declared_label(label: str, declared: Sequence[str], where: str) -> str:
    if label in declared or not declared:
        return label
    for each in declared:
        if each.casefold() == label.casefold():
            return each
    raise InputError(
        f"{where} ends in {quote_value(label)}, and the header's labels are "
        f"{quote_value(list(declared))}. End the line with one of them."
    )


def parse_ts(path: Path, expected: Expected) -> Iterator[Case]:
    """Parses the format of the UCR and UEA archives."""
    lines = read_content_lines(path, expected.encoding)
    tags = {name: value.split() for name, value in read_tags(path, lines)}
    on = {name for name, words in tags.items() if words and words[0].lower() == "true"}
    if "targetlabel" in on:
        check_classes(path, expected)
    for number, line in lines:
        where, label = f"Line {number} of {path}", None
        if "timestamps" in on:
            line = STAMPED_VALUE.sub(r"\1", line)
        parts = line.split(":")
        if on & {"classlabel", "targetlabel"}:
            if len(parts) < 2:
                raise InputError(f"{where} has no label. End it with a colon and the label.")
            label = match_declared_label(parts.pop().strip(), tags.get("classlabel", [])[1:], where)
        yield parse_case([part.split(",") for part in parts], where), label


def strip_comment(line: str) -> str:
    found = BEFORE_COMMENT.match(line) if "%" in line else None
    return found[0].rstrip() if found else line


def split_cells(line: str) -> list[str]:
    """Splits a line at its commas. The cells keep their quotes."""
    if "'" not in line and '"' not in line:
        return line.split(",")
    return CELL.findall(" " + line)


def strip_quotes(cell: str) -> str:
    cell = cell.strip()
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\""
    return ESCAPED.sub(r"\1", cell[1:-1]) if is_quoted else cell


def list_attribute_kinds(tags: list[tuple[str, str]]) -> list[str]:
    """Lists the type of each outer attribute."""
    kinds = []
    nested = False
    for name, value in tags:
        if (
            name == "attribute"
            and not nested
            and (found := ATTRIBUTE.fullmatch(strip_comment(value)))
        ):
            kinds.append(found[2])
            nested = found[2].lower() == "relational"
        nested &= name != "end"
    return kinds


def expand_sparse_line(line: str, zeros: list[str], where: str) -> list[str]:
    """Expands a line such as `{1 0.5, 4 up}`, which gives the cells that differ from `zeros`."""
    cells = zeros.copy()
    for entry in filter(str.strip, split_cells(line[1:].removesuffix("}"))):
        index, *value = entry.split(None, 1)
        if not (value and index.isdecimal() and len(index) < 10 and int(index) < len(cells)):
            raise InputError(
                f"{where} holds {quote_value(entry.strip())}. In a sparse line, write an "
                f"attribute's index, from 0 to {len(cells) - 1}, and then its value."
            )
        cells[int(index)] = value[0]
    return cells


def parse_arff(path: Path, expected: Expected) -> Iterator[Case]:
    """Parses Weka's format: an attribute a step, or a relational one with a line a channel."""
    lines = read_content_lines(path, expected.encoding)
    kinds = list_attribute_kinds(read_tags(path, lines))
    nominal = [place for place, kind in enumerate(kinds) if kind.startswith("{")]
    relational = [place for place, kind in enumerate(kinds) if kind.lower() == "relational"]
    numeric = [place for place, kind in enumerate(kinds) if NUMERIC.match(kind)]
    if not nominal:
        check_classes(path, expected)
    targets = [numeric.pop()] if expected.numeric and expected.labelled and numeric else nominal
    if not relational and not numeric:
        raise InputError(f"{path} declares no numeric attribute. Declare one for each step.")
    # What a sparse line leaves out is 0, or a nominal attribute's first value.
    zeros = [split_cells(kind.strip("{}"))[0] if kind[:1] == "{" else "0" for kind in kinds]
    for number, line in lines:
        where, line = f"Line {number} of {path}", WEIGHT.sub("", strip_comment(line))
        cells = (
            expand_sparse_line(line, zeros, where) if line.startswith("{") else split_cells(line)
        )
        if len(cells) != len(kinds):
            raise InputError(
                f"{where} has {len(cells)} values, and the header has {len(kinds)} attributes. "
                "Write every value, with ? for a missing one."
            )
        if relational:
            channels = [part.split(",") for part in strip_quotes(cells[relational[0]]).split("\\n")]
        else:
            channels = [[cells[place].strip(" '\"") for place in numeric]]
        label = strip_quotes(cells[targets[-1]]) if targets else "?"
        yield parse_case(channels, where), None if label == "?" else label


def as_floats(array: Array, where: object) -> Floats:
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise InputError(f"{where} holds {array.dtype} {array.shape}. It takes real numbers.")
    if np.isinf(array).any():
        raise InputError(f"{where} holds an infinite number. Use NaN for a missing value.")
    return array.astype(np.float64)


def put_steps_first(array: Array, expected: Expected) -> Array:
    """Orders the last two axes as [steps, channels]: by the model's, or else steps are longer."""
    rows, columns = array.shape[-2:]
    count = len(expected.channels)
    swap = rows == count != columns if count in (rows, columns) else rows < columns
    return array.swapaxes(-1, -2) if swap else array


def shape_items(array: Array, path: Path, expected: Expected) -> Floats:
    """Checks an array of many items, and shapes it as [items, steps, channels]."""
    if array.ndim not in (2, 3):
        raise InputError(
            f"{path} has values of shape {array.shape}. "
            "Save [items, steps] or [items, steps, channels]."
        )
    values = as_floats(array, path)
    return values[..., None] if array.ndim == 2 else put_steps_first(values, expected)


def read_npz(path: Path, expected: Expected) -> list[Recordings]:
    fix = "Save plain arrays with numpy.savez(file, X=values, y=labels)."
    with explain_damage(path, "cannot be read", fix):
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
        raise InputError(
            f"{path} holds {quote_value(list(keys.values()))}. Name the arrays X and y."
        )
    expected.on_note(f"Reading {' and '.join(filter(None, chosen))} of {path.name}.")
    items = shape_items(array, path, expected)
    if labels is not None and labels.size != len(items):
        raise InputError(
            f"{path} has {len(items):,} items, and labels of shape {labels.shape}. "
            "Give one label for each item."
        )
    cells = [None] * len(items) if labels is None else labels.ravel().tolist()
    texts = [None if label is None or label != label else label_text(label) for label in cells]
    return [Recordings.from_grid(items, texts)]


def read_npy(path: Path, expected: Expected) -> list[Recordings]:
    """Reads one recording; or, where the shape cannot be one, an item a row."""
    fix = "Save a plain array with numpy.save."
    with explain_damage(path, "cannot be read", fix), path.open("rb") as file:
        array = np.lib.format.read_array(file)
    count = len(expected.channels)
    if array.ndim == 1:
        return [Recordings.from_arrays([as_floats(array, path)[:, None]])]
    if array.ndim == 2 and (count != 1 or 1 in array.shape):
        return [Recordings.from_arrays([put_steps_first(as_floats(array, path), expected)])]
    return [Recordings.from_grid(shape_items(array, path, expected))]


def read_mat(path: Path, expected: Expected) -> list[Recordings]:
    """Reads one recording, whose channels are the longest numeric variables."""
    from scipy.io import loadmat

    fix = "Save it from MATLAB with the -v7 option."
    with path.open("rb") as file, explain_damage(path, "cannot be read", fix):
        variables = loadmat(file)
    arrays = {
        name: put_steps_first(each, Expected())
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
    named = len(signals) > 1 or short != list(signals)
    return [Recordings.from_arrays([values], names=names if named else None)]


def read_wav(path: Path, expected: Expected) -> list[Recordings]:
    """Reads one recording. Its samples run from -1 to 1, whatever the bit depth."""
    from scipy.io import wavfile

    fix = "Save it as PCM or floating-point WAV."
    with explain_damage(path, "cannot be read", fix), warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # about chunks of metadata
        rate, samples = wavfile.read(path)
    values = as_floats(samples, path).reshape(len(samples), -1)
    if samples.dtype.kind != "f":
        values = values / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return [Recordings.from_arrays([values], sample_rate=int(rate))]


READERS: dict[str, Callable[[Path, Expected], Iterable[Recordings]]] = {
    ".ts": lambda path, expected: gather_cases(parse_ts(path, expected)),
    ".arff": lambda path, expected: gather_cases(parse_arff(path, expected)),
    ".npz": read_npz,
    ".npy": read_npy,
    ".mat": read_mat,
    ".wav": read_wav,
}
