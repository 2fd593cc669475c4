"""An encoder's numerical routines against their references, and what no answer shows."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from seqserve import load
from seqserve.core.signals import resample
from seqserve.encoder.classify import CLASSIFY, ClassifyOptions
from seqserve.encoder.embed import EMBED
from seqserve.encoder.entities import decode_tags
from seqserve.encoder.input import ItemAnswers, Target, plan_items
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.export.kinds import make_framing
from seqserve.model_export.export.verify import run_framed
from seqserve.model_export.training.targets import best_threshold, interval_errors
from seqserve.runtime.plan import BATCH_TOKENS, collate

STORED = Path(__file__).parents[1] / "released"
SINE = np.sin(2 * np.pi * np.arange(64) / 16 + 0.3)
TAGS = ["O", "B-city", "I-city", "B-person", "I-person"]


@pytest.fixture(scope="module")
def model(series_bundle):
    return load(series_bundle)


def answers(model, items, **options):
    return model.classify(items, **options)["predictions"]


def tones(steps):
    return np.sin(np.arange(steps)[:, None] / steps * np.pi * [1000, 2000])


@pytest.mark.parametrize(("given", "wanted"), [(600_000, 40_001), (40_001, 600_000)])
def test_blocks_join_into_the_signal(given, wanted):
    np.testing.assert_allclose(
        resample(tones(given), wanted)[9:-99], tones(wanted)[9:-99], atol=0.01
    )


def test_resampling_keeps_low_tones_and_drops_those_that_would_alias():
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate)[:, None] / rate)

    found = resample(1e9 + tone(5, 4000) + tone(900, 4000), 1000) - 1e9
    np.testing.assert_allclose(found[20:-20], tone(5, 1000)[20:-20], atol=0.02)
    np.testing.assert_allclose(resample(tone(5, 500), 1500)[9:-9], tone(5, 1500)[9:-9], atol=0.01)


def test_decoding_finds_each_texts_likeliest_valid_tags():
    paths = np.array(list(itertools.product(range(len(TAGS)), repeat=4)))
    before = np.pad(paths, ((0, 0), (1, 0)))[:, :-1]
    inside = np.isin(paths, [2, 4])
    paths = paths[(~inside | (before == paths) | (before == paths - 1)).all(1)]
    logits = np.random.default_rng(0).normal(size=(50, 4, len(TAGS)))
    logits[::2, 1, 0] += 30  # surely outside
    expected = paths[logits[:, np.arange(4), paths].sum(2).argmax(1)]
    found = decode_tags(logits.reshape(200, -1), TAGS, np.arange(200) // 4)
    assert found.tolist() == expected.ravel().tolist()
    assert decode_tags(logits[0, 1:2], TAGS, np.zeros(1, int)).tolist() == [0]
    assert decode_tags(logits[0, :0], TAGS, np.zeros(0, int)).tolist() == []


def test_a_threshold_is_half_the_best_f1_where_probabilities_are_calibrated():
    rng = np.random.default_rng(0)
    shares = rng.beta(0.3, 2, 20_000)
    truth = rng.random(len(shares)) < shares
    chosen = shares >= (threshold := best_threshold(shares, truth))
    assert threshold == pytest.approx(
        (chosen & truth).sum() / (chosen.sum() + truth.sum()), abs=0.05
    )


def test_intervals_hold_nine_in_ten_and_follow_the_size_of_the_errors():
    rng = np.random.default_rng(0)
    values = rng.uniform(1, 10, (2, 3000))
    truth = values + values * rng.exponential(0.1, values.shape)
    low, high = Target(errors=interval_errors(values[0], truth[0] - 0.1)).intervals(values[1]).T
    assert ((low <= truth[1] - 0.1) & (truth[1] - 0.1 <= high)).mean() == pytest.approx(
        0.92, abs=0.03
    )
    assert (high - low)[values[1] > 8].mean() > 2.5 * (high - low)[values[1] < 3].mean()


@pytest.mark.parametrize(("batch", "steps"), [(1, 7), (3, 20), (5, 29)])
def test_fp32_agrees_with_torch_at_other_shapes(series_bundle, batch, steps):
    model, rng = load(series_bundle, precision="fp32"), np.random.default_rng(0)
    inputs = collate(model.task.first_rows([rng.normal(size=steps - n) for n in range(batch)]))
    expected = run_framed(load_network(model.bundle), make_framing(model.task), inputs)["logits"]
    np.testing.assert_allclose(model.session.run(inputs)["logits"], expected, atol=1e-4)


def test_an_explanation_covers_the_item_in_small_runs(model):
    item, sizes = np.tile(SINE, 10), []
    plan = model.plan(CLASSIFY, model.task.parse([item]), ClassifyOptions(explain=True))
    while plan.rows:
        sizes.append(plan.rows.tokens)
        plan.step(model.run_graph, plan.rows.count)
    (answer,) = plan.result().records()
    spans = answer.pop("importance")
    assert sum(sizes) == plan.cost > BATCH_TOKENS >= max(sizes)
    assert [span["start"] for span in spans] + [640] == [0] + [span["end"] for span in spans]
    assert [answer] == answers(model, [item])


@pytest.mark.parametrize("options", [{}, {"top_k": 1, "min_confidence": 1}, {"window": 16}])
def test_a_lone_item_gets_the_answer_that_it_gets_in_a_list(model, options):
    noise = np.random.default_rng(0).normal(size=64)
    usual = [SINE, SINE.astype(np.float32), SINE[::-1, None], SINE.tolist(), 1e6 + 1e4 * noise]
    others = [SINE[:3], np.tile(SINE, 3), [*SINE.tolist(), None], SINE > 0, np.c_[SINE, SINE]]
    items, options = [*usual, *others, SINE * 1e200], options | {"on_error": "skip"}
    assert [bool(model.task.encode_usual(each)) for each in items] == [True] * 5 + [False] * 6
    together = [answers(model, [item, SINE], **options)[0] for item in items]
    assert [answers(model, [item], **options)[0] for item in items] == together
    assert "unlike the training data" in together[4]["warnings"][-1]


@dataclass(slots=True)
class Classes(ItemAnswers):
    numbers: np.ndarray

    def records(self, part):
        return [{"number": each} for each in self.numbers[part].tolist()]

    def columns(self, *, spelled):
        return 1, {"number": self.numbers}


def find_classes(task, encoded, options):
    outputs = yield from task.run_rows(encoded, ["logits"])
    return Classes(encoded.items.places, outputs["logits"].argmax(1))


@pytest.mark.parametrize("name", ["series", "text", "image"])
def test_a_new_head_works_on_every_input(name):
    model = load(STORED / "format-2" / name)
    model.routes["number"] = replace(
        EMBED, name="number", reply_field="found", plan=partial(plan_items, find_classes)
    )
    items, labels = model.task.probes()[:2], model.task.contract.labels
    found = [labels[each["number"]] for each in model.ask("number", items)["found"]]
    assert found == [each["label"] for each in model.classify(items)["predictions"]]
