"""Frequencies, holes and the times that follow, over whole panels."""

import numpy as np
import pandas as pd
import pytest

from seqserve.core.errors import InputError, TooLargeError
from seqserve.core.frequency import parse_frequency
from seqserve.core.grid import arrange, following
from seqserve.core.items import Roster
from seqserve.core.panel import Panel, offsets_of
from seqserve.core.times import Times
from seqserve.io.times.texts import parse_stamps

OFFICE = pd.offsets.BusinessHour(start=["08:00", "13:00"], end=["12:00", "17:00"])
SIX_DAYS = pd.offsets.CustomBusinessDay(weekmask="Sat Sun Mon Tue Wed Thu")
THREE_DAYS = pd.offsets.CustomBusinessDay(weekmask="Mon Wed Fri")
STEPS = ("s", "15min", "h", "6h", "D", "B", "W", "2W", "SMS", "SME", "MS", "ME", "BME", "QS", "QE")


def panel_of(*indexes):
    times = Times.join([parse_stamps(index) for index in indexes])
    return Panel(
        roster=Roster(len(indexes)),
        places=np.arange(len(indexes)),
        values=times.ticks.astype(float)[:, None],
        offsets=offsets_of([len(index) for index in indexes]),
        times=times,
    )


def continued(panel, horizon=3, **options):
    """By place: each series' frequency, its steps, and the labels of the times that follow."""
    found = {}
    for part in arrange(panel, **options):
        later = following(part, np.arange(len(part)), part.stops, horizon)
        for series, place in enumerate(part.places.tolist()):
            steps = part.times[part.starts[series] : part.stops[series]]
            found[place] = str(part.frequency), steps, later.labels()[later.which[series]]
    return found


@pytest.mark.parametrize("step", [*STEPS, "YE", "bh", "30D", OFFICE, SIX_DAYS, THREE_DAYS], ids=str)
def test_shuffled_series_with_holes_continue_as_pandas_does(step):
    rng = np.random.default_rng(len(str(step)))
    starts = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(40_000, size=6), "D")
    whole = [pd.date_range(start, periods=rng.integers(60, 90), freq=step) for start in starts]
    given = [index[:-3] for index in whole]
    given[1], given[2] = given[1][::-1], given[2][rng.permutation(len(given[2]))]
    given[3] = given[3].delete(rng.integers(1, len(given[3]) - 1, 2))
    for together in (False, True):
        found = continued(panel_of(*given), together=together)
        for place, index in enumerate(whole):
            frequency, steps, labels = found[place]
            assert steps.wall.tolist() == index[:-3].tolist()
            assert pd.to_datetime(labels).tolist() == index[-3:].tolist()
            assert str(parse_frequency(frequency)) == frequency
            assert continued(panel_of(given[place]))[0][::2] == (frequency, labels)


def test_values_stay_with_their_times():
    days = pd.date_range("2022-02-01", periods=9)
    [panel] = arrange(panel_of(days[[8, 0, 1, 2, 5, 4, 7]], days[:2]), together=True)
    assert panel.given.tolist() == [1, 1, 1, 0, 1, 1, 0, 1, 1, 1, 1]
    assert (panel.values[panel.given, 0] == panel.times.ticks[panel.given]).all()
    assert np.isnan(panel.values[~panel.given]).all()


@pytest.mark.parametrize(
    ("step", "season"),
    [("h", 24), ("bh", 8), ("D", 7), ("B", 5), ("W", 52), ("SMS", 24), ("QE", 4)],
)
def test_a_frequency_suggests_its_season(step, season):
    [panel] = arrange(panel_of(pd.date_range("2022-02-01", periods=40, freq=step)))
    assert panel.frequency.season == season


def test_series_of_different_frequencies_in_one_table_each_keep_their_own():
    steps = ("D", "MS", "W", "h")
    indexes = [pd.date_range("2022-02-01", periods=40 - 9 * n, freq=s) for n, s in enumerate(steps)]
    panel = panel_of(*indexes, indexes[0][[0, 2, 5]])
    found = continued(panel, together=True)
    assert [found[place][0] for place in range(5)] == ["1D", "1M", "7D", "1h", "1D"]
    [notice] = [each for each in panel.roster.notices if each.kind == "frequency"]
    assert notice.places.tolist() == [1, 2, 3]


def test_paydays_that_move_off_weekends_are_twice_a_month():
    due = pd.date_range("2022-01-01", "2022-12-31", freq="SME")
    paid = pd.DatetimeIndex([pd.offsets.BDay().rollback(day) for day in due])
    assert continued(panel_of(paid), 2)[0][::2] == ("SME", ["2023-01-15", "2023-01-31"])


def test_months_of_four_and_five_weeks_are_not_taken_for_four_weeks():
    ends = pd.Timestamp("2022-01-29") + pd.to_timedelta(np.cumsum([28, 35, 28] * 4), "D")
    assert continued(panel_of(ends))[0][0] == "irregular"


def test_thirds_of_months_are_not_taken_for_ten_days():
    dates = [f"2023-{month}-{day}" for month in range(1, 13) for day in (1, 11, 21)]
    assert continued(panel_of(pd.to_datetime(dates)))[0][0] == "irregular"


def test_unix_times_follow_the_calendar_and_are_written_back_as_numbers():
    months = pd.date_range("2021-01-01", periods=9, freq="MS").as_unit("ms").asi8.tolist()
    assert continued(panel_of(months[:6]))[0][::2] == ("1M", months[6:])
    hours = [1_600_000_000 + 3600 * step for step in range(6)]
    for expected in (None, "3600step"):
        found = continued(panel_of(hours[:3]), expected=expected and parse_frequency(expected))
        assert found[0][::2] == (expected or "1h", hours[3:])


def test_a_repeat_or_a_misfit_refuses_only_its_own_series():
    days = pd.date_range("2022-02-07", periods=12)
    panel = panel_of(days[:5], days[[0, 1, 1]], days)
    assert list(continued(panel, stated=parse_frequency("B"), together=True)) == [0]
    assert "2022-02-08 appears more than once" in panel.roster.errors[1]
    assert "not whole steps of 1B" in panel.roster.errors[2]


def test_a_far_stray_time_is_never_filled_up_to():
    seconds = pd.date_range("2022-02-07", periods=12, freq="s").insert(0, pd.Timestamp("1970"))
    assert len(continued(panel_of(seconds), keep=50)[0][1]) == 12
    panel = panel_of(seconds)
    assert arrange(panel, together=True) == []
    assert "between 1970-01-01 and 2022-02-07" in panel.roster.errors[0]
    with pytest.raises(TooLargeError):
        arrange(panel_of(*[[0, 1, 2, 999_999]] * 10), keep=10**6)


@pytest.mark.parametrize("text", ["1h", "15min", "1D", "7D", "1B", "3M", "0.25step", "irregular"])
def test_a_stored_frequency_is_read_back(text):
    assert str(parse_frequency(text)) == text


@pytest.mark.parametrize("text", ["", "fortnight", "0D", "2SM", "1M Mon-Fri", "1h 17:00-09:00"])
def test_an_unknown_frequency_is_refused(text):
    with pytest.raises(InputError, match="is not known"):
        parse_frequency(text)
