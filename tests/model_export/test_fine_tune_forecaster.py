import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve.model_export import train_forecaster
from tests import tiny


@pytest.fixture
def sales(tmp_path):
    tiny.sales().to_csv(file := tmp_path / "sales.csv", index=False)
    return file


def tune(sales, base, rate):
    (config := sales.with_suffix(".toml")).write_text(f"[training]\nlearning_rate = {rate}\n")
    return train_forecaster(sales, sales.parent / "model", horizon=6, base=base, config=config)


def mae(folder, sales):
    model = seqserve.load(folder, precision="fp32")
    return model.evaluate(sales, horizon=6)["mae"]


def test_fine_tuning_lowers_the_error(chronos_checkpoints, chronos_bundle, sales):
    bundle = tune(sales, chronos_checkpoints["bolt"], 1e-2)
    assert mae(bundle.folder, sales) < 0.5 * mae(chronos_bundle, sales)
    assert bundle.manifest.source["name"] == "source-bolt"
    assert [path.name for path in bundle.folder.parent.iterdir()] == ["1"]
    (answer,) = seqserve.load(bundle.folder).forecast([[3, 1, 4, 1, 5]])["forecasts"]
    assert len(answer["point"]) == 6


def test_weights_that_got_worse_are_not_kept(chronos_bundle, sales):
    bundle = tune(sales, chronos_bundle, 30)
    assert mae(bundle.folder, sales) == mae(chronos_bundle, sales)


def test_chronos_2_learns_a_covariate_that_is_known_in_advance(chronos2_bundle, tmp_path):
    rng = np.random.default_rng(0)
    promo = rng.integers(2, size=400)
    table = pd.DataFrame({"y": 10 + 5 * promo + rng.normal(0, 0.1, 400), "promo": promo})
    options = {"horizon": 4, "context": 16, "future": "promo", "target": "y", "epochs": 4}
    config = {"training": {"learning_rate": 1e-2}}
    bundle = train_forecaster(
        table, tmp_path / "model", base=chronos2_bundle, config=config, **options
    )
    item = {"values": table[-16:].to_dict("list"), "future": {"promo": [0, 1, 1, 0]}}
    (answer,) = seqserve.load(bundle.folder).forecast([item])["forecasts"]
    assert answer["point"]["y"] == pytest.approx([10, 15, 15, 10], abs=1.5)
