import io
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import transformers

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model, train_classifier, train_tagger
from tests import tiny
from tests.checkpoints import CORPUS, save_text_model
from tests.servers import serve

TAGS = ["O", "B-city", "I-city", "B-person", "I-person"]
NAMES = {"city": ["Oslo", "New York", "Lima", "北京"], "person": ["Ada", "Grace Hopper", "Zoë"]}
FILLERS = ["we", "saw", "then", "left", "near", "today", "with", "and", "🙂", "!"]


def make_record(rng, words=12):
    text, entities = "", []
    for _ in range(words):
        if rng.random() < 0.2:
            label = rng.choice(list(NAMES))
            name = rng.choice(NAMES[label])
            entities.append({"start": len(text), "end": len(text) + len(name), "label": label})
            text += name + rng.choice([" ", ", ", "\n"])
        text += rng.choice(FILLERS) + " "
    return {"text": text, "entities": entities}


def write_records(path, count, seed):
    rng = random.Random(seed)
    path.write_text("".join(json.dumps(make_record(rng)) + "\n" for _ in range(count)))
    return path


def train(out):
    file = write_records(out.parent / "marked.jsonl", 400, 0)
    train_tagger(file, out, base="scratch", epochs=8)


@pytest.fixture(scope="module")
def tagger(tiny_folder):
    return tiny.once(tiny_folder / "tagger", train)


def spans_of(entities):
    return [{key: each[key] for key in ("start", "end", "label")} for each in entities]


def save_tagger(folder, family):
    head = transformers.AutoModelForTokenClassification
    return save_text_model(folder, family, head, id2label=dict(enumerate(TAGS)))


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_entities_agree_with_the_pipeline_of_transformers(tmp_path, family):
    """Its words are ours where a tokenizer marks their pieces, and elsewhere between spaces."""
    source = save_tagger(tmp_path / "source", family)
    model = seqserve.load(import_model(source, tmp_path / "model").folder, precision="fp32")
    texts = CORPUS[:2] + CORPUS[3:8] if family == "bert" else ["the box was late", "not bad at all"]
    pipeline = transformers.pipeline("ner", str(source), aggregation_strategy="first")
    found = model.entities(texts)["entities"]
    assert any(found)
    for text, ours, theirs in zip(texts, found, pipeline(texts), strict=True):
        assert [(each["text"], each["end"], each["label"]) for each in ours] == [
            (text[each["start"] : each["end"]].strip(), each["end"], each["entity_group"])
            for each in theirs
        ]
        scores = [each["score"] for each in theirs]
        assert [each["confidence"] for each in ours] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "deberta-v2"])
def test_words_are_the_same_with_any_tokenizer(tmp_path, family):
    source = save_text_model(
        tmp_path / "source",
        family,
        transformers.AutoModelForTokenClassification,
        id2label={0: "B-x"},
    )
    model = seqserve.load(import_model(source, tmp_path / "model").folder)
    words = ["The", "box", ",", "(", "cafe\u0301", ")", "很", "快", "14", "March", "."]
    text = " The  box,\t(cafe\u0301)\r\n很快 14\u00a0March.\n"
    once, often = model.entities([text, text * 30])["entities"]
    assert [each["text"] for each in once] == words
    assert [each["text"] for each in often] == words * 30


def test_a_long_text_keeps_its_own_characters(tagger):
    record = make_record(random.Random(1), words=6000)  # over one chunk of the tokenizer
    for options in ({}, {"window": 32, "stride": 16}):
        (found,) = seqserve.load(tagger).entities([record["text"]], **options)["entities"]
        assert spans_of(found) == record["entities"]
        assert all(each["text"] == record["text"][each["start"] : each["end"]] for each in found)
    reply = seqserve.load(tagger).entities([record["text"]], window=False)
    assert 0 < len(reply["entities"][0]) < 20 and "truncated" in reply["details"][0]["warnings"][0]


def test_odd_items_keep_their_places(tagger):
    model = seqserve.load(tagger)
    items = ["", {"id": "a", "text": "we saw Oslo"}, {"text": "a", "pair": "b"}, 5, " \n", "we"]
    reply = model.entities(items, on_error="skip")
    city = {"start": 7, "end": 11, "label": "city"}
    assert [each and spans_of(each) for each in reply["entities"]] == [
        [],
        [city],
        None,
        None,
        [],
        [],
    ]
    assert reply["details"][1] == {"id": "a"} and "`pair`" in reply["details"][2]["error"]
    assert model.entities(["we saw Oslo"], min_confidence=1)["entities"] == [[]]
    assert model.entities([""])["entities"] == [[]]
    table = model.predict(pd.DataFrame({"text": ["we left", "Ada saw Lima"]}))
    assert table["id"].tolist() == [1, 2, 2] and table["label"].tolist()[1:] == ["person", "city"]
    assert model.predict(pd.DataFrame({"text": ["we left"]}))["label"].isna().all()


def test_the_service_gives_the_same_answers_in_any_batch(tagger, tmp_path):
    rng = random.Random(2)
    texts = [make_record(rng, words)["text"] for words in [1, 3, 9, 30, 900] * 4]
    alone = [seqserve.load(tagger).entities([text])["entities"][0] for text in texts]
    shutil.copytree(tagger, tmp_path / "tagger")
    with serve(tmp_path) as server, ThreadPoolExecutor(8) as pool:

        def ask(texts):
            reply = server.client.post("/entities", json={"texts": texts})
            assert reply.is_success, reply.text
            return reply.json()["entities"]

        assert ask(texts) == alone
        assert [each for (each,) in pool.map(ask, ([text] for text in texts))] == alone
        headers = {"content-type": "text/csv", "accept": "text/csv"}
        reply = server.client.post("/entities", content="text\nwe saw Oslo\n", headers=headers)
    assert pd.read_csv(io.StringIO(reply.text))["text"].tolist() == ["Oslo"]


def test_evaluate_counts_only_whole_entities(tagger, tmp_path):
    spans = [[0, 3, "person"], [8, 11, "city"], [22, 27, "day"]]  # the second is cut short
    (file := tmp_path / "test.jsonl").write_text(
        json.dumps({"text": "Ada saw New York then today", "label": spans})
    )
    model = seqserve.load(tagger)
    scores = model.evaluate(file)
    names = "entity_precision", "entity_recall", "entity_f1"
    assert [scores[name] for name in names] == pytest.approx([1 / 2, 1 / 3, 2 / 5])
    assert scores["unknown_labels"] == ["day"]
    rows = model.backtest(file)
    assert rows["text"].tolist() == ["Ada", "New", "New York", "today"]
    assert rows["correct"].tolist() == [True, False, False, False]
    found = seqserve.compare(write_records(tmp_path / "more.jsonl", 20, 3), [tagger, tagger])
    assert found.decided_by == "entity_f1" and found.models[0]["entity_f1"] > 0.95


def test_a_tagger_starts_from_other_models_and_they_from_it(tagger, tmp_path):
    file = write_records(tmp_path / "marked.jsonl", 40, 4)
    again = train_tagger(file, tmp_path / "again", base=tagger, epochs=1)
    assert seqserve.load(again.folder).evaluate(file)["entity_f1"] > 0.9  # it kept its head
    source = save_text_model(tmp_path / "source", "deberta-v2")
    more = write_records(tmp_path / "more.jsonl", 400, 4)  # a new head is fitted before any epoch
    new = train_tagger(more, tmp_path / "new", base=source, epochs=2).manifest
    first, second = new.training["history"]
    assert second["train_loss"] < first["train_loss"] and new.validation_scores["entity_f1"] > 0
    table = pd.DataFrame({"text": CORPUS[3:11], "label": ["a", "b"] * 4})
    assert train_classifier(table, tmp_path / "other", base=tagger).manifest.task == "classifier"


@pytest.mark.parametrize(("head", "layers"), [("ForSequenceClassification", 2), ("", 3)])
def test_only_a_classifier_of_whole_texts_loses_its_top_layers(tmp_path, head, layers):
    kind = getattr(transformers, f"AutoModel{head}")
    source = save_text_model(tmp_path / "source", "modernbert", kind, num_hidden_layers=3)
    file = write_records(tmp_path / "marked.jsonl", 20, 4)
    manifest = train_tagger(file, tmp_path / "model", base=source, epochs=1).manifest
    assert manifest.architecture["config"]["encoder"]["layers"] == layers


WORDS = ["#1", "Ada", "left", "New", "York", "Lima"]
BIO = ["O", "B-person", "O", "B-city", "I-city", "B-city"]
TEXT, SPANS = " ".join(WORDS), [(3, 6, "person"), (12, 20, "city"), (21, 25, "city")]
OBJECTS = [dict(zip(("start", "end", "label"), each, strict=True)) for each in SPANS]


def lines(form, tags=BIO):
    rows = enumerate(zip(WORDS, tags, strict=True), 1)
    return "".join(form.format(n=n, word=word, tag=tag) for n, (word, tag) in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", lines("{word}\t{tag}\n") + "\t\n"),
        ("a.txt", "\ufeff-DOCSTART- -X- -X- O\r\n\r\n" + lines("{word} NN B-NP {tag}\r\n")),
        ("a.iob2", "# text = Ada left\n" + lines("{n}\t{word}\t{tag}\t-\n")),
        ("a.txt", lines("{word:8} {tag}\n", ["O", "S-person", "O", "B-city", "E-city", "U-city"])),
        ("a.txt", lines("{word} {tag}\n", ["O", "I-person", "O", "I-city", "I-city", "B-city"])),
        ("a.jsonl", json.dumps({"text": TEXT, "spans": OBJECTS[::-1]})),
        ("a.jsonl", json.dumps({"text": TEXT, "label": [[2, 7, "person"], *SPANS[1:]]})),
        ("a.json", json.dumps([{"tokens": WORDS, "ner_tags": BIO}])),
    ],
)
def test_each_form_of_file_reads_alike(tagger, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    marked = seqserve.load(tagger).backtest(tmp_path / name).query("actual")
    found = marked[["id", "start", "end", "label", "text"]].values.tolist()
    assert found == [[1, start, end, label, TEXT[start:end]] for start, end, label in SPANS]


def test_a_table_holds_spans_too(tagger, tmp_path):
    table = pd.DataFrame({"text": [TEXT, "we"], "entities": [OBJECTS, []]})
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet"):
        assert seqserve.load(tagger).evaluate(source)["entities"] == 3


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ({"text": TEXT, "entities": [[12, 20, "city"], [16, 25, "city"]]}, "overlap"),
        ({"text": TEXT, "entities": [[21, 99, "city"]]}, "25 characters"),
        ({"text": TEXT, "entities": [OBJECTS[0] | {"text": "Eve"}]}, "and not 'Eve'"),
        ({"text": "Ada \ud800", "entities": [[0, 3, "person"]]}, "surrogate"),
        ({"text": TEXT, "entities": []}, "No text"),
        ({"text": TEXT, "label": "spam"}, "It takes"),
        ({"tokens": WORDS, "ner_tags": np.arange(6).tolist()}, "a tag such as"),
        ("Ada B-person\nleft\n", "Line 2"),
        ("text,label\nfine,good\n", "has no tags"),
    ],
)
def test_a_faulty_file_is_refused_by_its_cause(tmp_path, content, named):
    file = tmp_path / ("a.txt" if isinstance(content, str) else "a.jsonl")
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=named):
        train_tagger(file, tmp_path / "model", base="scratch")
