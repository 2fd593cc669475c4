from functools import partial

import numpy as np
import pandas as pd
import pytest

import seqserve
from tests import tiny


@pytest.fixture(scope="session")
def sales_model(forecaster_bundle):
    return seqserve.load(forecaster_bundle)


@pytest.fixture(scope="session")
def shops():
    """Three shops of unequal age. A promotion adds 30%, and a sunny day 10% on the next day."""
    rng, tables = np.random.default_rng(0), []
    for shop, days, level in [("north", 300, 100), ("south", 240, 1000), ("=east", 200, 10)]:
        promo = (rng.random(days) < 0.25).astype(int)
        weather = rng.choice(["sun", "rain"], days)
        lift = 0.3 * promo + 0.1 * np.roll(weather == "sun", 1) + rng.normal(0, 0.02, days)
        dates = pd.date_range(end="2024-06-30", periods=days)
        sales = level * (1 + 0.2 * np.sin(2 * np.pi * dates.day_of_week / 7) + lift)
        cells = {"unique_id": shop, "ds": dates, "y": sales, "promo": promo, "weather": weather}
        tables.append(pd.DataFrame(cells))
    return pd.concat(tables, ignore_index=True)


@pytest.fixture(scope="session")
def shops_bundle(shops, tiny_folder):
    flags = ["--horizon", 7, "--future", "promo", "--split", "0.7,0.15,0.15", "--epochs", 3]
    return tiny.once(tiny_folder / "shops", partial(tiny.train, "forecaster", shops), *flags)
