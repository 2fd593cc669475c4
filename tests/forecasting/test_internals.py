"""What no entry point shows: routines against their references, and limits made small."""

import math
import re
import shutil
import tracemalloc
from itertools import permutations
from statistics import NormalDist

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import seqserve
from seqserve import InputError
from seqserve.anomalies.evaluation import Labelled, best_threshold, score_at
from seqserve.core.panel import Columns
from seqserve.evaluate import backtest
from seqserve.evaluate.baselines import croston
from seqserve.evaluate.scoring import read_holdout
from seqserve.forecaster import dataset, history
from seqserve.forecaster.calendar import Holidays, describe_holidays
from seqserve.forecaster.covariates import describe_covariate
from seqserve.forecaster.quantiles import compute_moments, sum_over_horizon
from seqserve.forecaster.spec import Backtesting
from seqserve.forecaster.zero_shot import continue_lines, pull_to_coarse
from seqserve.io import series
from seqserve.io.formats import delimited
from seqserve.io.options import Body, Reading
from seqserve.io.series import read_dataset, read_series
from seqserve.model_export import demo
from seqserve.model_export.export.sections import find_worst_windows
from seqserve.model_export.training.forecast.trainer import write_verdicts
from seqserve.model_export.training.starters import ShortSeriesObjective
from seqserve.runtime.format1 import found_season
from seqserve.service.protocols.timegpt import match_covariates
from tests import tiny
from tests.forecasting.test_answers import each_season
from tests.released.test_bundles import assert_close

DECILES = tuple(tenths / 10 for tenths in range(1, 10))
SCORES = np.array([NormalDist().inv_cdf(level) for level in DECILES])


def total_of(quantiles, mean=None, positive=False):
    """[9, steps] -> the sum's quantiles, mean and deviation."""
    lines = quantiles[None, :, :, None]
    lines = np.hstack([lines, compute_moments(lines, DECILES, mean)])
    return sum_over_horizon(lines, DECILES, np.array(positive)).ravel()


def test_the_total_of_one_step_is_that_step():
    quantiles = np.exp(SCORES)
    np.testing.assert_allclose(total_of(quantiles[:, None], positive=True)[:9], quantiles)


def test_errors_cancel_in_a_total_unless_the_band_grows():
    steady, walk = (np.outer(SCORES, np.arange(1, 13) ** power) + 5 for power in (0, 0.5))
    assert total_of(steady)[[4, 9]] == pytest.approx(60)
    assert 12**0.5 < total_of(steady)[10] < 7
    exact = np.sqrt(np.square(np.arange(1, 13)).sum())  # of a random walk's sum
    assert total_of(walk)[10] == pytest.approx(exact, rel=0.1)


def test_a_total_of_rare_sales_may_be_zero_and_leaves_room_above():
    found = total_of(np.zeros((9, 12)), np.full((1, 1, 12, 1), 0.1), positive=True)
    assert found[0] == 0
    assert found[8] > found[9] == pytest.approx(1.2)


def test_croston_equals_a_plain_loop():
    rng, expected = np.random.default_rng(0), []
    series = [rng.poisson(rate, n) * 1.0 for rate, n in ((0.3, 40), (0, 5), (3, 900), (0.2, 30))]
    for values in series:
        values[rng.random(len(values)) < 0.1] = np.nan
        state, waited = None, 0
        for value in values:
            waited += value == value
            if value > 0:
                seen, waited = np.array([value, waited]), 0
                state = seen if state is None else 0.9 * state + 0.1 * seen
            expected.append(0 if state is None else state[0] / state[1])
    lengths = [len(each) for each in series]
    firsts = (np.cumsum(lengths) - lengths).repeat(lengths)
    np.testing.assert_allclose(croston(np.concatenate(series), firsts), expected)


def test_a_rolled_band_grows_like_a_random_walk_or_not_at_all(sales_model):
    walk, noise = np.sqrt(np.arange(1.0, 37)), np.ones(36)
    band = np.stack([walk, noise])[..., None]
    distances = np.stack([band[:, :12]] * 2, axis=1)
    first = np.linspace(-1, 1, 17)[:, None, None] * distances[:, :1]
    highest = sales_model.task.extend_band(np.zeros_like(band), first)[:, -1]
    np.testing.assert_allclose(highest / highest[:, :1], band)


@each_season
def test_format_1_finds_a_season_only_where_there_is_one(season, make):
    values = make(np.random.default_rng(1).normal(size=96)).astype(float)
    assert found_season([values[:, None]]) == season


def test_without_kernels_training_finds_the_season_and_scoring_warns(
    chronos_bundle, tmp_path, monkeypatch
):
    for module in (dataset, history):
        monkeypatch.setattr(module, "load_library", lambda: None)
    undated = tiny.sales()[["sales"]]
    trained = tiny.train("forecaster", undated, tmp_path / "m", "--horizon", 6, "--epochs", 1)
    assert seqserve.load(trained).evaluate(undated)["season"] == 12
    with pytest.warns(UserWarning, match="no season was looked for"):
        assert seqserve.load(chronos_bundle).evaluate(undated, horizon=6)["season"] == 1


def test_later_steps_keep_the_cycle_and_follow_the_coarse_trend_and_band():
    steps, sides = np.arange(240), np.array([-1, 0, 1, 0])[:, None]  # three levels, and the mean
    truth, width = steps / 10 + 3 * (steps % 6 == 0), np.sqrt(1 + steps / 10)
    lines = (truth + sides * width)[None, ..., None]
    coarse = lines.reshape(1, 4, -1, 12, 1).mean(3)
    later = continue_lines(lines[:, :, :48], coarse, 12, (0.1, 0.5, 0.9), np.array([[6]]), 230)
    assert later[0, :, :150] == pytest.approx(lines[0, :, 48:198], abs=0.02)


def test_the_coarse_level_counts_for_more_after_the_first_steps():
    fine, coarse = np.zeros((1, 4, 100, 1)), np.full((1, 4, 9, 1), 10.0)
    low, median, high, mean = pull_to_coarse(fine, coarse, 12, (0.1, 0.5, 0.9))[0, :, :, 0]
    assert median[[0, -1]] == pytest.approx([2.5, 9], abs=0.05)
    assert (np.diff(median) >= 0).all()
    assert mean == pytest.approx(median)
    assert high - low == pytest.approx(median)  # the band shows that the two disagree


def days_of(*dates):
    return np.array(dates, "M8[D]").astype(float)


def test_a_week_has_the_holiday_of_any_of_its_days():
    weeks = describe_holidays("us", days_of("2020-01-06", "2023-12-31"), 7)
    found = weeks.columns(np.append(days_of("2023-06-26", "2023-07-03", "2023-07-10"), np.nan))
    np.testing.assert_array_equal(found[:, :3], [[0, 1, 1], [1, 0, 0], [0, 0, 1], [np.nan] * 3])
    assert weeks.names[int(found[1, 3])] == "Independence Day"


@pytest.mark.parametrize(
    ("country", "usual", "relabelled"),
    [
        ("TR", "2023-04-21", "2040-10-08"),  # estimated
        ("US", "2023-12-25", "2027-12-24"),  # observed
        ("KR", "2023-05-05", "2024-05-06"),  # in words that are not in brackets
        ("EG", "2023-06-28", "2029-04-25"),  # on one day with another
    ],
)
def test_a_holiday_keeps_its_effect_under_another_label(country, usual, relabelled, monkeypatch):
    monkeypatch.setenv("LANGUAGE", "uk")
    calendar = describe_holidays(country, days_of("2016-01-01", "2023-12-31"), 1)
    first, second = calendar.columns(days_of(usual, relabelled))[:, 3]
    assert first == second >= 0
    assert not re.search("[(;\u0400-\u04ff]", "".join(calendar.names))


def test_a_stored_calendar_keeps_its_names_and_its_country():
    stored = Holidays(country="GB", names=("Christmas Day (observed)", "New Year's Day"))
    days = days_of("2022-12-27", "2023-12-25", "2023-01-02", "2024-04-01")
    assert stored.columns(days)[:, 3].tolist() == [0, 0, 1, -1]


def test_a_model_that_loses_is_said_to_be_not_worth_serving():
    scores = {"mase": 1.0, "windows": 9, "baselines": {"naive": {"mase": 1.1}}}
    assert "not worth" not in " ".join(
        write_verdicts(scores, (scores, {"mase": 1.2}), sparse=False)
    )
    assert "not worth serving" in write_verdicts(scores, (scores, {"mase": 0.9}), sparse=False)[-1]
    assert "not worth serving" in write_verdicts(scores | {"mase": 1.2}, None, sparse=False)[0]


def plain_nab(scores, windows, threshold):
    """The standard profile, one alarm at a time."""

    def sigmoid(x):
        return -1 if x > 3 else 2 / (1 + math.exp(5 * x)) - 1

    earned, total = {}, 0
    for step in range(int(0.15 * len(scores)), len(scores)):
        if scores[step] > threshold:
            start, stop = max((each for each in windows if each[0] <= step), default=(0, 0))
            if step < stop:
                earned.setdefault(start, sigmoid((step - stop) / (stop - start)) / sigmoid(-1))
            else:
                total += 0.11 * (sigmoid((step - stop + 1) / (stop - start - 1)) if stop else -1)
    total += sum(earned.get(start, -1) for start, _ in windows)
    return 100 * (total + len(windows)) / (2 * len(windows))


@pytest.mark.parametrize("seed", range(5))
def test_the_nab_score_follows_its_definition(seed):
    scores, windows = np.random.default_rng(seed).random(300).round(2), [(80, 100), (200, 230)]
    series = [Labelled(scores, windows)]
    expected = {each: plain_nab(scores, windows, each) for each in np.unique(scores)}
    assert {each: score_at(series, each) for each in expected} == pytest.approx(expected)
    assert expected[best_threshold(series)] == pytest.approx(max(expected.values()))


def test_covariates_take_a_trained_models_names_only_where_that_is_certain():
    rng = np.random.default_rng(0)
    cells = {"visits": rng.normal(500, 50, 99), "price": rng.uniform(2, 3, 99)}
    cells |= {"deal": rng.integers(2, size=99) * 1.0, "sky": np.array(["sun"] * 99, object)}
    seen = {name: describe_covariate(name, column) for name, column in cells.items()}
    roles = {"past": ("visits", "sky"), "future": ("price", "deal"), "categorical": ("sky",)}
    columns = Columns(targets=("y",), channels=("y", "visits", "price", "deal"), **roles)

    def match(names, known, seen=seen):
        return match_covariates([cells[name] for name in names], known, columns, seen)

    for names in permutations(cells):
        known = {names.index("price"), names.index("deal")}
        assert match(names, known) == match(names, None) == list(names)
    with pytest.raises(InputError, match=r"\['price', 'deal'\] known in advance"):
        match(cells, ())
    with pytest.raises(InputError, match="unlike"):
        match(["visits", "visits", "deal", "sky"], {1, 2})
    with pytest.raises(InputError, match="could be any of"):
        match(["visits", "deal", "deal", "sky"], {1, 2}, seen | {"price": seen["deal"]})


def test_the_worst_windows_come_first(sales_model, tmp_path):
    table = tiny.sales()
    table.loc[150, "sales"] = 1000
    table.to_csv(file := tmp_path / "spike.csv", index=False)
    holdout = read_holdout(sales_model.task, file, Reading(), Backtesting(split="100,0,60"))
    worst = holdout.actual(find_worst_windows(holdout, sales_model))
    assert [each.max() == 1000 for each in worst] == [True, False]


def test_batch_size_changes_neither_windows_nor_scores(forecaster_bundle, sales_model, monkeypatch):
    found = []
    for rows in (1, 32):
        monkeypatch.setattr(backtest, "VALUES_IN_FLIGHT", 12 * rows)
        found.append(sales_model.evaluate(forecaster_bundle.with_suffix(".csv"), split="100,30,50"))
    assert_close(found[0], found[1], 1e-12)  # the sums are taken in another order
    assert found[0]["windows"] == 50 - 12 + 1
    assert "flatter the model" in found[0]["notes"][-1]


def test_an_older_starter_stays_until_it_is_upgraded(
    chronos_bundle, chronos_checkpoints, tmp_path, monkeypatch, capsys
):
    shutil.copytree(chronos_bundle, tmp_path / "zero-shot")
    monkeypatch.setattr(demo, "TRAINED", ())
    monkeypatch.setattr(demo, "PRETRAINED", {"zero-shot": str(chronos_checkpoints["2"])})
    monkeypatch.setattr(ShortSeriesObjective, "steps_per_epoch", 1)
    demo.demo(tmp_path)
    assert "--upgrade" in capsys.readouterr().err
    assert seqserve.load(tmp_path / "zero-shot").task.kind == "chronos"
    for _ in range(2):
        tiny.command("demo", "--out", tmp_path, "--upgrade")
    upgraded = seqserve.load(tmp_path / "zero-shot")
    assert (upgraded.task.kind, upgraded.bundle.version) == ("zero_shot", "2")


def by_id(panel):
    series = np.split(panel.values[:, 0], panel.stops[:-1])
    return {panel.id(index): values.tolist() for index, values in enumerate(series)}


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 1000)
    monkeypatch.setattr(series, "PANEL_CELLS", 600)
    monkeypatch.setattr(series, "HELD_CELLS", 1200)


@pytest.mark.parametrize("order", [["id", "t"], ["t", "id"]])
@pytest.mark.parametrize("rising", [True, False])
def test_a_large_table_streams_the_newest_rows(small_pieces, tmp_path, order, rising):
    grid = [
        (f"s{series}", step, 1000 * series + step) for series in range(5) for step in range(600)
    ]
    frame = pd.DataFrame(grid, columns=["id", "t", "y"]).sort_values(order, ascending=rising)
    frame.to_csv(path := tmp_path / "long.csv", index=False)
    pieces = read_series(path, Reading(), keep=10)
    found = [each for piece in pieces for panel in piece.groups for each in by_id(panel).items()]
    assert [id for id, _ in found] == list(frame["id"].unique())
    for id, values in found:
        assert len(values) < 600
        assert [value - 1000 * int(id[1]) for value in values[-10:]] == list(range(590, 600))


@pytest.mark.parametrize(("cell", "value"), [("NA", np.nan), ('"$1,200"', 1200), (" 7 ", 7)])
def test_an_odd_cell_far_down_a_plain_file(small_pieces, cell, value):
    days = np.datetime64("2020-01-01") + np.arange(900)
    rows = [f"{day},{cell if step == 700 else step}\n" for step, day in enumerate(days)]
    panel = read_dataset(Body(("ds,y\n" + "".join(rows)).encode()), Reading()).panel
    np.testing.assert_array_equal(panel.values[699:702, 0], [699, value, 701])
    np.testing.assert_array_equal(panel.times.instants, days)


@pytest.mark.parametrize("steps", [200, 10**6], ids=["many series", "one series"])
def test_streaming_needs_no_more_memory_for_a_longer_table(small_pieces, tmp_path, steps):
    def peak(rows):
        path = tmp_path / f"{rows}.csv"
        lines = (f"s{row // steps},{row % steps},{row % 7}\n" for row in range(rows))
        path.write_text("id,t,y\n" + "".join(lines))
        tracemalloc.start()
        arrow = max(
            pa.total_allocated_bytes()
            for _ in read_series(path, Reading(encoding="utf-8"), keep=10)
        )
        found = tracemalloc.get_traced_memory()[1] + arrow - pa.total_allocated_bytes()
        tracemalloc.stop()
        return found

    peak(2000)  # imports and caches
    assert peak(20_000) < 2 * peak(2000)
