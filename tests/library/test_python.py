"""What a notebook needs: pickles, plots, arrays, and tables in place of files."""

import gc
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import train_forecaster
from tests.classification.samples import copy_with
from tests.tiny import reviews, sales


def test_a_pickled_model_needs_no_folder(any_bundle, tmp_path):
    model = seqserve.load(shutil.copytree(any_bundle, tmp_path / "copy"), precision="fp32")
    pickled, route, items = pickle.dumps(model), model.task.route, model.task.probes()[:1]
    expected = model.ask(route, items)
    shutil.rmtree(tmp_path / "copy")
    again = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    assert (again.ask(route, items), again.session.precision) == (expected, "fp32")
    folder = again.bundle.folder
    del again
    gc.collect()
    assert not folder.exists()


def test_a_plot_shows_the_series_asked_for(forecaster_bundle, text_bundle):
    model = seqserve.load(forecaster_bundle)
    table = pd.concat([sales(40).assign(shop=name) for name in ("north", "south")])
    figure = model.plot(table, series="south", horizon=5)
    (axes,) = figure.axes
    assert axes.get_title("left") == "south: sales"
    assert list(axes.lines[1].get_ydata()) == model.predict(table, horizon=5).point[5:].tolist()
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="no forecast of 'east'"):
        model.plot(table, series="east")
    with pytest.raises(InputError, match="nothing to plot"):
        seqserve.load(text_bundle).plot(reviews())


def test_a_table_stands_for_the_test_file(forecaster_bundle):
    model, table = seqserve.load(forecaster_bundle), sales(200)
    found = model.evaluate(table[:188], test=table[188:])
    assert found["mae"] == model.evaluate(table, split="188,0,12")["mae"]
    with pytest.raises(InputError, match="`test` starts before the history ends"):
        model.evaluate(table, test=table[188:])
    with pytest.raises(InputError, match="`test` has no rows"):
        model.evaluate(table, test=table[:0])
    assert model.evaluate((table[["date"]], table.sales))["mae"] == model.evaluate(table)["mae"]


def test_training_refuses_a_test_file_that_it_would_not_score(tmp_path):
    with pytest.raises(InputError, match="no setting `test`"):
        train_forecaster(sales(200), tmp_path / "model", horizon=3, test=tmp_path / "test.csv")


@pytest.mark.parametrize(
    "shapes", [[(5,)] * 3, [(5, 3)] * 3, [(4, 3), (1, 3), (7, 3)], [(3, 1)] * 3]
)
def test_arrays_are_read_as_they_are(series_bundle, channels_bundle, tmp_path, shapes):
    items = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
    items[0][1] = np.nan
    bundle = channels_bundle if shapes[0][1:] == (3,) else series_bundle
    model = seqserve.load(copy_with(bundle, tmp_path, labels=["2", "unused"]))
    found = model.backtest((items, pd.Series([2.0, 1.0, 2.0], index=[7, 8, 9])))
    assert found.actual.tolist() == ["2", "1", "2"]
    alone = model.classify(items)["predictions"]
    assert found.confidence.tolist() == [each["confidence"] for each in alone]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones((3, 4)), r"a path, a data frame, or \(X, y\)"),
        ((np.ones((3, 4)), [1, 2]), "X has 3 items"),
        ((np.ones(3), [1, 2, 3]), r"\[items, steps\]"),
        ((np.ones((3, 4, 0)), [1, 2, 3]), "X holds no values"),
        ((reviews(), reviews().label), "X has a column 'label'"),
    ],
)
def test_mistaken_data_is_named(text_bundle, data, message):
    with pytest.raises(InputError, match=message):
        seqserve.load(text_bundle).evaluate(data)


def test_the_library_loads_neither_torch_nor_scikit_learn():
    code = "import seqserve, sys; seqserve.compare, seqserve.load; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"torch", "sklearn", "matplotlib"}.isdisjoint(loaded.stdout.split())
