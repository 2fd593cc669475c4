"""What planners bring to a trained forecaster: prices, stores, holidays and mostly-zero sales."""

import json

import holidays
import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_forecaster
from tests import tiny

DAYS = pd.date_range("2021-11-01", "2024-01-10")


@pytest.fixture(scope="module")
def stores():
    """Sales of very different sizes, with an elasticity of -2, that halve on a German holiday."""
    rng, tables = np.random.default_rng(0), []
    closed = np.isin(DAYS.date, list(holidays.DE(years=range(2021, 2025))))
    for store, size in enumerate([10, 300, 5000, 80]):
        price = np.exp(rng.normal(0, 0.3, len(DAYS)))
        sales = size * price**-2 * 0.5**closed * np.exp(rng.normal(0, 0.05, len(DAYS)))
        fixed = {"unique_id": f"s{store}", "region": ["<north>", "south"][store % 2], "area": size}
        tables.append(pd.DataFrame({**fixed, "ds": DAYS, "y": sales, "price": price}))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="module")
def stores_model(stores, tiny_folder):
    flags = {"future": "price", "static": "region", "holidays": "DE", "context": 42, "epochs": 1}
    return seqserve.load(
        train_forecaster(stores, tiny_folder / "stores", horizon=3, **flags).folder
    )


def item(stores, last="2023-11-14", price=1.0, **changes):
    rows = stores[(stores.unique_id == "s1") & (stores.ds <= last)].tail(42)
    return {
        "values": {"y": rows.y.tolist(), "price": rows.price.tolist()},
        "timestamps": rows.ds.astype(str).tolist(),
        "future": {"price": [price] * 3},
        "static": {"region": "south", "area": 300},
    } | changes


def answers(model, *items):
    return model.forecast(list(items))["forecasts"]


def test_a_price_acts_by_a_factor_and_warns_outside_its_range(stores, stores_model):
    usual, dearer, absurd = answers(stores_model, *(item(stores, price=p) for p in (1, 1.2, 100)))
    assert stores_model.task.contract.log_unit
    ratios = np.divide(dearer["point"]["y"], usual["point"]["y"])
    np.testing.assert_allclose(ratios, 1.2**-2, rtol=0.08)
    assert not dearer.get("warnings")
    assert max(absurd["point"]["y"]) < 0.2 * min(usual["point"]["y"])
    assert "'price' is 100, and training saw" in absurd["warnings"][0]


def test_a_holiday_is_foreseen(stores, stores_model):
    (answer,) = answers(stores_model, item(stores, last="2023-10-01"))
    before, unity_day, after = answer["point"]["y"]
    assert unity_day < 0.65 * min(before, after)


def test_static_columns_come_from_an_item_or_a_table(stores, stores_model):
    assert stores_model.task.contract.columns.static == ("area", "region")
    table = stores[(stores.unique_id == "s1") & (stores.ds <= "2023-11-17")].tail(45).copy()
    table.loc[table.index[-3:], ["y", "price"]] = [np.nan, 1.0]
    new = item(stores, static={"region": "west", "area": None})
    known, unknown = answers(stores_model, item(stores), new)
    assert stores_model.predict(table).point.tolist() == known["point"]["y"]
    assert "does not know ['west']" in unknown["warnings"][0]
    assert unknown["point"] != known["point"]
    for static, message in [
        ({"area": 300}, 'Add "static"'),
        ({"region": 5, "area": 300}, "must hold strings"),
        ({"region": ["south"]}, "`static` is"),
    ]:
        with pytest.raises(InputError, match=message):
            answers(stores_model, item(stores, static=static))


def test_a_longer_horizon_goes_on_from_the_first_run(stores, stores_model):
    longer = item(stores, future={"price": [1.0] * 8})
    (rolled,) = stores_model.forecast([longer], horizon=8)["forecasts"]
    (first,) = answers(stores_model, item(stores))
    for level, path in rolled["quantiles"].items():
        assert path["y"][:3] == first["quantiles"][level]["y"]
        np.testing.assert_allclose(path["y"], 300, rtol=0.3)


def test_the_report_has_each_effect_and_the_scores_from_before_the_refit(stores_model):
    bundle = stores_model.bundle
    page, training = (bundle.folder / "report.html").read_text(), bundle.manifest.training
    rows = page[page.index('id="covariates"') :]
    assert rows.index("price") < rows.index("region") and " higher: -" in rows
    assert page.count("Validation MASE") == 1
    assert f"<strong>{training['validation']['mase']:.3f}</strong>" in page
    assert ["loss" in each for each in training["history"]] == [True, False]


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"static": "price"}, "'price' changes"), ({"holidays": "Atlantis"}, "ISO code")],
)
def test_a_wrong_flag_is_named(stores, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        train_forecaster(stores, tmp_path / "m", horizon=3, **flags)


@pytest.mark.parametrize("country", ["GB", "uk", "AU", "CA", "CH", "ES"])
def test_a_country_whose_holidays_are_regional_needs_a_region(
    stores, stores_model, tmp_path, country
):
    with pytest.raises(InputError, match="Name the region") as refusal:
        train_forecaster(stores, tmp_path / "m", horizon=3, holidays=country)
    region = str(refusal.value).split(", ")[-2]
    (answer,) = answers(stores_model, item(stores, last="2023-12-23", holidays=region))
    eve, christmas, _ = answer["point"]["y"]
    assert christmas < 0.75 * eve


@pytest.mark.filterwarnings("ignore:.*sudden run of zeros")  # a few of 600 end so by chance
def test_the_means_of_lumpy_sales_still_add_up_after_the_refit(tmp_path):
    rng = np.random.default_rng(1)
    chances = rng.uniform(0.1, 0.4, (600, 1))
    sold = (rng.random((600, 60)) < chances) * rng.integers(1, 6, (600, 60))
    table = pd.DataFrame({"id": np.arange(600).repeat(60), "step": np.tile(range(60), 600)})
    train_forecaster(table := table.assign(y=sold.ravel()), tmp_path / "m", horizon=6)
    means = seqserve.load(tmp_path / "m").predict(table, mean=True)["mean"]
    assert means.mean() == pytest.approx(3 * chances.mean(), rel=0.1)


def test_mostly_zero_series_get_zero_quantiles_and_a_mean_that_adds_up(tmp_path):
    rng = np.random.default_rng(0)
    sold = rng.poisson(rng.uniform(0.1, 0.6, (100, 1)), (100, 40))
    cells = {"unique_id": np.arange(100).repeat(40), "step": np.tile(range(40), 100)}
    table = pd.DataFrame(cells | {"y": sold.ravel()})
    flags = ["--horizon", 6, "--split", "28,6,6", "--season", 1]
    folder = tiny.train("forecaster", table, tmp_path / "parts", *flags)
    scores = json.loads(tiny.command("evaluate", folder, folder.with_suffix(".csv"), "--json"))
    assert scores["windows"] == 100 and "split 28,6,6" in scores["notes"][-1]
    assert abs(scores["mean_bias"]) < 0.25 and scores["wql"] < 0.97  # all zeros have 1
    reply = seqserve.load(folder).forecast([[0, 0, 1, 0, 0] * 6], quantiles=[0.1, 0.95], mean=True)
    (answer,) = reply["forecasts"]
    assert answer["point"] == answer["quantiles"]["0.1"] == [0] * 6
    assert min(answer["quantiles"]["0.95"]) > 0.5 and min(answer["mean"]) > 0.05


def test_training_compares_itself_with_zero_shot(chronos_bundle, tmp_path):
    (tmp_path / "zero-shot").symlink_to(chronos_bundle)
    bundle = train_forecaster(tiny.sales(), tmp_path / "m", horizon=6, epochs=1)
    assert " zero-shot" in (note := bundle.manifest.training["validation"]["notes"][-1])
    assert "MASE" in note
