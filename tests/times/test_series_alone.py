"""A series in a table gets what it gets alone, or a refusal that names the cause."""

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError
from seqserve.model_export import train_forecaster
from tests.tiny import run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS = ("D", "D", "B", "W", "MS", "ME", "QS", "SMS", "h", "irregular", "sparse")
SPELLINGS = {
    "typed": [None],
    "iso": ["%F", "%F %T", "%F %T.%f"],
    "offsets": ["%FT%T+01:00", "%FT%T-05:00", "%FT%TZ"],
    "slashes": ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"],
    "short years": ["%d/%m/%y", "%m/%d/%y", "%y/%m/%d"],
    "weeks or months": ["%G-%V", "%Y-%m"],
    "digits": ["%G%V", "%Y%m", "%Y%m%d"],
}


def untidy_series(rng, spellings):
    rows, step = int(rng.choice([1, 2, 5, 14, 40, 90])), rng.choice(STEPS)
    start = pd.Timestamp("2021-10-01") + pd.Timedelta(days=int(rng.choice([0, 0, 29, 93])))
    if step == "irregular":
        times = start + pd.to_timedelta(rng.integers(1, 9**5, rows).cumsum(), "s")
    elif step == "sparse":
        times = start + pd.to_timedelta(rng.geometric(0.25, rows).cumsum(), "D")
    else:
        times = pd.date_range(start, periods=rows + 3, freq=step)
        kept = np.sort(rng.choice(rows + 3, rows, False)) if rng.random() < 0.5 else slice(rows)
        times = times[kept]
    spelling = spellings[rng.integers(len(spellings))]
    cells = (times.strftime(spelling) if spelling else times).unique()
    table = pd.DataFrame({"ds": cells, "y": 50 + rng.normal(size=len(cells)).cumsum()})
    return table[:: rng.choice([1, 1, -1])]


def answers(model, table, **options):
    """Each series' JSON answer, by its id."""
    found = model.ask("forecast", table, horizon=3, on_error="skip", **options)["forecasts"]
    return {each["id"]: each for each in found}


@pytest.mark.parametrize("kind", SPELLINGS)
@pytest.mark.parametrize(
    "options", [{}, {"fill": 0}, {"aggregate": "sum", "frequency": "W"}], ids=["", "fill", "sum"]
)
def test_a_series_of_a_table_gets_what_it_gets_alone(model, kind, options):
    rng = np.random.default_rng(len(kind) + len(options))
    series = {f"s{n}": untidy_series(rng, SPELLINGS[kind]).assign(id=f"s{n}") for n in range(30)}
    table = pd.concat(series.values())
    together, answered = answers(model, table, **options), 0
    for id, rows in series.items():
        try:
            [alone] = model.ask("forecast", rows, horizon=3, on_error="skip", **options)[
                "forecasts"
            ]
        except InputError:
            alone = {"error": ""}
        if "error" in alone:
            assert "error" in together[id]
        elif "and other series have" not in together[id].get("error", ""):
            # Only the warning that it ends before the others speaks of them.
            own = [each for each in together[id].pop("warnings", []) if "It ends at" not in each]
            assert own == alone.pop("warnings", [])
            assert together[id] == alone | {"id": id}
            answered += 1
    assert answered >= 12


@pytest.mark.parametrize("step", ["h", "bh", "D", "B", "W", "MS", "QE"])
def test_many_series_with_holes_get_the_frequency_that_each_gets_alone(model, step):
    rng, times = np.random.default_rng(0), pd.date_range("2001-01-01", periods=90, freq=step)
    kept = (rng.random(90) < rng.choice([0.1, 0.3, 0.6, 0.9]) for _ in range(24))
    items = [{"values": [1.0] * own.sum(), "timestamps": times[own]} for own in kept]
    alone = [model.forecast([item], horizon=3)["forecasts"][0] for item in items]
    assert model.forecast(items, horizon=3)["forecasts"] == alone


def test_an_order_of_day_and_month_is_not_taken_from_a_neighbour(model):
    days = pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y")
    months = pd.date_range("2022-01-01", periods=24, freq="MS").strftime("%m/%d/%Y")
    ids = ["days"] * 60 + ["months"] * 24 + ["unclear"] * 5
    table = pd.DataFrame({"id": ids, "ds": [*days, *months, *days[:5]], "y": 1.0})
    found = answers(model, table)
    assert found["days"]["timestamps"][0] == "2024-03-01"
    assert found["months"]["timestamps"][0] == "2024-01-01"
    assert "whether the day or the month comes first" in found["unclear"]["error"]


def test_each_series_repeats_its_own_hour_in_a_stated_zone(model):
    hours = pd.date_range("2024-10-27", periods=9, freq="h", tz="Europe/Berlin")
    parts = {"a": hours[:3], "b": hours[2:], "c": hours[::-1]}
    table = pd.concat(
        pd.DataFrame({"id": id, "ds": own.tz_localize(None), "y": 1.0}) for id, own in parts.items()
    )
    with pytest.warns(UserWarning, match="It ends at"):
        found = model.predict(table, horizon=1, time_zone="Europe/Berlin")
    assert found["time"].tolist() == [own.max() + pd.Timedelta("1h") for own in parts.values()]


def test_one_column_holds_the_times_of_a_new_series_and_of_several_offsets(model):
    hours = [f"2024-01-01T0{hour}:00" for hour in range(3)]
    cells = [f"{hour}{offset}" for offset in ("+01:00", "-05:00") for hour in hours]
    table = pd.DataFrame({"id": [*"aaabbbc"], "ds": [*cells, cells[0]], "y": 1.0})
    expected = pd.to_datetime(["2024-01-01T02:00Z", "2024-01-01T08:00Z", None])
    assert model.predict(table, horizon=1)["time"].tolist() == expected.tolist()


def with_daily_neighbour(times, spelling="%F"):
    days = pd.date_range("2023-01-02", periods=120)
    ids, times = ["long"] * len(days) + ["own"] * len(times), days.append(pd.DatetimeIndex(times))
    return pd.DataFrame({"id": ids, "ds": times.strftime(spelling), "y": np.arange(len(ids)) % 7})


def test_a_data_set_takes_no_date_order_from_a_neighbour(model, tmp_path):
    table = with_daily_neighbour(["2023-03-04"], "%d/%m/%Y")
    with pytest.raises(InputError, match=r"'own'.*--date-format"):
        model.evaluate(table, horizon=2)
    with pytest.raises(InputError, match=r"'own'.*--date-format"):
        train_forecaster(table, tmp_path, horizon=2)
    assert model.evaluate(table, horizon=2, date_format="%d/%m/%Y")


def test_scoring_refuses_weekdays_beside_days(model):
    table = with_daily_neighbour(pd.bdate_range("2023-01-02", periods=60))
    with pytest.raises(InputError, match=r"'long' has steps of .*'own' has steps of .*--frequency"):
        model.evaluate(table, horizon=2)
    assert model.evaluate(table, horizon=2, frequency="D")


def test_a_series_that_takes_the_tables_frequency_is_named(chronos_bundle, tmp_path):
    with_daily_neighbour(["2023-01-02", "2023-01-05"]).to_csv(
        file := tmp_path / "a.csv", index=False
    )
    arguments = ["evaluate", str(chronos_bundle), str(file), "--horizon", "2"]
    printed = " ".join(run(*arguments).output.split())
    assert "Series 'own' has steps of 3" in printed and "alone" in printed
