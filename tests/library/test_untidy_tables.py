"""A table as a spreadsheet or a person wrote it gives what the clean one does."""

import io

import numpy as np
import pandas as pd
import pytest

from seqserve import InputError, load
from tests.tiny import command, run


@pytest.fixture
def read(chronos_bundle):
    """Each step of a text's series as it was read: `anomalies` gives the values back."""

    def read(text, *flags):
        printed = run("anomalies", chronos_bundle, "-", *flags, piped=text).stdout
        return pd.read_csv(io.StringIO(printed))

    return read


def by_channel(steps):
    return {name: own.tolist() for name, own in steps.groupby("channel", sort=False)["value"]}


@pytest.mark.parametrize(
    "cell",
    ["\N{MINUS SIGN}1200.5", "(1200.5)", "1200.5-", '"-$1,200.50"', '"($1,200.50)"', "-1200.5 %"],
)
def test_a_negative_number_in_any_dress(read, cell):
    steps = read(f"date,cash\n2024-01-13,{cell}\n2024-01-14,{cell}\n")
    assert steps.value.tolist() == [-1200.5] * 2


def test_a_spreadsheets_day_numbers_are_dates_in_a_date_column_only(read):
    rows = "\n45304.5,1\n45304.5416666667,2\n"
    assert read("date,y" + rows).time.tolist() == ["2024-01-13T12:00:00", "2024-01-13T13:00:00"]
    assert read("step,y" + rows).time[0] == 45304.5


@pytest.mark.parametrize(
    "text",
    [
        "t4,t3,t2,t1,name\n4,3,2,1,a\n8,7,6,5,b\n",
        "name,2024-01,2024-02,2024-03,2024-04,note\na,1,2,3,4,ok\nb,5,6,7,8,ok\n",
        "2024-04,2024-03,2024-02,2024-01,note,name\n4,3,2,1,ok,a\n8,7,6,5,ok,b\n",
    ],
)
def test_one_series_a_row_with_its_columns_in_any_order(read, text):
    steps = read(text)
    assert ("".join(steps.id), steps.value.tolist()) == ("aaaabbbb", [1, 2, 3, 4, 5, 6, 7, 8])


def test_numbered_steps_are_read_in_the_order_of_time(series_bundle, tmp_path):
    def classify(table):
        table.to_csv(file := tmp_path / "a.csv", index=False)
        return command("predict", series_bundle, file)

    table = pd.DataFrame(np.sin(np.arange(128) / 3).reshape(2, 64)).add_prefix("t")
    expected = classify(table)
    assert classify(table.sample(frac=1, axis=1, random_state=0)) == expected
    assert classify(table.set_axis([f"t-{64 - n}" for n in range(64)], axis=1)) == expected
    assert classify(table.iloc[:, ::-1].set_axis(table.columns, axis=1)) != expected


def test_a_rare_spelling_joins_its_class_and_is_reported(text_bundle, tmp_path):
    labels = ["praise"] * 3 + ["PRAISE", "praise."] + ["complaint"] * 3
    rows = "".join(f"a film number {n},{label}\n" for n, label in enumerate(labels))
    output = tmp_path / "out.csv"
    done = run("evaluate", text_bundle, "-", "--output", output, piped="text,label\n" + rows)
    assert pd.read_csv(output).actual.tolist() == ["praise"] * 5 + ["complaint"] * 3
    assert "Reading 'PRAISE' as 'praise'." in done.stderr


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["a"] * 9 + ["A"], ["a"] * 9 + ["A"]),
        (["us"] * 5 + ["US"] * 4, ["us"] * 5 + ["US"] * 4),
        (["0", "1", "0.0", "1.0"], ["0", "1", "0", "1"]),
        (["true", "False", "true", "TRUE"], ["true", "False", "true", "true"]),
    ],
)
def test_only_spellings_that_surely_mean_one_class_are_joined(text_bundle, labels, classes):
    table = pd.DataFrame({"label": ["praise", *labels]})
    table["text"] = [f"film number {n}" for n in table.index]
    assert load(text_bundle).backtest(table).actual.tolist() == ["praise", *classes]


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
def test_a_pasted_column(read, header, cells, values, doubted):
    steps = read(header + "\n".join(cells) + "\n")
    np.testing.assert_array_equal(steps.value, values)
    assert ("marks decimals, say so with --decimal" in steps.warnings[0]) == doubted


def test_a_stated_decimal_mark_settles_it(read):
    assert read("2,480\n2,515\n", "--decimal", ",").value.tolist() == [2.48, 2.515]
    assert read("940\n1.020\n", "--decimal", ".").value.tolist() == [940, 1.02]
    table = "t;y\n1;2,480\n2;2,515\n"
    with pytest.raises(InputError, match="--decimal"):
        read(table)
    assert read(table, "--decimal", ".").equals(read("t,y\n1,2480\n2,2515\n"))


def test_two_columns_stay_two_where_the_first_counts_the_steps(read):
    assert read("1,48\n2,515\n3,39\n").value.tolist() == [48, 515, 39]
    steps = "".join(f"{step},{480 + step}\n" for step in range(1, 9))
    assert read(steps).value.tolist() == list(range(481, 489))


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
def test_a_header_of_several_rows(read, header, names):
    found = by_channel(read(f"{header}\n2024-01-13,1,2\n2024-01-14,3,4\n"))
    assert (tuple(found), list(found.values())) == (names, [[1, 3], [2, 4]])


def test_groups_tell_repeated_names_apart(read):
    steps = read("When,north,,south,\ndate,min,max,min,max\n2024-01-13,1,2,3,4\n")
    assert list(by_channel(steps)) == ["north min", "north max", "south min", "south max"]


def test_a_bad_first_row_is_no_header(read):
    with pytest.raises(InputError, match="Row 2, column 'y' holds 'closed'"):
        read("id,y\na,closed\na,2\na,3\n")


@pytest.mark.parametrize("below", ["", "999,1,2\n"], ids=["plain", "a number below the months"])
def test_fiscal_months_down_a_grid_run_into_the_next_year(read, below):
    months = pd.date_range("2021-04-01", periods=24, freq="MS")
    rows = "".join(f"{month:%b},{n},{n + 12}\n" for n, month in enumerate(months[:12])) + below
    steps = read("Month,2021/22,2022/23\n" + rows)
    assert pd.to_datetime(steps.time).tolist() == months.tolist()
    assert steps.value.tolist() == list(range(24))
    with pytest.raises(InputError, match="The months start with 'Apr'"):
        read("Month,2021,2022\n" + rows)


def test_fiscal_quarters_run_into_the_next_year(read):
    steps = read("Year,Q2,Q3,Q4,Q1\n2021/22,0,1,2,3\n2022/23,4,5,6,7\n")
    quarters = pd.date_range("2021-04-01", periods=8, freq="QS")
    assert pd.to_datetime(steps.time).tolist() == quarters.tolist()
    assert steps.value.tolist() == list(range(8))


@pytest.mark.parametrize(
    ("span", "turned"),
    [("1991-2020", False), ("1991-2020", True), ("2021-23", False), ("2022/23", False)],
)
def test_an_average_over_years_is_no_year_of_a_grid(read, span, turned):
    months = pd.date_range("2021-01-01", periods=24, freq="MS")
    columns = {"2021": range(12), "2022": range(12, 24), span: 900}
    grid = pd.DataFrame(columns, months[:12].strftime("%b"))
    steps = read(grid.T.to_csv(index_label="Year") if turned else grid.to_csv(index_label="Month"))
    assert pd.to_datetime(steps.time).tolist() == months.tolist()
    assert steps.value.tolist() == list(range(24))
