"""The operators around a trained forecaster: the kernels, their bodies and numpy agree."""

from functools import partial

import numpy as np
import pytest
import torch

from seqserve.core.panel import Columns
from seqserve.forecaster.covariates import Covariate
from seqserve.forecaster.trained import Calibration, ForecasterContract, Profile
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.export.verify import run_torch
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.graph.cuda import CudaGraph
from seqserve.model_export.graph.forecaster import ForecasterFraming, frame_windows
from seqserve.model_export.graph.guides import GUIDES
from seqserve.model_export.models.forecaster import Forecaster, ForecasterConfig
from seqserve.runtime.format1 import network_inputs
from seqserve.runtime.session import Session
from tests.kernels.running import choose_kernels

PRICE, HEAT = Covariate(name="price", mean=3, std=2), Covariate(name="heat", mean=-1, std=0.5)
PROMOTION = Covariate(name="promotion", categories=("none", "mail", "radio"))
PAIR = {
    "columns": Columns(targets=("a", "b"), channels=("a", "b")),
    "mean": (0, 0),
    "std": (1, 1),
}
CONTRACTS = {
    "monthly": ForecasterContract(context=72, horizon=18, season=12, calendar=("year",)),
    "no season": ForecasterContract(context=9, horizon=11, season=1),
    "weeks": ForecasterContract(context=70, horizon=40, season=4, mixed=True, **PAIR),
    "found": ForecasterContract(context=50, horizon=7),
    "past": ForecasterContract(context=20, horizon=1, season=3, past=(PROMOTION,), gap=HEAT),
    "known": ForecasterContract(
        context=41,
        horizon=16,
        season=7,
        past=(HEAT,),
        future=(PRICE, PROMOTION),
        calendar=("day", "week"),
        calibration=Calibration(below=(1, 2, 3, 1, 0, 0.5, 0.2, 0.1), widths=(1, 1.5, 3)),
        **PAIR,
    ),
}
FORMAT_1 = dict(CONTRACTS)
CONTRACTS |= {
    "classical": ForecasterContract(
        context=60, horizon=18, season=12, classical=True, floored=True
    ),
    "long": ForecasterContract(
        context=100,
        horizon=25,
        season=3,
        profile=Profile(period=21, cycles=4, window=18),
        **PAIR,
    ),
    "sales": ForecasterContract(
        context=30,
        horizon=5,
        season=4,
        future=(PRICE.model_copy(update={"log": True}), PROMOTION),
        static=(HEAT.model_copy(update={"codes": (1, 2)}), PROMOTION),
        classical=True,
        log_unit=0.5,
        profile=Profile(period=4, cycles=7, window=30),
        **PAIR,
    ),
}
each_contract = pytest.mark.parametrize("contract", CONTRACTS.values(), ids=list(CONTRACTS))


def covariates_of(contract):
    return [each for each in (*contract.past, contract.gap, *contract.future) if each]


def make_inputs(contract, items=24):
    """Cycles, walks and noise at many scales, short and long, half of them with holes."""
    rng, steps = np.random.default_rng(0), contract.context + 9
    shape = items, steps, len(contract.mean) or 3

    def sizes():
        return 10 ** rng.uniform(-2, 1, (items, 1, 1))

    def with_holes(array):
        array[::2][rng.random(array[::2].shape) < 0.25] = np.nan
        return array

    def columns(covariates, length):
        drawn = [
            rng.integers(-1, 3, (items, length))
            if each.categories
            else rng.normal(2, 3, (items, length))
            for each in covariates
        ]
        return with_holes(np.stack(drawn, 2).astype(np.float64))

    periods = rng.integers(2, 13, (items, 1, 1))
    cycle = np.sin(2 * np.pi * np.arange(steps)[:, None] / periods + rng.uniform(0, 6, shape[2]))
    noise, shocks = rng.normal(size=(2, *shape))
    values = 1e3 * sizes() + 5 * sizes() * cycle + sizes() * noise + sizes() * shocks.cumsum(1)
    lengths = rng.integers(contract.context // 2, steps + 1, items).astype(np.int32)
    lengths[:5] = 0, 1, 2, 3, steps
    inputs = {"values": with_holes(values), "lengths": lengths}
    if covariates := covariates_of(contract):
        inputs["covariates"] = columns(covariates, steps)
    if contract.future:
        inputs["future"] = columns(contract.future, contract.horizon)
    if contract.static:
        inputs["static"] = columns(contract.static, 1)[:, 0].round()
    if contract.floored:
        inputs["values"][6:10] = inputs["values"][6:10].clip(
            np.nanmedian(values[6]), None
        ) - np.nanmedian(values[6])
        inputs["allow_negative"] = np.arange(items) % 3 == 0
    if contract.calendar:
        inputs["days"] = rng.integers(-9999, 30000, (items, 1)) + np.arange(contract.horizon) / 8
        inputs["days"][3] = np.nan
    if contract.season is None:
        inputs["season"] = rng.choice([0, 0, 1, 5, 49, 50, 53, 400], items).astype(np.int32)
    for name in inputs.keys() & {"values", "covariates"}:
        inputs[name][np.arange(steps) >= lengths[:, None]] = np.inf
    return inputs


def run(contract, inputs, native=True):
    """What the network is given, and what becomes of an answer that depends on all of that."""
    framing, framed = ForecasterFraming(contract), {}

    def network(given):
        framed.update(given)
        return {"forecast": given["future"][..., [3, 6, 8]] + given["history"][:, -1:]}

    with choose_kernels(native):
        outputs = framing.run(network, inputs)
    return framed | outputs


@pytest.mark.parametrize("contract", FORMAT_1.values(), ids=list(FORMAT_1))
def test_the_kernels_frame_as_format_1_did(contract):
    """Weights that were trained then can be exported again."""
    inputs = make_inputs(contract)
    found = run(contract, inputs)
    _, (base, unit, _) = ForecasterFraming(contract).frame(inputs)
    targets = inputs["values"].shape[2]
    for item in range(len(inputs["values"])):
        season = contract.season or int(found["seasons"][item])
        own = {name: array[item : item + 1] for name, array in inputs.items()}
        framed, wanted_base, wanted_unit = network_inputs(contract.model_dump(), own, season)
        rows = np.s_[item * targets : (item + 1) * targets]
        framed.pop("groups", None)
        for name, wanted in framed.items():
            np.testing.assert_allclose(found[name][rows], wanted, atol=1e-4, err_msg=name)
        np.testing.assert_allclose(base[rows], wanted_base, rtol=1e-9)
        np.testing.assert_allclose(unit[rows], wanted_unit, rtol=1e-5)


@each_contract
def test_the_bodies_give_what_the_kernels_do(contract):
    inputs, framing = make_inputs(contract), ForecasterFraming(contract)
    native, portable = (run(contract, inputs, native) for native in (True, False))
    assert (np.diff(native["quantiles"], axis=1) >= 0).all()
    assert native["future"].shape[2] == framing.future_features
    for outputs in (native, portable):
        outputs |= framing.in_network_units(inputs, outputs)
    for name, wanted in native.items():
        assert portable[name].dtype == wanted.dtype and np.isfinite(wanted).all()
        np.testing.assert_allclose(portable[name], wanted, rtol=1e-4, atol=1e-4, err_msg=name)


@each_contract
def test_an_item_has_the_same_bits_alone_and_without_padding(contract):
    inputs = make_inputs(contract)
    together = run(contract, inputs)
    together.pop("groups", None)
    for item, length in enumerate(inputs["lengths"]):
        own = {name: array[item : item + 1] for name, array in inputs.items()}
        own |= {name: own[name][:, :length] for name in own.keys() & {"values", "covariates"}}
        alone = run(contract, own)
        for name, array in together.items():
            rows = len(alone[name])
            np.testing.assert_array_equal(alone[name], array[item * rows : (item + 1) * rows])


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("found", "linear"),
        ("weeks", "last"),
        ("known", "decoder"),
        ("sales", "linear"),
        ("long", "linear"),
    ],
)
def test_every_whole_graph_gives_what_torch_does(name, head, tmp_path):
    contract = CONTRACTS[name]
    framing, inputs = ForecasterFraming(contract), make_inputs(contract, items=8)
    encoder = EncoderConfig(
        width=16, heads=2, ff_width=16, layers=1, channel_attention=contract.mixed
    )
    config = ForecasterConfig(
        encoder=encoder,
        context=contract.window,
        horizon=contract.horizon,
        patch=6,
        head=head,
        channels=len(contract.mean) or 1,
        covariate_features=framing.covariate_features,
        static_features=len(framing.static_tracks),
        future_features=framing.future_features,
    )
    network = Forecaster(config).eval()
    for weights in network.state_dict().values():
        weights += 0.05 * torch.randn(weights.shape)
    wanted = framing.in_network_units(inputs, framing.run(partial(run_torch, network), inputs))
    for graph, use_kernels, tolerance in (
        (CpuGraph("fp32"), True, 1e-4),
        (CpuGraph("fp32"), False, 1e-3),
        (CudaGraph("fp16"), False, 0.1),
    ):
        framing.emit(graph, network.emit)
        graph.save(path := tmp_path / f"{tolerance}.onnx")
        outputs = Session(path, "fp32", threads=1, use_kernels=use_kernels).run(inputs)
        for key, found in framing.in_network_units(inputs, outputs).items():
            np.testing.assert_allclose(found, wanted[key], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("native", [True, False])
def test_optional_inputs_default_to_undated_and_to_finding_the_season(native):
    contract = ForecasterContract(context=50, horizon=7, calendar=("week",))
    inputs = make_inputs(contract)
    bare = run(contract, {name: inputs[name] for name in ("values", "lengths")}, native)
    spelled = run(
        contract, inputs | {"days": inputs["days"] * np.nan, "season": 0 * inputs["season"]}, native
    )
    np.testing.assert_equal(bare, spelled)
    assert not bare["future"][..., len(GUIDES) :].any()


@pytest.mark.parametrize("native", [True, False])
def test_a_constant_is_forecast_exactly_and_a_line_by_its_trend(native):
    values = np.stack([np.full(30, 0.1), 1e9 + np.arange(30.0)], 1)[None]
    inputs = {"values": values, "lengths": np.array([30], np.int32)}
    found = run(CONTRACTS["no season"], inputs, native)
    assert (found["quantiles"][..., 0] == 0.1).all()
    _, (base, unit, _) = ForecasterFraming(CONTRACTS["no season"]).frame(inputs)
    trend = base[1] + unit[1] * found["future"][1, :, GUIDES.index("trend")]
    np.testing.assert_allclose(trend - 1e9, np.arange(30, 41), rtol=1e-5)


@pytest.mark.parametrize("native", [True, False])
def test_a_profile_ignores_one_odd_week_and_shows_the_present_surprise(native):
    contract = CONTRACTS["long"]
    week = np.random.default_rng(0).normal(size=21)
    values = np.resize(week, 105)
    values[42:63] += 50
    values[-8:] += 1
    inputs = {"values": np.tile(values[None, :, None], 2), "lengths": np.int32([105])}
    _, (base, unit, _) = ForecasterFraming(contract).frame(inputs)
    median, _, *surprises = unit[0] * run(contract, inputs, native)["future"][0, :, -10:-5].T
    np.testing.assert_allclose((base[0] + median)[:13], week[:13], atol=1e-5)
    np.testing.assert_allclose(surprises, 1, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("lengths", lambda lengths: lengths + 1, "lengths.4. is 51"),
        ("covariates", lambda array: array[:, 1:], "covariates has shape"),
        ("future", lambda array: array[1:], "future has shape"),
        ("days", lambda array: array[:2], "days has shape"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(name, change, message):
    inputs = make_inputs(CONTRACTS["known"])
    with pytest.raises(Exception, match=f"{frame_windows.name}: {message}"):
        run(CONTRACTS["known"], inputs | {name: change(inputs[name])})
