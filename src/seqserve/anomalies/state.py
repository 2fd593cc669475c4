"""The `state` that lets a caller send only a series' new steps: its format, and its checks."""

import binascii
import struct
import zlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from ..core.arrays import Array, Floats
from ..core.errors import InputError
from ..core.frequency import Frequency, parse_frequency
from ..core.grid import arrange
from ..core.panel import Panel, offsets_of
from ..core.times import DAY, MOMENT, SECOND, Times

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


@dataclass(frozen=True, slots=True)
class State:
    """All that the detector knows of one series."""

    channels: int
    names: int  # a checksum of the channels' names
    frequency: Frequency | None
    time_kind: int
    last_time: tuple[float, float]
    body: bytes | memoryview  # the detector's doubles, then its codes

    @property
    def rows(self) -> int:
        return int(struct.unpack_from("<d", self.body)[0])

    def encode(self) -> str:
        frequency = str(self.frequency or "").encode()
        described = self.channels, self.names, len(frequency), self.time_kind, *self.last_time
        checked = HEADER.pack(MAGIC, VERSION, 0, *described)[CHECKED_FROM:] + self.body + frequency
        data = MAGIC + struct.pack("<II", VERSION, zlib.crc32(checked)) + checked
        return binascii.b2a_base64(data, newline=False).decode()

    @classmethod
    def decode(cls, text: object) -> Self:
        """Checks all but the body's length, which `check_fit` does."""
        try:
            data = memoryview(binascii.a2b_base64(text, strict_mode=True))  # type: ignore[arg-type]
            magic, version, checksum, channels, names, named, kind, *last = HEADER.unpack_from(data)
        except (ValueError, TypeError, struct.error):
            magic = b""
        if magic != MAGIC:
            raise InputError("`state` takes the string of an earlier answer, unchanged.")
        if version != VERSION:
            raise InputError(f"`state` has version {version}, and this is {VERSION}. {AGAIN}")
        end = len(data) - named
        body = data[HEADER.size : max(end, 0)]
        numbers = np.frombuffer(body[: max(len(body) - 2 * MEMORY_STEPS * channels, 0) & ~7], "<f8")
        low, high = MOMENTS if kind >= DATES else (-1e19, 1e19)
        if not (
            checksum == zlib.crc32(data[CHECKED_FROM:])
            and len(numbers)
            and np.isfinite(numbers).all()
            and 0 < numbers[0] < MAX_ROWS
            and kind in (NO_TIMES, NUMBERS, DATES, 1, 10**3, 10**6, 10**9)
            and low <= last[0] <= high
            and abs(last[1] - last[0]) < DAY
        ):
            raise InputError(f"`state` is damaged. {AGAIN}")
        frequency = parse_frequency(str(data[end:], "ascii", "replace")) if named else None
        return cls(channels, names, frequency, kind, (last[0], last[1]), body)

    def check_fit(self, panel: Panel, numbers: int) -> str | None:
        """Says why it cannot continue a series of this panel, whose state has so many doubles."""
        channels = panel.values.shape[1]
        if (self.channels, self.names) != (channels, names_checksum(panel)):
            return "`state` is of a series with other channels. Keep their names and their order."
        if len(self.body) != 8 * numbers + 2 * MEMORY_STEPS * channels:
            return f"`state` is damaged. {AGAIN}"
        return None


@dataclass(slots=True, kw_only=True)
class Resumed(Panel):
    """The new steps of series that have a state."""

    states: Mapping[int, State] = field(default_factory=dict)  # by place in the roster


def names_checksum(panel: Panel) -> int:
    names = panel.names if panel.form == "named" and panel.values.shape[1] > 1 else None
    return zlib.crc32("\0".join(names or ()).encode(errors="replace"))


def time_kind(times: Times | None) -> int:
    return NO_TIMES if times is None else times.epoch if times.dated else NUMBERS


def as_numbers(times: Times) -> Floats:
    """[steps, 2]: each time's instant and wall clock, as the detector and a state hold them."""
    return np.column_stack([times.instants, times.wall]).view(times.ticks.dtype).astype(float)


def as_times(numbers: Floats, like: Times) -> Times:
    """The inverse of `as_numbers`. Numbers that a forged state holds still give valid times."""
    instants, wall = numbers.T
    if not like.dated:
        return Times.from_naive(instants)
    offsets = np.where(like.zone is None, 0, (wall - instants).clip(SECOND - DAY, DAY - SECOND))
    ticks = instants.clip(*MOMENTS).astype(np.int64)
    wall = ticks + offsets.astype(np.int64)
    return replace(like, instants=ticks.view(MOMENT), wall=wall.view(MOMENT))


def resume(panel: Panel, states: Mapping[int, State], steps: dict[str, Any]) -> Iterator[Resumed]:
    """Puts new steps on their series' grids. Any that were skipped since its state are missing.

    `steps` are the caller's options for `arrange`.
    """
    if steps["aggregate"]:
        message = "`aggregate` would split a period between two calls. Add up the rows first."
        panel = panel.refuse(True, message)
    alike: dict[Hashable, list[int]] = {}
    for index, place in enumerate(panel.places.tolist()):
        state = states[place]
        key = state.frequency, state.time_kind, state.rows >= SETTLED_ROWS
        alike.setdefault(key, []).append(index)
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
    last = as_times(np.array([states[place].last_time for place in panel.places.tolist()]), times)
    early = np.minimum.reduceat(times.ticks, panel.starts) <= last.ticks
    rows = np.insert(np.arange(len(times)), panel.starts, len(times) + np.arange(len(panel)))
    values = np.concatenate([panel.values, np.zeros((len(panel), panel.values.shape[1]))])
    joined = replace(panel, values=values, times=Times.join([times, last]), past={})
    joined = joined.with_rows(rows, offsets_of(panel.lengths + 1)).refuse(
        early, lambda at: f"its `state` has read up to {last.label(at)}. Send only later steps."
    )
    if state.frequency and state.rows >= SETTLED_ROWS and not steps["frequency"]:
        steps = steps | {"frequency": str(state.frequency)}
    groups = arrange(joined, expected=state.frequency, repeats=True, **steps)
    return [each.cut_series(each.starts + 1, each.stops) for each in groups]


def encode_states(panel: Panel, numbers: Floats, codes: Array) -> list[str]:
    """Encodes each series' state from its row of `numbers` and `codes`, the detector's outputs."""
    last = np.zeros((len(panel), 2))
    if panel.times is not None:
        last = as_numbers(panel.times[panel.stops - 1])
    shared = panel.values.shape[1], names_checksum(panel), panel.frequency, time_kind(panel.times)
    return [
        State(*shared, (instant, wall), own.tobytes() + coded.tobytes()).encode()
        for (instant, wall), own, coded in zip(last.tolist(), numbers, codes, strict=True)
    ]
