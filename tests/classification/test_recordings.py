"""Novelty, abstaining, and long recordings: windows, segments and sample rates."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

from seqserve import InputError, load
from seqserve.model_export import train_classifier
from tests.classification.samples import copy_with
from tests.servers import serve, wait_until
from tests.tiny import command

RATE = 1600
TINY = {
    "model": {"filters": 64, "stem_width": 16},
    "encoder": {"width": 16, "heads": 2, "ff_width": 32, "layers": 1},
}


def hum(steps, kind="sine", rate=RATE, seed=0):
    """[steps, 2]: a wave of about 15 steps a cycle, beside faint noise."""
    rng = np.random.default_rng(seed)
    wave = np.sin(2 * np.pi * 107.3 * np.arange(steps) / rate + 0.3)
    wave = {"sine": wave, "square": np.sign(wave), "rattle": rng.normal(0, 0.7, steps)}[kind]
    return np.column_stack([wave, np.zeros(steps)]) + rng.normal(0, 0.05, (steps, 2))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hums")
    for seed, kind in enumerate(("sine", "square"), 10):
        (folder / "data" / kind).mkdir(parents=True)
        wavfile.write(folder / "data" / kind / "a.wav", RATE, hum(1600, kind, seed=seed))
    return train_classifier(folder / "data", folder / "m", config=TINY, epochs=3, window=64).folder


@pytest.fixture(scope="module")
def model(bundle):
    return load(bundle)


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    shutil.copytree(bundle.parent, models / "hums")
    with serve(models) as running:
        yield running


def measure_rise(server, items, *metrics):
    """Sends items, and gives their answers and how far each of these metrics rose."""
    before = [server.metric(f"seqserve_{name}") for name in metrics]
    reply = server.client.post("/classify", json={"sequences": np.array(items).tolist()}).json()
    wait_until(lambda: server.metric(f"seqserve_{metrics[0]}") > before[0], "the metrics")
    after = [server.metric(f"seqserve_{name}") for name in metrics]
    return reply["predictions"], np.subtract(after, before).tolist()


def answers(model, items, **options):
    return model.classify(items, **options)["predictions"]


def flagged(answer):
    return any("unlike the training data" in each for each in answer.get("warnings", ()))


def runs(answer):
    return [(each["start"], each["end"], each["label"]) for each in answer["segments"]]


def assert_changes_at(answer, step, end, within=32):
    """Overlapping windows place a change to within half a window."""
    (start, change, before), (again, last, after) = runs(answer)
    assert (start, before, again, last, after) == (0, "sine", change, end, "square")
    assert abs(change - step) <= within
    return change


def test_familiar_items_spread_over_the_range_of_novelty(model):
    found = answers(model, hum(6400, seed=5).reshape(100, 64, 2))
    assert not any(map(flagged, found))
    assert 0.25 < np.median([each["novelty"] for each in found]) < 0.8


@pytest.mark.parametrize(
    "item",
    [hum(64, "rattle"), hum(64) * [1, 0], hum(64) * 9.81, hum(64)[:, ::-1]],
    ids=["new fault", "dead sensor", "wrong unit", "wrong order"],
)
def test_an_unknown_input_is_flagged_and_counted(server, item):
    counters = "novelty_checks_total", "novel_items_total"
    (known, unknown), counts = measure_rise(server, [hum(64), item], *counters)
    assert (flagged(known), flagged(unknown), unknown["novelty"]) == (False, True, 1)
    assert counts == [2, 1]


def test_drift_is_the_mean_in_training_z_scores(server, model):
    contract = model.bundle.manifest.contract
    step = np.add(contract["mean"], np.multiply(contract["std"], [3, -1]))
    _, rises = measure_rise(server, [[step] * 64], "input_drift_count", "input_drift_sum")
    assert rises == pytest.approx([1, 3])


def test_below_min_confidence_there_is_no_label(model):
    items = [hum(64), (hum(64) + hum(64, "square")) / 2]
    sure, unsure = (each["confidence"] for each in answers(model, items))
    least = (sure + unsure) / 2
    assert [each["label"] for each in answers(model, items, min_confidence=least)] == ["sine", None]
    steps = pd.DataFrame(np.concatenate(items), columns=["channel_1", "channel_2"])
    labels = model.predict(steps, min_confidence=least, stride=64)["label"]
    assert labels.isna().tolist() == [False, True]


def test_a_late_fault_is_found_whatever_the_batch(model):
    steps = 64 * (model.bundle.manifest.contract["step_limit"] // 64 + 2)
    item = np.concatenate([hum(steps), hum(200, "square")])
    (answer,) = answers(model, [item])
    change = assert_changes_at(answer, steps, steps + 200)
    assert answer["label"] == "sine" and f"'square' from step {change:,}" in answer["warnings"][0]
    short, beside = answers(model, [hum(70), item])
    assert beside == answer and [short] == answers(model, [hum(70)])
    assert "Truncated" in answers(model, [item], window=False)[0]["warnings"][0]


def test_a_late_stretch_of_something_new_is_flagged(model):
    assert flagged(answers(model, [np.concatenate([hum(640), hum(128, "rattle")])])[0])
    assert not flagged(answers(model, [hum(768)])[0])


def test_segments_are_in_the_recordings_own_steps_and_times(model):
    item = np.concatenate([hum(384, rate=3 * RATE), np.repeat(hum(192, "square"), 3, axis=0)])
    (answer,) = answers(model, [item], sample_rate=3 * RATE, explain=True, stride=192)
    assert runs(answer) == [(0, 384, "sine"), (384, 960, "square")]
    assert [each["end_time"] for each in answer["segments"]] == [0.08, 0.2]
    spans = answer["importance"]
    assert spans[0]["start"] >= 384 and spans[-1]["end"] - spans[0]["start"] == 192
    stamps = [f"2024-01-01T00:00:00.{step:03}" for step in range(128)]
    (answer,) = answers(model, [{"values": hum(128), "timestamps": stamps}])
    assert [answer["segments"][0][key] for key in ("start_time", "end_time")] == stamps[::127]


def test_a_file_at_another_rate_gives_windows_or_segments(bundle, tmp_path):
    signal = np.concatenate([hum(256, rate=2 * RATE), np.repeat(hum(64, "square"), 2, axis=0)])
    wavfile.write(file := tmp_path / "fast.wav", 2 * RATE, signal)
    command("predict", bundle, file, "--stride", 128, "--output", out := tmp_path / "out.csv")
    assert pd.read_csv(out)[["id", "label"]].values.tolist() == [
        ["0-128", "sine"],
        ["128-256", "sine"],
        ["256-384", "square"],
    ]
    command("predict", bundle, file, "--segments", "--stride", 128, "--output", out)
    assert pd.read_csv(out)[["label", "segment_label", "segment_end_time"]].values.tolist() == [
        ["sine", "sine", 0.08],
        ["sine", "square", 0.12],
    ]


def test_a_resampled_file_is_explained_in_its_own_steps(series_bundle, tmp_path):
    folder = copy_with(series_bundle, tmp_path / "rated", sample_rate=RATE)
    signal = np.concatenate([hum(256, rate=2 * RATE), np.repeat(hum(64, "square"), 2, axis=0)])
    wavfile.write(file := tmp_path / "fast.wav", 2 * RATE, signal[:, 0])
    out = tmp_path / "out.json"
    command("predict", folder, file, "--explain", "--stride", 128, "--output", out)
    (answer,) = json.loads(out.read_text())["predictions"]
    assert runs(answer) == [(0, 256, "sine"), (256, 384, "square")]
    assert [each["end_time"] for each in answer["segments"]] == [0.08, 0.12]
    assert answer["importance"][-1]["end"] - answer["importance"][0]["start"] == 128


def test_each_window_of_a_table_is_checked_by_itself(model):
    steps = hum(160)
    steps[70, 0], steps[150, 1] = np.nan, 1e200
    with pytest.warns(UserWarning, match="filled in|Skipped 1 item"):
        table = pd.DataFrame(steps, columns=["channel_1", "channel_2"])
        found = model.predict(table, stride=32, on_error="skip")
    assert found["id"].tolist() == ["0-64", "32-96", "64-128"]
    alone = answers(model, [steps[start : start + 64] for start in (0, 32, 64)])
    assert found["confidence"].tolist() == [each["confidence"] for each in alone]
    assert found["warnings"].notna().tolist() == [False, True, True]


def test_a_table_gives_its_own_times_to_its_segments(model, series_bundle):
    table = pd.DataFrame(
        np.concatenate([hum(128), hum(64, "square")]), columns=["channel_1", "channel_2"]
    )
    table["time"] = pd.date_range("2024-03-01", periods=192, freq="min")
    with pytest.warns(UserWarning, match="another label"):
        assert model.predict(table, window=True)["segment_label"].tolist() == ["sine", "square"]
    with pytest.warns(UserWarning, match="another label"):
        long = pd.concat([table] * 40).assign(time=pd.date_range("2024-03-01", periods=7680))
        found = load(series_bundle).predict(long[["time", "channel_1"]], stride=64)
    assert found["segment_start_time"][:2].tolist() == ["2024-03-01", "2024-07-07"]
    (answer,) = answers(model, table, stride=64)
    assert answer["segments"][1]["start_time"] == "2024-03-01T02:08:00"


def test_a_table_body_takes_window_as_a_json_one_does(server):
    item = np.concatenate([hum(128), hum(64, "square")])
    body = pd.DataFrame(item, columns=["channel_1", "channel_2"]).to_csv(index=False)
    post, headers = server.client.post, {"content-type": "text/csv"}
    table = post("/classify?window=true", content=body, headers=headers).json()
    listed = post("/classify", json={"sequences": [item.tolist()], "window": True}).json()
    asked = post("/classify?normal=sine&stride=64", content=body, headers=headers)
    (alarm,) = asked.json()["predictions"]
    assert table == listed
    assert_changes_at(table["predictions"][0], 128, 192)
    assert (alarm["label"], listed["predictions"][0]["label"]) == ("square", "sine")
    assert runs(alarm) == [(0, 128, "sine"), (128, 192, "square")]


def test_any_series_model_can_be_asked_for_windows(series_bundle):
    item = np.concatenate([hum(128), hum(64, "square")])[:, 0]
    for window in (True, 64):
        (answer,) = answers(load(series_bundle), [item], window=window)
        assert_changes_at(answer, 128, 192)


def test_a_sequence_past_the_models_limit_is_read_to_its_end(series_bundle):
    model = load(series_bundle)
    steps = model.bundle.manifest.contract["step_limit"] + 64
    item = np.concatenate([hum(steps), hum(128, "square")])[:, 0]
    assert_changes_at(answers(model, [item])[0], steps, steps + 128)
    table = pd.DataFrame({"id": 7, "value": item})
    with pytest.warns(UserWarning, match="another label"):
        assert model.predict(table)["label"].tolist() == ["sine"]


@pytest.mark.parametrize("start", range(256, 320, 8))
def test_a_fault_of_one_window_is_found_wherever_it_falls(model, start):
    item = hum(640)
    item[start : start + 64] = hum(640, "square")[start : start + 64]
    (answer,) = answers(model, [item], normal="sine")
    (fault,) = (each for each in runs(answer) if each[2] == "square")
    assert fault[0] < start + 32 < fault[1]
    assert (
        answer["label"] == "square" == max(answer["probabilities"], key=answer["probabilities"].get)
    )
    assert answers(model, [item], normal="sine", min_confidence=1)[0]["label"] is None
    assert answers(model, [hum(640)], normal="sine")[0]["label"] == "sine"


def test_a_quiet_fault_of_half_a_window_is_found(tmp_path):
    def record(steps, kind, seed):
        return hum(steps, seed=seed) if kind == "healthy" else 0.4 * hum(steps, "rattle", seed=seed)

    for seed, kind in enumerate(("healthy", "fault")):
        (tmp_path / "data" / kind).mkdir(parents=True)
        wavfile.write(tmp_path / "data" / kind / "a.wav", RATE, record(3200, kind, seed))
    config = TINY | {"training": {"novelty": False}}
    model = load(
        train_classifier(
            tmp_path / "data", tmp_path / "m", config=config, epochs=8, window=64
        ).folder
    )
    items = [hum(320, seed=seed) for seed in range(8)]
    assert {each["label"] for each in answers(model, items, normal="healthy")} == {"healthy"}
    for start, item in zip(range(100, 124, 3), items, strict=True):
        item[start : start + 32] = record(32, "fault", start)
    assert {each["label"] for each in answers(model, items, normal="healthy")} == {"fault"}
    for answer in answers(model, items):
        assert [label for _, _, label in runs(answer)] == ["healthy", "fault", "healthy"]


def test_a_files_windows_overlap_and_reach_its_end(bundle, tmp_path):
    wavfile.write(
        file := tmp_path / "late.wav", RATE, np.concatenate([hum(330), hum(60, "square")])
    )
    command("predict", bundle, file, "--output", out := tmp_path / "out.csv")
    found = pd.read_csv(out)
    assert found["id"][:2].tolist() == ["0-64", "16-80"]
    assert found[["id", "label"]].values[-1].tolist() == ["326-390", "square"]
    command("predict", bundle, file, "--normal", "sine", "--output", out)
    assert set(pd.read_csv(out)["label"]) == {"square"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 10**6}, "the model reads up to"),
        ({"window": 1}, "Make `window` or `stride` larger"),
        ({"stride": 1}, "Make `window` or `stride` larger"),
        ({"normal": "fine"}, "labels are .*'sine'"),
        ({"sample_rate": 0.01}, "Check `sample_rate`"),
    ],
)
def test_absurd_options_are_refused_before_any_work(model, options, message):
    with pytest.raises(InputError, match=message):
        model.classify([hum(300_000)], **options)
