"""Long texts, which are read in windows, and texts with nothing that the model can read."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError, load
from tests.servers import serve
from tests.tiny import command

STORED = Path(__file__).parents[1] / "released"
PRAISE, COMPLAINT = "The film was superb. ", "The parcel was broken. "
BLANKS = ["", " \t\n", "\u200b\u200d\ufeff", "\u00a0\u3164\u2800", "\x00\u00ad"]


@pytest.fixture(scope="module")
def model(text_bundle):
    return load(text_bundle)


def answers(model, items, **options):
    return model.classify(items, **options)["predictions"]


def labels_of(answer):
    return [each["label"] for each in answer["segments"]]


def test_the_end_of_a_long_text_counts_and_segments_are_in_its_characters(model):
    # Normalising makes two characters of the ligature, and drops the zero-width ones.
    start = "The ﬁlm was   superb.\u200b\u200b\n" * 1500
    text = start + COMPLAINT * 3000
    (answer,) = answers(model, [text])
    first, second = answer["segments"]
    assert (answer["label"], labels_of(answer)) == ("complaint", ["praise", "complaint"])
    assert (first["start"], first["end"], second["end"]) == (0, second["start"], len(text))
    assert abs(first["end"] - len(start)) < 1000
    assert "from character 0" in answer["warnings"][0]
    (cut,) = answers(model, [text], window=False)
    assert cut["label"] == "praise" and "truncated" in cut["warnings"][0]


def test_an_answer_is_the_same_beside_long_texts(model):
    items = [
        "dull",
        PRAISE * 200,
        "",
        {"text": "warm", "pair": COMPLAINT * 99},
        " " * 5000 + "late",
    ]
    assert answers(model, items) == [answers(model, [item])[0] for item in items]
    assert answers(model, items[-1:]) == answers(model, ["late"])


def test_each_window_is_read_as_that_part_alone_would_be(model):
    size = len(model.task.tokenizer.encode(PRAISE * 3))
    parts = [PRAISE * 3, "The meal was dull. " * 3]
    (answer,) = answers(model, ["".join(parts)], window=size, stride=size)
    alone = [each["confidence"] for each in answers(model, parts)]
    assert [each["confidence"] for each in answer["segments"]] == pytest.approx(alone)
    assert answer["segments"][1]["start"] == len(parts[0])


def test_with_normal_one_part_decides_and_is_explained(model):
    text = PRAISE * 400 + COMPLAINT * 70 + PRAISE * 400
    assert answers(model, [text])[0]["label"] == "praise"
    (answer,) = answers(model, [text], normal="praise", explain=True)
    assert answer["label"] == "complaint"
    assert "broken" in text[answer["importance"][0]["start"] : answer["importance"][-1]["end"]]


def test_the_longer_text_of_a_pair_slides(model):
    pair = PRAISE * 200 + COMPLAINT * 200
    (answer,) = answers(model, [{"text": "The film", "pair": pair}], explain=True)
    assert labels_of(answer) == ["praise", "complaint"]
    assert (answer["segments"][1]["end"], answer["segments"][1]["field"]) == (len(pair), "pair")
    assert [(each["start"], each["end"]) for each in answer["importance"]] == [(0, 3), (4, 8)]
    assert "truncated" in answers(model, [{"text": pair, "pair": pair}])[0]["warnings"][0]


@pytest.mark.parametrize("stored", ["format-1/text", "format-2/text"])
def test_a_stored_bundle_reads_it_all(stored):
    text = PRAISE * 50 + COMPLAINT * 50
    long, blank = answers(load(STORED / stored), [text, "\u200b"])
    assert long["segments"][-1]["end"] == len(text) and blank["label"] is None


def test_a_regressor_reads_it_all_and_an_embedder_when_asked():
    texts = [PRAISE * 30, PRAISE * 30 + COMPLAINT * 300, COMPLAINT * 30]
    found = load(STORED / "format-2/text-regressor").regress(texts)["predictions"]
    good, mixed, bad = (each["value"] for each in found)
    assert abs(mixed - bad) < abs(mixed - good)
    embedder = load(STORED / "format-2/embedder")
    starts, whole = (
        np.array([each["vector"] for each in embedder.embed(texts, **options)["embeddings"]])
        for options in ({}, {"window": True})
    )
    assert (starts[0] == starts[1]).all()
    assert np.linalg.norm(whole[1] - whole[2]) < np.linalg.norm(whole[1] - whole[0])


def test_a_prompt_does_not_move_the_words_of_an_explanation(tmp_path):
    folder = shutil.copytree(STORED / "format-2/embedder", tmp_path / "embedder")
    (file,) = folder.rglob("manifest.json")
    manifest = json.loads(file.read_text())
    manifest["contract"] |= {"prompts": {"query": "the "}, "default_prompt": "query"}
    file.write_text(json.dumps(manifest))
    (answer,) = answers(load(folder), ["a film"], candidate_labels=["good", "bad"], explain=True)
    words = ["a film"[each["start"] : each["end"]].strip() for each in answer["importance"]]
    assert words == ["a", "film"]


def test_an_empty_or_invisible_text_gets_no_label(model):
    *blanks, good = found = answers(model, [*BLANKS, PRAISE], explain=True)
    json.dumps(found, allow_nan=False)
    assert all(each["label"] is None and "empty" in each["warnings"][0] for each in blanks)
    assert good["label"] == "praise"


def test_mostly_unknown_tokens_get_a_warning(model):
    foreign, sprinkled = answers(model, ["Посылка пришла разбитой", PRAISE + "☃"])
    assert "unknown to the model" in foreign["warnings"][0]
    assert "unknown to the model" not in str(sprinkled)


@pytest.mark.parametrize(("name", "header"), [("texts.txt", ""), ("texts.csv", "text\n")])
def test_a_file_has_one_answer_for_each_row(text_bundle, tmp_path, name, header):
    rows = [PRAISE, "", PRAISE * 100 + COMPLAINT * 300, "\u200b", COMPLAINT]
    (file := tmp_path / name).write_text(header + "\n".join(rows) + "\n\n")
    found = pd.read_csv(io.StringIO(command("predict", text_bundle, file)))
    assert found["id"].tolist() == [1, 2, 3, 4, 5]
    assert found["label"].fillna("").tolist() == ["praise", "", "complaint", "", "complaint"]
    found = pd.read_csv(io.StringIO(command("predict", text_bundle, file, "--segments")))
    assert found["segment_label"][found["id"] == 3].tolist() == ["praise", "complaint"]


def test_a_text_past_the_limit_is_refused_alone(model):
    huge, good = answers(model, ["a " * 1_000_001, PRAISE], on_error="skip")
    assert "the limit is 2,000,000" in huge["error"] and good["label"] == "praise"
    with pytest.raises(InputError, match="takes 8 to 256 tokens"):
        answers(model, [PRAISE], window=257)


def test_the_service_counts_windows_and_gives_no_label_on_any_protocol(text_bundle, tmp_path):
    shutil.copytree(text_bundle, tmp_path / "models/reviews")
    texts = ["", PRAISE * 400 + COMPLAINT * 70]
    tensor = {"name": "texts", "datatype": "BYTES", "shape": [2], "data": texts}
    with serve(tmp_path / "models") as server:
        post = server.client.post
        body = {"inputs": [tensor], "parameters": {"normal": "praise"}}
        assert post("/v2/models/reviews/infer", json=body).json()["outputs"][1]["data"] == [
            "",
            "complaint",
        ]
        costly = post("/classify", json={"texts": [PRAISE * 50_000], "stride": 1})
        assert costly.status_code == 413 and "windows" in costly.json()["detail"]
