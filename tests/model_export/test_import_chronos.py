import json
import shutil

import numpy as np
import pytest
import torch
from chronos import BaseChronosPipeline

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model
from tests import tiny
from tests.checkpoints import LEVELS

pytestmark = pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")

RNG = np.random.default_rng(0)
BOLT_TINY = "amazon/chronos-bolt-tiny"


def wave(steps, holes=()):
    values = 20 + 5 * np.sin(np.arange(steps) / 2) + RNG.normal(size=steps)
    values[list(holes)] = np.nan
    return values


# Shorter than a patch, a ragged first patch, whole patches missing, longer than the context.
SERIES = [wave(3), wave(30), wave(50, holes=range(9, 23)), wave(140, holes=[139])]


def ours(model, item, horizon):
    """[channels, levels, horizon]."""
    (answer,) = model.forecast([item], horizon=horizon, quantiles=LEVELS, allow_negative=True)[
        "forecasts"
    ]
    levels = [
        list(each.values()) if isinstance(each, dict) else np.reshape(each, (horizon, -1)).T
        for each in answer["quantiles"].values()
    ]
    return np.swapaxes(levels, 0, 1)


def theirs(pipeline, item, horizon):
    found = pipeline.predict([item], horizon)[0].numpy()
    found = np.sort(found.reshape(-1, *found.shape[-2:]), axis=1)  # our quantiles never cross
    return found[:, [pipeline.quantiles.index(level) for level in LEVELS]]


def assert_close(actual, expected):
    assert np.abs(actual - expected).max() <= 1e-3 * expected.std()


@pytest.fixture(scope="module")
def pairs(chronos_checkpoints, tiny_folder):
    """Each checkpoint alone, and its reference."""
    bundles = {
        family: tiny.imported(source, tiny_folder / f"alone-{family}", "--no-blend")
        for family, source in chronos_checkpoints.items()
    }
    return {
        family: (
            seqserve.load(bundles[family], precision="fp32"),
            BaseChronosPipeline.from_pretrained(source),
        )
        for family, source in chronos_checkpoints.items()
    }


@pytest.mark.parametrize("horizon", [3, 8, 21])
@pytest.mark.parametrize("family", ["bolt", "2"])
def test_fp32_agrees_with_the_reference(pairs, family, horizon):
    model, pipeline = pairs[family]
    for values in SERIES:
        expected = theirs(pipeline, torch.tensor(values, dtype=torch.float32), horizon)
        assert_close(ours(model, values, horizon), expected)


@pytest.mark.parametrize("horizon", [6, 19])
@pytest.mark.parametrize("targets", [["a"], ["a", "b"]])
def test_chronos_2_reads_channels_and_covariates(pairs, targets, horizon):
    model, pipeline = pairs["2"]
    values = {name: wave(41, holes=[7]) for name in targets}
    past = {"shift": RNG.choice(["day", "night"], 41), "price": wave(41)}
    past["sky"] = RNG.choice(["sun", "rain", "fog"], 41)
    future = {"price": wave(horizon), "sky": RNG.choice(["sun", "rain"], horizon)}
    task = {"target": np.array([*values.values()]), "past_covariates": past}
    expected = theirs(pipeline, task | {"future_covariates": future}, horizon)
    assert_close(ours(model, {"values": values | past, "future": future}, horizon), expected)


@pytest.mark.parametrize("family", ["bolt", "2"])
def test_an_answer_is_the_same_in_any_batch_and_any_split_into_runs(
    chronos_bundle, chronos2_bundle, family
):
    model = seqserve.load(chronos_bundle if family == "bolt" else chronos2_bundle, precision="int8")
    items = [*SERIES, SERIES[1] * 1000, np.stack([wave(33), wave(33), wave(33)], 1)]
    alone = [model.forecast([item], horizon=13)["forecasts"][0] for item in items]
    assert model.forecast(items, horizon=13)["forecasts"] == alone
    model.task.block_tokens = 20
    assert model.forecast(items, horizon=13)["forecasts"] == alone


def test_the_blend_steps_aside_for_covariates_that_are_known_in_advance(pairs, chronos2_bundle):
    blended, alone = seqserve.load(chronos2_bundle, precision="fp32"), pairs["2"][0]
    item = {"values": {"y": wave(30), "price": wave(30)}, "future": {"price": wave(19)}}
    np.testing.assert_array_equal(ours(blended, item, 19), ours(alone, item, 19))
    line = np.arange(10.0, 40.0)  # too short for a meter, whose forecast would be lifted
    errors = [
        np.abs(ours(each, line, 4)[0, 4] - [40, 41, 42, 43]).max() for each in (blended, alone)
    ]
    assert errors[0] < errors[1] / 4


def test_bolt_says_that_it_ignores_covariates(pairs):
    item = {"values": {"y": [1, 2, 3], "price": [4, 5, 6]}, "future": {"price": [7]}}
    (answer,) = pairs["bolt"][0].forecast([item], horizon=1)["forecasts"]
    assert list(answer["point"]) == ["y"]
    assert "reads no covariates" in answer["warnings"][0]


def test_too_much_work_for_one_item_is_refused(pairs):
    with pytest.raises(InputError, match=r"sequences\[0\]: 50 channels .* too much work"):
        pairs["bolt"][0].forecast([np.ones((96, 50))], horizon=10_000)


@pytest.mark.parametrize("setting", [{"input_patch_stride": 2}, {"use_reg_token": False}])
def test_an_unsupported_setting_is_refused_by_name(chronos_checkpoints, tmp_path, setting):
    source = shutil.copytree(chronos_checkpoints["bolt"], tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config["chronos_config"] |= setting
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=next(iter(setting))):
        import_model(source, tmp_path / "model")


@pytest.mark.hub
def test_bolt_from_the_hub(tmp_path):
    bundle = import_model(BOLT_TINY, tmp_path / "bolt", blend=False)
    assert len(bundle.manifest.source["revision"]) == 40
    model = seqserve.load(tmp_path / "bolt", precision="fp32")
    pipeline = BaseChronosPipeline.from_pretrained(BOLT_TINY)
    for values in SERIES:
        expected = theirs(pipeline, torch.tensor(values, dtype=torch.float32), 70)
        assert_close(ours(model, values, 70), expected)

    model = seqserve.load(tmp_path / "bolt")
    assert model.session.precision == "int8"
    sine = 10 * np.sin(2 * np.pi * np.arange(96) / 24)
    items = [sine, sine + 1e9, np.zeros(96), np.full(96, 5), np.full(96, 5000)]
    bare, high, *flat = (each["point"] for each in model.forecast(items, horizon=24)["forecasts"])
    assert np.subtract(high, 1e9) == pytest.approx(bare, abs=0.01)
    assert np.transpose(flat) == pytest.approx(np.tile([0, 5, 5000], (24, 1)), abs=0.01)
