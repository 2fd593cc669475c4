import json

import pytest

from seqserve import InputError, load
from seqserve.model_export import train_classifier
from tests.tiny import command

TEXTS = ["a warm, funny film", "dull from start to end", "the cast is a joy", "I left early"]
LABELS = ["praise", "complaint", "praise", "complaint"]
ROWS = list(zip(TEXTS, LABELS, strict=True))


@pytest.fixture(scope="module")
def model(text_bundle):
    return load(text_bundle)


def lines(pattern):
    return "".join(pattern.format(text=text, label=label) + "\n" for text, label in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", "text,label\n" + lines('"{text}",{label}')),
        ("titled.csv", "Reviews 2024\n\nLabel;Review\n" + lines("{label};{text}")),
        ("unnamed.csv", "verdict,what they said\n" + lines('{label},"{text}"')),
        ("grouped.csv", "Details,Values\ntext,label\n" + lines('"{text}",{label}')),
        ("headless.tsv", lines("{text}\t{label}")),
        ("rows.jsonl", "".join(json.dumps({"text": t, "label": k}) + "\n" for t, k in ROWS)),
    ],
)
def test_each_layout_gives_the_same_examples(model, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = model.backtest(tmp_path / name)
    assert (list(found["text"]), list(found["actual"])) == (TEXTS, LABELS)
    with pytest.raises(InputError, match=r"vocabulary: .* integer"):  # a series model has none
        train_classifier(tmp_path / name, tmp_path / "m", config={"model": {"vocabulary": "x"}})


def test_pairs_and_ids_are_found(model, tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("id,premise,hypothesis,label\n7,it rains,the street is wet,praise\n")
    (found,) = model.backtest(file)[["text", "pair", "id"]].values.tolist()
    assert found == ["it rains", "the street is wet", "7"]
    (answer,) = model.classify([{"text": found[0], "pair": found[1], "id": "7"}])["predictions"]
    assert predict(model, file) == [answer]


def predict(model, file):
    command("predict", model.bundle.folder, file, "--output", out := file.with_name("out.json"))
    return json.loads(out.read_text())["predictions"]


def test_a_text_file_has_one_text_a_line(model, tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(TEXTS) + "\n\n")
    assert predict(model, tmp_path / "notes.txt") == model.classify(TEXTS)["predictions"]


@pytest.mark.parametrize(
    "table",
    ["id,text\na,fine\nb,poor work\nc,007", "id,review,stars\na,fine,five\nb,poor,1\nc,ok,3"],
)
def test_first_texts_above_numbers_are_no_row_of_units(model, tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    assert [each["id"] for each in predict(model, tmp_path / "a.csv")] == ["a", "b", "c"]


def test_rows_without_text_or_label_are_reported(model, tmp_path, capsys):
    file = tmp_path / "a.csv"
    file.write_text("text,label\nfine work,praise\n,praise\nno verdict,\npoor work,complaint\n")
    assert list(model.backtest(file)["actual"]) == ["praise", "complaint"]
    assert "Left out 2 row(s)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        (b"subject,body\nlate parcel,it never came\nwrong size,far too small\n", "--text"),
        (b"what did you think of the parcel?\nit was far too small\n", "Put a header"),
        (b"id,label\n1,pos\n2,neg\n", "seems to hold texts"),
        (b"id,stars\n1,4\n2,5\n", "seems to hold texts"),
    ],
)
def test_an_unclear_table_asks(model, tmp_path, body, fix):
    (tmp_path / "a.csv").write_bytes(body)
    with pytest.raises(InputError, match=fix):
        predict(model, tmp_path / "a.csv")


def test_a_json_key_with_no_name_is_an_unnamed_column(model, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"": "a", "": "x"}\n')
    with pytest.raises(InputError, match="--label"):
        model.backtest(tmp_path / "a.jsonl")
    (tmp_path / "a.jsonl").write_text('{"": "fine work", "label": "praise"}\n')
    assert list(model.backtest(tmp_path / "a.jsonl")["text"]) == ["fine work"]
