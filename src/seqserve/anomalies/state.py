"""The `state` that lets a caller send only a series' new steps: its format, and its checks."""

import binascii
import struct
import zlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.frequency import Frequency, parse_frequency
from ..core.grid import arrange
from ..core.panel import Panel, offsets_of
from ..core.times import DAY, MOMENT, SECOND, Times
from ..runtime.kernels import call_native, load_library

VERSION = 1  # raise it with any change to the numbers of `kernels/anomalies`, or to their meaning
MAGIC = b"SQAS"
# The magic, the version, a checksum of all that follows it, the channels, a checksum of their
# names, the length of the frequency's name, the kind of time, and the last time: instant and wall.
HEADER = struct.Struct("<4sIIIIIqdd")
CHECKED_FROM = 12
NO_TIMES, NUMBERS, DATES = -2, -1, 0  # the kinds of time. Unix time has its units in a second
MEMORY_STEPS = 4096  # codes for each channel
MAX_ROWS = 2**40
SETTLED_ROWS = 10  # until a series has these, later times may still show another frequency
MOMENTS = np.array(["0001-01-03", "9999-12-29"], MOMENT).astype(np.int64).astype(float)
AGAIN = "Send the series' history again, without `state`."
DAMAGED = f"`state` is damaged. {AGAIN}"
NO_COVARIATES = "a `state` does not hold covariates that are known in advance. Use `last` instead."


@dataclass(frozen=True, slots=True)
class State:
    """All that the detector knows of one series."""

    frequency: Frequency | None
    time_kind: int
    last_time: tuple[float, float]
    numbers: Floats  # the first counts the rows that it has read
    codes: Array

    @property
    def is_settled(self) -> bool:
        return bool(self.numbers[0] >= SETTLED_ROWS)


def require_detector() -> None:
    if load_library() is None:
        raise InputError(
            "Anomaly scores need the compiled kernels, which did not load. Install seqserve again "
            "on this machine; `seqserve info` shows whether they load."
        )


def decode_state(text: object, panel: Panel, size: int) -> State:
    """Decodes and checks the state of a series of this panel, which has `size` numbers."""
    try:
        data = memoryview(binascii.a2b_base64(text, strict_mode=True))  # type: ignore[arg-type]
        magic, version, checksum, channels, names, named, kind, *last = HEADER.unpack_from(data)
    except (ValueError, TypeError, struct.error):
        magic = b""
    if magic != MAGIC:
        raise InputError("`state` takes the string of an earlier answer, unchanged.")
    if version != VERSION:
        raise InputError(f"`state` has version {version}, and this is {VERSION}. {AGAIN}")
    if checksum != zlib.crc32(data[CHECKED_FROM:]):
        raise InputError(DAMAGED)
    if (channels, names) != (panel.values.shape[1], hash_names(panel)):
        raise InputError(
            "`state` is of a series with other channels. Keep their names and their order."
        )
    middle = HEADER.size + 8 * size
    end = middle + 2 * MEMORY_STEPS * channels
    if len(data) != end + named:
        raise InputError(DAMAGED)
    numbers = np.frombuffer(data[HEADER.size : middle], "<f8")
    low, high = MOMENTS if kind >= DATES else (-1e19, 1e19)
    if not (
        np.isfinite(numbers).all()
        and 0 < numbers[0] < MAX_ROWS
        and kind in (NO_TIMES, NUMBERS, DATES, 1, 10**3, 10**6, 10**9)
        and low <= last[0] <= high
        and abs(last[1] - last[0]) < DAY
    ):
        raise InputError(DAMAGED)
    frequency = parse_frequency(str(data[end:], "ascii", "replace")) if named else None
    codes = np.frombuffer(data[middle:end], np.uint16)
    return State(frequency, kind, (last[0], last[1]), numbers, codes)


@dataclass(slots=True, kw_only=True)
class Resumed(Panel):
    """The new steps of series that have a state."""

    states: Mapping[int, State] = field(default_factory=dict)  # by place in the roster


def hash_names(panel: Panel) -> int:
    names = panel.names if panel.form == "named" and panel.values.shape[1] > 1 else None
    return zlib.crc32("\0".join(names or ()).encode(errors="replace"))


def pack_times(times: Times) -> Floats:
    """Gives [steps, 2]: each time's instant and wall clock, as the detector holds them."""
    return np.column_stack([times.instants, times.wall]).view(times.ticks.dtype).astype(float)


def unpack_times(numbers: Floats, like: Times) -> Times:
    """Reverses `pack_times`. Numbers that a forged state holds still give valid times."""
    instants, wall = numbers.T
    if not like.dated:
        return Times.from_naive(instants)
    offsets = np.where(like.zone is None, 0, (wall - instants).clip(SECOND - DAY, DAY - SECOND))
    ticks = instants.clip(*MOMENTS).astype(np.int64)
    wall = ticks + offsets.astype(np.int64)
    return replace(like, instants=ticks.view(MOMENT), wall=wall.view(MOMENT))


def resume(panel: Panel, texts: Mapping[int, object], steps: dict[str, Any]) -> Iterator[Resumed]:
    """Puts new steps on their series' grids. Any that were skipped since its state are missing.

    `texts` are the states by place, and `steps` are the caller's options for `arrange`.
    """
    require_detector()
    size, states = call_native("state_numbers", panel.values.shape[1]), {}
    alike: dict[Hashable, list[int]] = {}
    for index, place in enumerate(panel.places.tolist()):
        try:
            states[place] = state = decode_state(texts[place], panel, size)
        except InputError as error:
            panel.roster.refuse(place, str(error))
        else:
            alike.setdefault((state.frequency, state.time_kind, state.is_settled), []).append(index)
    if panel.future or steps["aggregate"]:
        message = "`aggregate` would split a period between two calls. Add up the rows first."
        panel.refuse(True, NO_COVARIATES if panel.future else message)
        return
    for indices in alike.values():
        part = panel.take(np.array(indices))
        state = states[part.places[0]]
        if part.times is None or state.time_kind == NO_TIMES:
            groups = arrange(replace(part, frequency=state.frequency), repeats=True, **steps)
        else:
            groups = arrange_after(part, states, steps)
        for each in groups:
            yield Resumed(**{f.name: getattr(each, f.name) for f in fields(each)}, states=states)


def arrange_after(panel: Panel, states: Mapping[int, State], steps: dict[str, Any]) -> list[Panel]:
    """Arranges each series behind an empty row at its state's last time, then drops that row."""
    state, times = states[panel.places[0]], panel.times
    assert times is not None
    # A few numbers may look like Unix time where the whole series did not, or the reverse.
    if state.time_kind == NUMBERS:
        times = times.as_given()
    elif state.time_kind > DATES and not times.dated:
        ticks = (times.instants * SECOND / state.time_kind).clip(*MOMENTS).round().astype(np.int64)
        times = replace(Times.from_naive(ticks.view(MOMENT)), epoch=state.time_kind)
    if times.dated != (state.time_kind >= DATES):
        panel.refuse(True, "its times are of another kind than those that its `state` has read.")
        return []
    last = unpack_times(
        np.array([states[place].last_time for place in panel.places.tolist()]), times
    )
    early = np.minimum.reduceat(times.ticks, panel.starts) <= last.ticks
    rows = np.insert(np.arange(len(times)), panel.starts, len(times) + np.arange(len(panel)))
    values = np.concatenate([panel.values, np.zeros((len(panel), panel.values.shape[1]))])
    joined = replace(panel, values=values, times=Times.join([times, last]), past={})
    joined = joined.with_rows(rows, offsets_of(panel.lengths + 1)).refuse(
        early, lambda at: f"its `state` has read up to {last.label(at)}. Send only later steps."
    )
    if state.frequency and state.is_settled and not steps["frequency"]:
        steps = steps | {"frequency": str(state.frequency)}
    groups = arrange(joined, expected=state.frequency, repeats=True, **steps)
    return [each.cut_series(each.starts + 1, each.stops) for each in groups]


def stack_states(panel: Panel) -> tuple[Floats, Array]:
    """Gives a row of numbers and one of codes for each series. A new one has zeros."""
    if isinstance(panel, Resumed):
        states = [panel.states[place] for place in panel.places.tolist()]
        return np.array([each.numbers for each in states]), np.array([e.codes for e in states])
    count, channels = len(panel), panel.values.shape[1]
    numbers = np.zeros((count, call_native("state_numbers", channels)))
    return numbers, np.zeros((count, channels * MEMORY_STEPS), np.uint16)


def encode_states(panel: Panel, numbers: Floats, codes: Array) -> Iterator[str]:
    """Encodes each series' state from its row of `numbers` and `codes`, the detector's outputs."""
    kind, last = NO_TIMES, np.zeros((len(panel), 2))
    if (times := panel.times) is not None:
        kind, last = times.epoch if times.dated else NUMBERS, pack_times(times[panel.stops - 1])
    frequency = str(panel.frequency or "").encode()
    shared = panel.values.shape[1], hash_names(panel), len(frequency), kind
    for time, own, coded in zip(last.tolist(), numbers, codes, strict=True):
        header = HEADER.pack(MAGIC, VERSION, 0, *shared, *time)
        checked = header[CHECKED_FROM:] + own.tobytes() + coded.tobytes() + frequency
        data = MAGIC + struct.pack("<II", VERSION, zlib.crc32(checked)) + checked
        yield binascii.b2a_base64(data, newline=False).decode()
