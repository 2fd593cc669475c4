import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_forecaster
from seqserve.routes.forecast.options import Backtesting
from seqserve.tables.options import Reading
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
    return model.task.read_holdout(sales, Reading(), Backtesting(horizon=6)).score(model)["mae"]


def test_fine_tuning_lowers_the_error(chronos_checkpoints, chronos_bundle, sales):
    bundle = tune(sales, chronos_checkpoints["bolt"], 1e-2)
    assert mae(bundle.folder, sales) < 0.5 * mae(chronos_bundle, sales)
    assert bundle.manifest.source["name"] == "source-bolt"
    (answer,) = seqserve.load(bundle.folder).forecast([[3, 1, 4, 1, 5]])["forecasts"]
    assert len(answer["point"]) == 6


def test_weights_that_got_worse_are_not_kept(chronos_bundle, sales):
    bundle = tune(sales, chronos_bundle, 30)
    assert mae(bundle.folder, sales) == mae(chronos_bundle, sales)


def test_chronos_2_is_refused_by_name(chronos2_bundle, sales):
    with pytest.raises(InputError, match="is a chronos_2"):
        tune(sales, chronos2_bundle, 1e-3)
