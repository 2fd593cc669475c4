"""A table as a spreadsheet or a person wrote it gives what the clean one does."""

import numpy as np
import pytest

from seqserve import InputError
from seqserve.io.cells import unify
from seqserve.io.labelled import read_for_training
from seqserve.io.options import Body, Reading
from seqserve.io.series import read_dataset
from seqserve.io.texts import read_labelled_texts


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
    assert read_for_training(file, Reading()).arrays[0][:, 0].tolist() == first


def test_a_rare_spelling_joins_its_class_and_is_reported(tmp_path):
    labels = ["good"] * 3 + ["GOOD", "good."] + ["bad"] * 3
    rows = "".join(f"a film number {n},{label}\n" for n, label in enumerate(labels))
    (file := tmp_path / "a.csv").write_text("text,label\n" + rows)
    found = read_labelled_texts(file, Reading())
    assert list(found.labels) == ["good"] * 5 + ["bad"] * 3
    assert "Reading 'GOOD' as 'good'." in found.notes


@pytest.mark.parametrize("labels", [["a"] * 9 + ["A"], ["us"] * 5 + ["US"] * 4 + [None]])
def test_classes_that_differ_in_case_alone_stay_apart(labels):
    assert unify(labels) == labels


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(["0", "1", "0.0", "1.0"], "0101"), (["true", "False", "true", "TRUE"], ["true", "False"])],
)
def test_one_label_spelled_two_ways_is_one_class(labels, classes):
    rows = "".join(f"{label},0.5,1.5,2.5\n" for label in labels)
    found = read_for_training(Body(f"label,t1,t2,t3\n{rows}".encode()), Reading())
    assert set(found.labels) == set(classes)


@pytest.mark.parametrize("header", ["", "sales\n", "Net sales this year\n"])
@pytest.mark.parametrize(
    ("cells", "values", "doubted"),
    [
        (["2,480", "2,515", "2,390"], [2480, 2515, 2390], True),
        (["$2,480", "$2,515", "$2,390"], [2480, 2515, 2390], True),
        (["940", "1.020", "975"], [940, 1020, 975], True),
        (["2 480", "2 515", "2 390"], [2480, 2515, 2390], False),
        (["21,5", "22,25", "23"], [21.5, 22.25, 23], False),
        (["2.480,50 €", "12,00 €", "7 €"], [2480.5, 12, 7], False),
        (["2", "1.125", "3"], [2, 1.125, 3], False),
        (["4", "", "6", "7", "", ""], [4, np.nan, 6, 7], False),
        (["4,5", "", "6,5", "7,5"], [4.5, np.nan, 6.5, 7.5], False),
    ],
)
def test_a_pasted_column(header, cells, values, doubted):
    panel = panel_of(header + "\n".join(cells) + "\n")
    np.testing.assert_array_equal(panel.values, np.array(values)[:, None])
    warnings = " ".join(notice.texts[0] for notice in panel.roster.notices)
    assert ("marks decimals, say so with --decimal" in warnings) == doubted


def test_a_stated_decimal_mark_settles_it():
    assert panel_of("2,480\n2,515\n", decimal=",").values.tolist() == [[2.48], [2.515]]
    assert panel_of("940\n1.020\n", decimal=".").values.tolist() == [[940], [1.02]]
    table = "t;y\n1;2,480\n2;2,515\n"
    with pytest.raises(InputError, match="--decimal"):
        panel_of(table)
    panel = panel_of(table, decimal=".")
    assert (panel.values.tolist(), panel.roster.notices) == ([[2480], [2515]], [])


def test_two_columns_stay_two_where_the_first_counts_the_steps():
    assert panel_of("1,48\n2,515\n3,39\n").values.tolist() == [[48], [515], [39]]
    steps = "".join(f"{step},{480 + step}\n" for step in range(1, 9))
    assert panel_of(steps).values[:, 0].tolist() == list(range(481, 489))


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("date,load,heat\n,MW,°C", ("load", "heat")),
        ("date,load,heat\n,-,-", ("load", "heat")),
        ("When,Readings,\ndate,load,heat", ("load", "heat")),
        (",plant,plant\ndate,load,heat", ("load", "heat")),
        ("Price,load,heat\nTicker,ABC,ABC\nDate,,", ("load", "heat")),
        ("date,load,heat\nUTC,MW,MW", ("load", "heat")),
    ],
)
def test_a_header_of_several_rows(header, names):
    panel = panel_of(f"{header}\n2024-01-13,1,2\n2024-01-14,3,4\n")
    assert (panel.names, panel.values.tolist()) == (names, [[1, 2], [3, 4]])


def test_groups_tell_repeated_names_apart():
    panel = panel_of("When,north,,south,\ndate,min,max,min,max\n2024-01-13,1,2,3,4\n")
    assert panel.names == ("north min", "north max", "south min", "south max")


def test_a_bad_first_row_is_no_header():
    with pytest.raises(InputError, match="Row 2, column 'y' holds 'closed'"):
        panel_of("id,y\na,closed\na,2\na,3\n")
