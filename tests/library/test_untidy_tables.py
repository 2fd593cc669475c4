"""A table as a spreadsheet or a person wrote it gives what the clean one does."""

import pytest

from seqserve.tables.labelled import read_for_training
from seqserve.tables.options import Body, Reading
from seqserve.tables.series import read_dataset
from seqserve.tables.spellings import unify
from seqserve.tables.texts import read_labelled_texts


def panel_of(text, **flags):
    return read_dataset(Body(text.encode()), Reading(**flags)).panel


@pytest.mark.parametrize(
    "cell",
    ["\N{MINUS SIGN}1200.5", "(1200.5)", "1200.5-", '"-$1,200.50"', '"($1,200.50)"', "-1200.5 %"],
)
def test_a_negative_number_in_any_dress(cell):
    panel = panel_of(f"date,cash\n2024-01-13,{cell}\n2024-01-14,{cell}\n")
    assert panel.values.tolist() == [[-1200.5]] * 2


def test_a_spreadsheets_day_numbers_are_dates_in_a_date_column_only():
    rows = "\n45304.5,1\n45304.5416666667,2\n"
    labels = panel_of("date,y" + rows).times.labels()
    assert labels == ["2024-01-13T12:00:00", "2024-01-13T13:00:00"]
    assert not panel_of("step,y" + rows).times.dated


@pytest.mark.parametrize(
    "text",
    [
        "t4,t3,t2,t1,name\n4,3,2,1,a\n8,7,6,5,b\n",
        "name,2024-01,2024-02,2024-03,2024-04,note\na,1,2,3,4,ok\nb,5,6,7,8,ok\n",
        "2024-04,2024-03,2024-02,2024-01,note,name\n4,3,2,1,ok,a\n8,7,6,5,ok,b\n",
    ],
)
def test_one_series_a_row_with_its_columns_in_any_order(text):
    panel = panel_of(text)
    assert panel.roster.ids == ["a", "b"]
    assert panel.values.reshape(2, 4).tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    ("header", "first"),
    [("t3,t1,t2", [2.5, 3.5, 1.5]), ("t-3,t-2,t-1", [1.5, 2.5, 3.5])],
)
def test_numbered_steps_are_read_in_the_order_of_time(header, first, tmp_path):
    (file := tmp_path / "a.csv").write_text(f"{header},label\n1.5,2.5,3.5,a\n4,5,6,b\n")
    assert read_for_training(file, Reading())[0][0].values[:, 0].tolist() == first


def test_a_rare_spelling_joins_its_class_and_is_reported(tmp_path):
    labels = ["good"] * 3 + ["GOOD", "good."] + ["bad"] * 3
    rows = "".join(f"a film number {n},{label}\n" for n, label in enumerate(labels))
    (file := tmp_path / "a.csv").write_text("text,label\n" + rows)
    found = read_labelled_texts(file, Reading())
    assert found.labels == ["good"] * 5 + ["bad"] * 3
    assert "Reading 'GOOD' as 'good'." in found.notes


@pytest.mark.parametrize("labels", [["a"] * 9 + ["A"], ["us"] * 5 + ["US"] * 4 + [None]])
def test_classes_that_differ_in_case_alone_stay_apart(labels):
    assert unify(labels) == labels
