"""What a trained forecaster answers, for any size and shape of history."""

import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError

STEPS = np.arange(96)
WAVE = 10 * np.sin(2 * np.pi * STEPS / 24)


def one(model, item, **options):
    return model.forecast([item], **options)["forecasts"][0]


@pytest.mark.parametrize("level", [0, 5, 5000, 0.1, -1e-200])
def test_a_constant_stays_constant(sales_model, level):
    answer = one(sales_model, [level] * 96)
    for values in (answer["point"], *answer["quantiles"].values()):
        np.testing.assert_allclose(values, level, rtol=1e-12)


def test_a_huge_offset_only_shifts_the_forecast(sales_model):
    bare, shifted = (one(sales_model, WAVE + offset)["point"] for offset in (0, 1e9))
    np.testing.assert_allclose(np.subtract(shifted, 1e9), bare, atol=0.01)


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([1e308, -1e308, 1e308], "beyond"),
        ([1.0, float("inf")], "infinite"),
        ([None] * 5, "has no value"),
        ([[1, 2], [3, 4]], "2 channel"),
    ],
)
def test_an_unusable_item_is_named(sales_model, item, message):
    with pytest.raises(InputError, match=rf"sequences\[1\].*{message}"):
        sales_model.forecast([[1, 2, 3], item])


@pytest.mark.parametrize("item", [[3], [3, None], [None, 1e99, -1e99], [1, None] * 40, [5e-324, 0]])
def test_short_and_holed_histories_get_finite_answers(sales_model, item):
    answer = one(sales_model, item, horizon=30)
    assert len(answer["point"]) == 30
    json.dumps(answer, allow_nan=False)


def test_quantiles_never_cross_and_are_interpolated(sales_model):
    noisy = WAVE + np.random.default_rng(0).normal(size=96)
    levels = [0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5]
    levels += [0.6, 0.7, 0.75, 0.8, 0.9, 0.95, 0.975, 0.99]
    answer = one(sales_model, noisy, horizon=40, quantiles=levels)
    quantiles = answer["quantiles"]
    assert (np.diff(list(quantiles.values()), axis=0) >= 0).all()
    assert (np.array(quantiles["0.1"]) < quantiles["0.9"]).all()
    assert quantiles["0.5"] == answer["point"]
    np.testing.assert_allclose(quantiles["0.15"], np.mean([quantiles["0.1"], quantiles["0.2"]], 0))
    with pytest.raises(InputError, match=r"0\.01 to 0\.99"):
        one(sales_model, noisy, quantiles=[0.999])


def test_a_long_horizon_rolls_forward_with_a_warning(sales_model):
    short, long = (one(sales_model, WAVE[:48], horizon=horizon) for horizon in (12, 30))
    assert "warnings" not in short
    assert "rolls forward" in long["warnings"][0]
    assert long["point"][:12] == short["point"]
    again = one(sales_model, [*WAVE[:48], *short["point"]])
    np.testing.assert_allclose(long["point"][12:24], again["point"])


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_an_answer_is_the_same_in_any_batch(forecaster_bundle, precision):
    model = seqserve.load(forecaster_bundle, precision=precision)
    items = [WAVE[:7], 1000 * WAVE, WAVE[:29]]
    for options in ({"horizon": 30}, {"horizon": 2, "quantiles": [0.3]}, {}):
        alone = [one(model, item, **options) for item in items]
        assert model.forecast(items, **options)["forecasts"] == alone


def test_the_answer_takes_the_form_of_the_values(sales_model):
    flat = one(sales_model, [1, 4, 2], horizon=2)["point"]
    assert one(sales_model, [[1], [4], [2]], horizon=2)["point"] == [[flat[0]], [flat[1]]]
    assert one(sales_model, {"values": {"sales": [1, 4, 2]}}, horizon=2)["point"] == {"sales": flat}


def shop_item(shops, promo, weather=None):
    table = shops[shops.unique_id == "north"].tail(70)
    values = table[["y", "promo", "weather"]].to_dict("list")
    values["weather"][-1] = weather or values["weather"][-1]
    return {"values": values, "future": {"promo": promo}}


def test_a_known_covariate_moves_its_own_step(shops, shops_bundle):
    model = seqserve.load(shops_bundle)
    plain, promoted = (
        one(model, shop_item(shops, promo))["point"]["y"]
        for promo in ([0] * 7, [0, 0, 1] + [0] * 4)
    )
    np.testing.assert_allclose(np.subtract(promoted, plain), [0, 0, 30, 0, 0, 0, 0], atol=6)


def test_covariate_mistakes_are_explained(shops, shops_bundle):
    model = seqserve.load(shops_bundle)
    with pytest.raises(InputError, match="'promo' is known for 2 step"):
        one(model, shop_item(shops, [0, 1]))
    assert "['fog'] in 'weather'" in one(model, shop_item(shops, [0] * 7, "fog"))["warnings"][0]


each_season = pytest.mark.parametrize(
    ("season", "make"),
    [
        (24, lambda noise: WAVE[:48]),
        (24, lambda noise: WAVE + 2 * noise + STEPS),
        (3, lambda noise: STEPS[:9] % 3),
        (7, lambda noise: 5 * (STEPS % 7 == 0) + noise.cumsum()),
        (1, lambda noise: noise),
        (1, lambda noise: noise.cumsum()),
        (1, lambda noise: 1e9 + STEPS / 7),
    ],
)


@each_season
def test_a_season_is_found_only_where_there_is_one(chronos_bundle, season, make):
    values = make(np.random.default_rng(1).normal(size=96)).astype(float)
    table, split = pd.DataFrame({"y": [*values, 0]}), f"{len(values)},0,1"
    assert seqserve.load(chronos_bundle).evaluate(table, horizon=1, split=split)["season"] == season


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ({"values": {"y": [1, 2]}, "future": {"p": [1]}}, {}, "has no such channel"),
        ({"values": {"p": [1, 2]}, "future": {"p": [1]}}, {}, "nothing is left to forecast"),
        ({"values": {"y": [1, 2], "p": [0, 1]}, "future": {"p": ["a"]}}, {}, "must hold numbers"),
        ({"values": {"y": [1, 2], "p": [0, 1e200]}, "future": {"p": [1]}}, {}, "'p' holds a value"),
        ({"values": {"y": [1, 2], "p": [0, 1]}, "future": {"p": [1e200]}}, {}, "'p' holds a value"),
        ([1.0] * 500, {"truncate": False}, "it has 500 steps"),
    ],
)
def test_a_model_with_no_columns_explains_an_items_mistake(chronos2_bundle, item, options, message):
    with pytest.raises(InputError, match=message):
        one(seqserve.load(chronos2_bundle), item, horizon=1, **options)


def test_components_name_a_category_and_the_closed_steps(chronos2_bundle):
    past = {"y": WAVE[:30] + 20, "sky": ["sun", "sun", "rain"] * 10, "shut": [0] * 30}
    item = {"values": past, "future": {"sky": ["rain"] * 3, "shut": [0, 1, 0]}}
    answer = one(seqserve.load(chronos2_bundle), item, horizon=3, closed="shut", explain=True)
    parts = {name: each["y"] for name, each in answer["components"].items()}
    np.testing.assert_allclose(np.sum(list(parts.values()), 0), answer["point"]["y"], atol=1e-9)
    assert all(parts["sky"])
    assert np.sign(parts["shut"]).tolist() == [0, -1, 0]
