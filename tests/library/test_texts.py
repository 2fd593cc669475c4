import json

import pytest

from seqserve import InputError
from seqserve.io.options import Body, Reading
from seqserve.io.texts import holds_text, read_labelled_texts, read_texts

TEXTS = ["a warm, funny film", "dull from start to end", "the cast is a joy", "I left early"]
LABELS = ["pos", "neg", "pos", "neg"]
ROWS = list(zip(TEXTS, LABELS, strict=True))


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
def test_each_layout_gives_the_same_examples(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = read_labelled_texts(tmp_path / name, Reading())
    assert (list(found.texts), list(found.labels)) == (TEXTS, LABELS)
    assert holds_text(tmp_path / name, Reading())


def test_series_are_not_taken_for_text():
    table = b"when,label,x\n2024-01-01 10:00,walking up,1\n2024-01-01 11:00,walking up,2\n"
    assert not holds_text(Body(table), Reading())


def test_pairs_and_ids_are_found():
    body = b"id,premise,hypothesis\n7,it rains,the street is wet\n"
    (found,) = read_texts(Body(body), Reading())
    assert (*found.texts, *found.pairs, found.id(0)) == ("it rains", "the street is wet", "7")


def test_a_text_file_has_one_text_a_line(tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(TEXTS) + "\n\n")
    assert next(read_texts(tmp_path / "notes.txt", Reading())).texts.tolist() == TEXTS


def test_rows_without_text_or_label_are_reported(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nfine work,pos\n,neg\nno verdict,\npoor work,neg\n")
    found = read_labelled_texts(tmp_path / "a.csv", Reading())
    assert list(found.labels) == ["pos", "neg"]
    assert "Left out 2 row(s)" in found.notes[-1]


@pytest.mark.parametrize(
    ("body", "fix"),
    [
        (b"subject,body\nlate parcel,it never came\nwrong size,far too small\n", "--text"),
        (b"what did you think of the parcel?\nit was far too small\n", "Put a header"),
        (b"id,label\n1,pos\n2,neg\n", "seems to hold texts"),
        (b"id,stars\n1,4\n2,5\n", "seems to hold texts"),
    ],
)
def test_an_unclear_table_asks(body, fix):
    with pytest.raises(InputError, match=fix):
        list(read_texts(Body(body), Reading()))


def test_a_json_key_with_no_name_is_an_unnamed_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"": "a", "": "x"}\n')
    with pytest.raises(InputError, match="--label"):
        read_labelled_texts(tmp_path / "a.jsonl", Reading())
    (tmp_path / "a.jsonl").write_text('{"": "fine work", "label": "pos"}\n')
    assert list(read_labelled_texts(tmp_path / "a.jsonl", Reading())) == [{"text": "fine work"}]
