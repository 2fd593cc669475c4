"""Parts of training that no entry point isolates: numerical routines against their references,
networks with chosen weights, and budgets that real data would take minutes to reach."""

import tracemalloc
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

import seqserve
from seqserve.core.items import Corpus, Roster
from seqserve.core.panel import Panel, offsets_of
from seqserve.core.windows import Windows
from seqserve.encoder.input import NO_EXIT
from seqserve.forecaster.dataset import cut_for_training
from seqserve.forecaster.trained import Calibration, ForecasterContract
from seqserve.io.options import Reading
from seqserve.io.series import read_dataset
from seqserve.model_export import train_classifier
from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.export.verify import Reference, run_torch
from seqserve.model_export.graph.cpu import CpuGraph
from seqserve.model_export.models.forecaster import Forecaster, ForecasterConfig
from seqserve.model_export.models.series import StretchedPositions
from seqserve.model_export.models.text import DebertaConfig, ExitConfig, TextClassifier, TextConfig
from seqserve.model_export.pretrained.checkpoint import UnreachableError
from seqserve.model_export.training.compress import (
    PRUNE,
    UNLABELLED,
    TextLessons,
    build_student,
    splice_texts,
)
from seqserve.model_export.training.forecast.calibration import fit_calibration
from seqserve.model_export.training.forecast.objective import FileObjective, Part
from seqserve.model_export.training.heads import fit_ridge
from seqserve.model_export.training.job import TrainingConfig
from seqserve.model_export.training.pruning import list_blocks, prune_into
from seqserve.model_export.training.series.data import ScaledSeries
from seqserve.model_export.training.series.objective import Augmentation, SeriesTraining
from seqserve.model_export.training.targets import Classes
from seqserve.model_export.training.text import start, trainer
from seqserve.runtime.plan import Rows
from seqserve.runtime.session import Session
from tests import tiny
from tests.checkpoints import save_sentence_model
from tests.forecasting.conftest import shops, shops_bundle  # noqa: F401
from tests.model_export.test_train_text import word_salads

# Series models


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 3))
    targets = rng.multinomial(1, softmax(logits, axis=1)).argmax(1)
    scale = Classes(targets.astype(str)).find_best_scale(3 * logits, np.arange(4000))
    assert scale == pytest.approx(1 / 3, rel=0.06)


def test_class_weights_move_answers_towards_a_rare_class():
    targets = np.repeat([0, 1], [190, 10])
    torch.manual_seed(0)
    rates = torch.randn(200, 3) + torch.tensor(targets)[:, None]
    classes, indices = Classes(targets.astype(str)), np.arange(200)
    head, found = torch.nn.Linear(3, 2), []
    for power in (0, 0.5, 1):
        fit_ridge(head, rates, *classes.make_ridge_targets(indices, power))
        found.append(head(rates[190:]).argmax(1).sum())
    assert found[0] < found[1] <= found[2]


def test_left_out_scores_are_not_those_of_the_fit():
    torch.manual_seed(0)
    rates, targets = torch.randn(60, 400), np.arange(60) % 2  # nothing to learn, much to memorise
    left_out = fit_ridge(head := torch.nn.Linear(400, 2), rates, np.eye(2)[targets], np.ones(60))
    assert (head(rates).argmax(1).numpy() == targets).mean() > 0.95
    assert (left_out.argmax(1) == targets).mean() < 0.65


@pytest.mark.parametrize("roughness", [0.1, 1.4])
@pytest.mark.parametrize("change", [None, "noise", "scaling", "shift", "crop", "masking"])
def test_each_augmentation_has_its_switch_and_spares_the_padding(change, roughness):
    values = [np.sin(np.arange(n, dtype=np.float32) / 3)[:, None] + 5 for n in (60, 80) * 8]
    batch = ScaledSeries(values, np.zeros(16, int)).batch(np.arange(16))
    off = dict.fromkeys(("noise", "scaling", "shift", "crop", "masking"), 0)
    config = SeriesTraining(**off | ({change: 0.2} if change else {}))
    changed = Augmentation(config, np.ones(1), roughness)(batch, np.random.default_rng(0))
    assert torch.allclose(changed["values"], batch["values"], atol=1e-5) == (change is None)
    for row, length in zip(changed["values"], changed["lengths"], strict=True):
        assert row[:length].min() > 3 and not row[length:].any()


def test_learned_positions_stretch_to_each_rows_length():
    positions = StretchedPositions(rows=3, width=2)
    added, table = positions(torch.zeros(2, 5, 2), torch.tensor([3, 5])), positions.table
    torch.testing.assert_close(added[0, :3], table)
    torch.testing.assert_close(added[1, ::2], table)
    torch.testing.assert_close(added[1, 1], table[:2].mean(0))


# Forecasters


def panel_of(*series):
    count, offsets = len(series), offsets_of([len(each) for each in series])
    values = np.concatenate(series).reshape(offsets[-1], -1)
    return Panel(roster=Roster(count), places=np.arange(count), values=values, offsets=offsets)


def objective_of(contract, panel, split):
    return FileObjective(contract, panel, cut_for_training(panel, split, contract.horizon), 64)


def random_network(head):
    """Its sizes fit no patch, and no weight is zero."""
    torch.manual_seed(0)
    encoder = EncoderConfig(width=16, heads=2, ff_width=32, channel_attention=True, dropout=0)
    sizes = {
        "context": 22,
        "horizon": 13,
        "patch": 4,
        "covariate_features": 3,
        "future_features": 5,
        "step_network": 8,
    }
    network = Forecaster(ForecasterConfig(encoder=encoder, head=head, channels=2, **sizes))
    for tensor in network.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    return network.eval()


def random_inputs(rows):
    rng = np.random.default_rng(0)
    shapes = {"history": (22, 3), "covariates": (22, 3), "future": (13, 5)}
    inputs = {name: rng.normal(size=(rows, *shape)).astype("f4") for name, shape in shapes.items()}
    places = np.arange(rows, dtype=np.int32)
    return inputs | {"channels": places[:, None] % 2, "groups": places // 2}


@pytest.mark.parametrize("head", ["linear", "last", "decoder"])
def test_each_head_exports_and_batches(head, tmp_path):
    network, inputs = random_network(head), random_inputs(10)
    expected = run_torch(network, inputs)["forecast"]
    for precision, tolerance in {"fp32": 1e-4, "int8": 0.3}.items():
        graph = CpuGraph(precision)
        graph.add_network(network.emit, inputs)
        graph.save(path := tmp_path / f"{precision}.onnx")
        stock, ours = (Session(path, precision, use_kernels=each) for each in (False, True))
        np.testing.assert_allclose(stock.run(inputs)["forecast"], expected, atol=tolerance)
        together = ours.run(inputs)["forecast"]
        np.testing.assert_allclose(together, expected, atol=tolerance)
        alone = ours.run({name: each[:2] for name, each in inputs.items()})["forecast"]
        np.testing.assert_array_equal(alone, together[:2])


def test_the_decoder_reads_only_earlier_patches_of_its_teacher():
    network, inputs = random_network("decoder"), random_inputs(2)
    free = run_torch(network, inputs)["forecast"]
    teacher = free[..., 0].copy()
    teacher[:, 4:] += 1  # from the second patch on
    forced = run_torch(network, inputs | {"teacher": teacher})["forecast"]
    np.testing.assert_allclose(forced[:, :8], free[:, :8], atol=1e-5)
    assert np.abs(forced[:, 8:] - free[:, 8:]).max() > 0.01


def test_training_and_serving_give_the_graph_the_same_inputs(shops, shops_bundle):  # noqa: F811
    task = seqserve.load(shops_bundle).task
    panel = read_dataset(shops, Reading(future="promo")).panel
    objective = objective_of(task.contract, panel, "150,50,0")
    trained = objective.frame(Part(np.array([153]), panel.stops), np.array([0]))
    window = Windows.from_origins(panel, np.array([0]), np.array([153]), task.contract.context)
    served, _ = objective.framing.frame(next(task.runs(window, 7)).inputs)
    assert served.keys() == {"history", "covariates", "future"}
    for name, array in served.items():
        np.testing.assert_allclose(trained[name], array, atol=1e-5)


def test_windows_are_never_all_held():
    def peak(steps):
        panel = panel_of(np.random.default_rng(0).normal(size=(steps, 7)))
        contract = ForecasterContract(context=336, horizon=96, season=24)
        tracemalloc.start()
        objective = objective_of(contract, panel, f"{steps - 100},100,0")
        assert len(list(islice(objective.batches(np.random.default_rng(0)), 2))) == 2
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(174_200) - peak(17_420) < 6 * 174_200 * 7 * 8  # all windows: 432 times the data


def test_calibration_reaches_each_level_at_each_step():
    rng = np.random.default_rng(0)
    scores = 3 * rng.normal(size=(4000, 8)) * np.arange(1, 9)
    calibration = fit_calibration(scores[None], 4000, Calibration(), trust=1)
    edges = np.multiply.outer(calibration.above, calibration.stretch(8))
    exceeded = (scores > edges[:, None]).mean(1)
    np.testing.assert_allclose(exceeded[3], 0.1, atol=0.02)
    np.testing.assert_allclose(exceeded[0], 0.01, atol=0.006)


def test_steps_past_a_short_validation_part_keep_the_last_width():
    scores = 3 * np.random.default_rng(0).normal(size=(4000, 6))
    scores[:, 4:] = np.nan
    widths = fit_calibration(scores[None], 4000, Calibration(), trust=1).widths
    assert widths == pytest.approx([3 * 1.2816] * 6, rel=0.05)


# Pruning and distilling

IDS = torch.randint(50, (96, 12), generator=torch.manual_seed(0))


SEEN, UNSEEN = ({"ids": ids, "lengths": torch.full((len(ids),), 12)} for ids in IDS.split(64))


def teacher(**settings):
    torch.manual_seed(0)
    encoder = EncoderConfig(width=16, heads=4, ff_width=24, **settings)
    network = TextClassifier(TextConfig(encoder=encoder, vocabulary=50, classes=3))
    network.words.data.normal_()
    return network.eval()


def pruned(network, **sizes):
    student = build_student(network, TextLessons, PRUNE, {"model": {}, "encoder": sizes})
    prune_into(network, student, [SEEN])
    return student


def distance(network, student):
    with torch.no_grad():
        return (network(UNSEEN)["logits"] - student(UNSEEN)["logits"]).abs().max().item()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"norm_position": "post", "bias": False, "positions": "rotary"},
        {"merges": [1, 2], "attention": {"kind": "swin", "window": 4}},
        {"attention": {"kind": "reformer", "chunk": 4}, "conformer_taps": 3},
    ],
)
def test_the_parts_that_do_nothing_are_the_ones_removed(settings):
    network = teacher(**settings)
    for index, layer in enumerate(network.encoder.layers):
        for block in list_blocks(layer):
            if hasattr(block, "out"):
                block.out.weight.data[:, 4 * index : 4 * index + 8] = 0  # two heads
            else:
                block.down.weight.data[:, index::3] = 0
    assert distance(network, pruned(network, heads=2, ff_width=16)) < 1e-5
    assert distance(network, pruned(network, heads=1, ff_width=4)) > 1e-3


def test_refitting_makes_up_for_a_lost_unit_with_its_twin():
    network = teacher(layers=1)
    block = network.encoder.layers[0].feed_forward
    with torch.no_grad():
        block.up.weight[1:], block.up.bias[1:] = block.up.weight[0], block.up.bias[0]
    total = block.down.weight.sum(1, keepdim=True)
    found = pruned(network, ff_width=1).encoder.layers[0].feed_forward.down.weight
    torch.testing.assert_close(found, total, atol=0.03 * total.abs().max().item(), rtol=0.03)


def test_fewer_layers_keep_the_first_the_last_and_their_windows():
    network = teacher(layers=3, windows=[4, 6])
    for block in list_blocks(network.encoder.layers[1]):
        for weights in block.parameters():
            weights.data.zero_()
    student = pruned(network, layers=2)
    assert student.config.encoder.windows == (4, 0)
    assert distance(network, student) < 1e-5


def test_a_spliced_text_keeps_its_ends_and_loses_its_label():
    lengths = torch.arange(3, 13).repeat(4)
    ids = (torch.arange(12) < lengths[:, None]) * torch.arange(10, 50)[:, None]
    ids[:, 0], ids[torch.arange(40), lengths - 1] = 1, 2
    batch = {"ids": ids, "lengths": lengths, "targets": torch.ones(40, dtype=torch.int64)}
    spliced = splice_texts(batch, np.random.default_rng(0))
    assert torch.equal(spliced["ids"].clamp(max=3), ids.clamp(max=3))
    changed = (spliced["ids"] != ids).any(1)
    assert 5 < changed.sum() < 35
    assert torch.equal(spliced["targets"] == UNLABELLED, changed)


# Text models

DEBERTA = DebertaConfig(
    distance_keys=True,
    distance_queries=True,
    shared_layers=True,
    farthest=16,
    buckets=0,
    distance_norm=True,
    taps=3,
    convolution_activation="gelu",
)


@pytest.mark.parametrize(
    ("norm", "design"),
    [
        ("post", {"token_types": 2, "pooling": "first", "pooler": "tanh"}),
        ("post", {"deberta": DEBERTA, "pooling": "first"}),
        ("pre", {"local_rotary_base": 100.0, "prototypes": 2}),
    ],
)
def test_each_family_gives_torchs_answer_at_every_exit(tmp_path, norm, design):
    torch.manual_seed(0)
    encoder = EncoderConfig(width=16, heads=2, ff_width=32, layers=3, norm_position=norm)
    exits = [ExitConfig(layers=layers, units=8) for layers in range(3)]
    config = TextConfig(encoder=encoder, vocabulary=20, classes=3, exits=exits, **design)
    network, graph, rng = TextClassifier(config).eval(), CpuGraph("fp32"), np.random.default_rng(0)
    rows = []
    for length, depth in enumerate([0, 1, NO_EXIT, 2] * 3, 2):
        inputs = {"ids": rng.integers(20, size=(1, length)), "lengths": [length], "depth": [depth]}
        if config.token_types:
            inputs["types"] = rng.integers(2, size=(1, length))
        rows.append(Rows({name: np.int32(each) for name, each in inputs.items()}, 1, length))
    graph.add_network(network.emit, rows[0].inputs)
    graph.save(tmp_path / "graph.onnx")
    reference = Reference(network, rows)
    assert [each["layers"].item() for each in reference.outputs] == [0, 1, 3, 2] * 3
    assert reference.error(Session(tmp_path / "graph.onnx", "fp32").run) < 1e-4
    bare = TextClassifier(config.model_copy(update={"exits": ()})).eval()
    bare.load_state_dict(network.state_dict(), strict=False)
    np.testing.assert_allclose(
        Reference(bare, rows[2:3]).outputs[0]["logits"], reference.outputs[2]["logits"], atol=1e-6
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("encoder"), corpus=list(tiny.reviews().text))


def test_tuning_that_helps_is_kept(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(trainer, "TUNING", TrainingConfig(learning_rate=3e-3))  # for random weights
    words = word_salads(800)
    early = np.isin(words[:, 0], np.unique(words)[::2])  # the mean of the words does not show it
    table = pd.DataFrame({"text": list(map(" ".join, words)), "label": np.where(early, "a", "b")})
    training = train_classifier(table, tmp_path / "model", base=encoder).manifest.training
    assert training["history"] and training["validation"]["accuracy"] > 0.9


def test_a_large_file_is_sampled_and_keeps_its_rare_class(tmp_path, encoder, monkeypatch, capsys):
    monkeypatch.setattr(trainer, "FROZEN_TOKENS", 100)
    monkeypatch.setattr(trainer, "FEWEST_READ", 100)
    texts = list(map(" ".join, word_salads(1000)))
    table = pd.DataFrame({"text": texts, "label": ["rare"] * 8 + ["usual"] * 992})
    assert (
        train_classifier(table, tmp_path / "m", base=encoder).manifest.training["items"] == 8 + 100
    )
    assert "108 of the 1,000 texts" in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.parametrize(
    ("english", "texts"),
    [
        (True, ["blue cotton shirt", "wireless mouse", "refund please", "reset password"]),
        (True, ["Where is my café order?", "see https://x.example/qzx_wv", "lol thx for the help"]),
        (False, ["Mijn pakket is niet aangekomen", "Het is te laat geleverd"]),
        (False, ["No puedo entrar en mi cuenta", "Quiero cancelar el pedido"]),
        (False, ["Saya mau membatalkan pesanan", "Paket belum sampai"]),
        (False, ["Je voudrais annuler ma commande", *["I want to cancel my order"] * 5]),
        (False, ["送餐太慢了", "Где мой заказ?"]),
    ],
)
def test_languages_are_told_from_english(english, texts):
    try:
        assert start.is_english(Corpus.from_texts(texts)) == english
    except UnreachableError:
        pytest.skip("the hub is out of reach")
