"""Tables as publishers, spreadsheets and pipelines hand them over give a clean file's answers."""

import calendar
import csv
import gzip
import io
import json
import os
import threading
import zipfile
from functools import cache

import numpy as np
import openpyxl
import pandas as pd
import pytest

from seqserve import InputError
from tests import tiny
from tests.tiny import command, reviews

MONTHS = pd.date_range("2021-01-01", periods=31, freq="MS")
VALUES = [1200 + 13 * step + 40 * (step % 3) for step in range(31)]
YEARS = list(range(2010, 2022))


def lines(header, pattern, times=MONTHS, values=VALUES):
    rows = (pattern.format(t=time, y=value) for time, value in zip(times, values, strict=False))
    return "\n".join([header, *rows]) + "\n"


def monthly(values=VALUES):
    return lines("date,y", "{t:%F},{y}", values=values)


def yearly(values=VALUES):
    return lines("year,y", "{t},{y}", YEARS, values)


def runner(bundle, folder, *usual):
    """Runs `predict` on a text, bytes or a path. Gives the rows of answers, and the messages."""

    def run(source, *flags, name="a.csv", piped=None):
        if isinstance(source, str | bytes) and piped is None:
            (folder / name).write_bytes(source.encode() if isinstance(source, str) else source)
            source = folder / name
        result = tiny.run("predict", bundle, source, *usual, *flags, piped=piped)
        return list(csv.DictReader(io.StringIO(result.stdout))), " ".join(result.stderr.split())

    return run


@pytest.fixture(scope="module")
def predict(forecaster_bundle, tmp_path_factory):
    return runner(forecaster_bundle, tmp_path_factory.mktemp("series"), "--horizon", 2)


@pytest.fixture(scope="module")
def classify(text_bundle, tmp_path_factory):
    return runner(text_bundle, tmp_path_factory.mktemp("texts"))


@pytest.fixture(scope="module")
def assert_same(predict):
    """Checks that two sources give the same forecasts, and gives the first one's messages."""

    answer = cache(predict)

    def check(source, clean, *flags, **keywords):
        found, said = predict(source, *flags, **keywords)
        expected, _ = answer(clean)
        assert [(row["time"], row["point"]) for row in found] == [
            (row["time"], row["point"]) for row in expected
        ]
        return said

    return check


INFLUX = """#group,false,false,true,true,false,false,true,true
#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,dateTime:RFC3339,double,string,string
#default,mean,,,,,,,
,result,table,_start,_stop,_time,_value,_field,host"""
ONS = '"Title","Sales"\n"CDID","ABCD"\n"Unit","m"\n"Release date","22-12-2023"\n"Important notes",'
HALVES = monthly().splitlines(keepends=True)


@pytest.mark.parametrize(
    "text",
    [
        "# Gauge, monthly means\n# Provisional\n#\n" + monthly(),
        "# a remark, and more\n" * 150 + monthly(),
        "#Station,Oslo\n" + monthly(),
        "# Made by NumPy\n# " + monthly(),
        "# Site\n" + monthly() + "# End of data\n",
        "# Site\n" + monthly() + "\n# Start: 20210101\nCountry,Users,Share\nNorway,5,1\n",
        lines("#,date,y", "7,{t:%F},{y}"),
        lines(INFLUX, ",,0,2021-01-01,2024-01-01,{t:%F},{y},used,alpha"),
        lines("store,date,y\n,,-", "north,{t:%F},{y}"),
        lines("date,y\n,1000 t", "{t:%F},{y}"),
        lines("site\tdate\ty\n5s\t20d\t14n", "A7\t{t:%F}\t{y}"),
        lines(" date       | y\n------------+------", " {t:%F} | {y}") + "(31 rows)\n",
        lines("| date | y |\n|---|---|", "| {t:%F} | {y} |"),
        lines(
            ONS + '\n"2021","9"\n"2022","9"\n"2021 Q1","3"\n"2021 Q2","3"', "{t:%Y %b},{y}"
        ).upper(),
        lines(
            "DATAFLOW,LAST UPDATE,geo,TIME_PERIOD,OBS_VALUE,OBS_FLAG",
            "ESTAT:X(1.0),15/03/24 23:00:00,AA,{t:%Y-%m},{y},p",
        ),
        lines("+------+---+\n| date | y |\n+------+---+", "| {t:%F} | {y} |") + "+------+---+\n",
        "```csv\n" + monthly() + "```\n",
        lines("# Users\nDate,y\n,99999,Grand total", "{t:%Y%m%d},{y}"),
        "# Users\n\n" + monthly() + ',"40,000"\n',
        lines("TOA5,mast,CR1000,123,Monthly\nTIMESTAMP,y\nTS,Deg C\n,Avg", "{t:%F},{y}"),
        lines("Jahr;Monat;Index\n;;2020=100", "{t.year};{t:%B};{y}") + "___\n© Das Amt, 2024\n",
        lines("date,year,month,sales", "{t:%F},{t.year},{t.month},{y}"),
        lines("REF_DATE,GEO,UOM_ID,VALUE,DECIMALS", "{t:%Y-%m},Canada,81,{y},0"),
        monthly() + "\nSource: the harbour office\nSpecial value,not available\n",
        "".join([*HALVES[:20], HALVES[0], *HALVES[20:]]),
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_comments_units_and_notes_are_passed_over(assert_same, text):
    assert_same(text, monthly())


def test_a_bad_cell_under_comments_keeps_its_row_number(predict):
    with pytest.raises(InputError, match=r"Row 5, column 'y' holds 'closed'.*--na"):
        predict("# one\n# two\n" + monthly([1, "closed", *VALUES]))


@pytest.mark.parametrize(
    ("cell", "value", "warning"),
    [
        *((cell, "", "") for cell in (":", "..", ".", "***", "--", "\N{EM DASH}", "n/e", r"\N")),
        *((cell, "", "missing") for cell in ("unavailable", "[x]", ": c", "#DIV/0!", "(D)")),
        *((f"1300{flag}", 1300, "flag") for flag in (" b", " ep", "p", " [r]", "*", "(P)")),
        ("<1", 0.5, "bound"),
        ("> 2000", 2000, "bound"),
    ],
)
def test_missing_and_flagged_values(assert_same, cell, value, warning):
    said = assert_same(monthly([*VALUES[:27], cell, 1, 2]), monthly([*VALUES[:27], value, 1, 2]))
    assert (f"Cells such as {cell!r}" in said and warning in said) == bool(warning)


@pytest.mark.parametrize("cell", ["1.3 k", "2 m", "1.2M", "12 kg"])
def test_a_letter_that_scales_a_number_is_no_flag(predict, cell):
    with pytest.raises(InputError, match="not a finite number"):
        predict(monthly([*VALUES[:9], cell, 1]))


def test_only_the_series_with_a_marker_gets_its_warning(predict):
    table = shops().astype({"y": object})
    table.loc[40, "y"] = "unknown"
    found, _ = predict(table.to_csv(index=False))
    assert ["'unknown'" in row["warnings"] for row in found[::2]] == [False, True, False]


def test_na_names_words_and_numbers(assert_same):
    marked = monthly(["Shut"] * 22 + [5, -99, 7, "-99.0", 8, 9])
    assert_same(marked, monthly([""] * 22 + [5, "", 7, "", 8, 9]), "--na", "shut", "--na", "-99")


def across(names, *rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in (names, *rows))


@pytest.mark.parametrize(
    "text",
    [
        across(["name", *YEARS, 2022], ["a", *VALUES[:12], ""]),
        "Cars\nUpdated,2024\n\n" + across(["name", *YEARS], ["a", *VALUES[:12]]),
        across(["name", *(f"FY{year}" for year in YEARS)], ["a", *VALUES[:12]]),
        across(["name", *YEARS[::-1]], ["a", *VALUES[11::-1]]),
        across(["name", *(f"X{year}" for year in YEARS)], ["a", *VALUES[:12]]),
        across(
            ["Country", "Code", *(f"{year} [YR{year}]" for year in YEARS)],
            ["Nowhere", "NOW", *[".."] * 12],
            ["Northland", "NOR", *VALUES[:12]],
            [""] * 14,
            ["Last Updated: 03/28/2024", *[""] * 13],
        ),
        across(
            [r"unit,geo\time", *(f"{year} " for year in YEARS)],
            ["NR,AA", *(f"{value} p" for value in VALUES[:12])],
            separator="\t",
        ),
    ],
    ids=["last empty", "titled", "fiscal", "newest first", "R", "DataBank", "Eurostat"],
)
def test_years_across_are_the_times(assert_same, text):
    assert_same(text, yearly())


def test_months_across_in_digits(assert_same):
    assert_same(across(["sku", *MONTHS.strftime("%Y%m")], ["a", *VALUES]), monthly())


def test_a_row_is_named_by_as_many_columns_as_it_needs(predict):
    rows = [[land, what, *VALUES[:12]] for land in ("north", "south") for what in ("cars", "vans")]
    found, _ = predict(across(["land", "what", *YEARS], *rows))
    assert [row["id"] for row in found[:4:2]] == ["north/cars", "north/vans"]


GRID = np.array([*VALUES, *[""] * 5], object).reshape(3, 12).tolist()
BY_YEAR = [[2021 + number, *row] for number, row in enumerate(GRID)]
SHORT = list(calendar.month_abbr)[1:]
FISCAL = np.array([*[""] * 9, *VALUES, *[""] * 8], object).reshape(4, 12).tolist()


@pytest.mark.parametrize(
    "text",
    [
        across(["Year", *SHORT], *BY_YEAR),
        across(["Year", *range(1, 13)], *BY_YEAR),
        across(["Jahr", *SHORT, "J-D"], *([*row, 7] for row in BY_YEAR[::-1]), ["Mean", *[5] * 13]),
        across(["year", *SHORT], *([c or "***" for c in row] for row in BY_YEAR), separator="  "),
        across(["Month", 2021, 2022, 2023], *zip(SHORT, *GRID, strict=True), ["Total", 1, 2, 3]),
        across(
            ["Year", *SHORT[3:], *SHORT[:3]],
            *([f"{2020 + n}/{21 + n}", *row] for n, row in enumerate(FISCAL)),
        ),
    ],
    ids=["plain", "numbered", "totals", "spaces", "turned", "fiscal"],
)
def test_a_grid_of_years_by_months_is_one_series(assert_same, text):
    assert_same(text, monthly())


def test_other_grids(assert_same, predict):
    quarters = pd.date_range("2021-01-01", periods=12, freq="QS")
    rows = [[2021 + n, *VALUES[4 * n : 4 * n + 4]] for n in range(3)]
    assert_same(across(["Year", "Q1", "Q2", "Q3", "Q4"], *rows), lines("ds,y", "{t},{y}", quarters))
    hours = lines("ds,y", "{t},{y}", pd.date_range("2024-03-13", periods=48, freq="h"), range(48))
    days = [["2024-03-13", *range(24), 9], ["2024-03-14", *range(24, 48), 9]]
    for names in ([f"{hour:02}:00" for hour in range(24)], [f"HE{n}" for n in range(1, 25)]):
        assert_same(across(["Date", *names, "Total"], *days), hours)
    shops = [[shop, *row] for shop in "ab" for row in BY_YEAR]
    found, _ = predict(across(["shop", "Year", *SHORT], *shops))
    assert [(row["id"], row["time"]) for row in found[::2]] == [(s, "2023-08-01") for s in "ab"]
    with pytest.raises(InputError, match="which calendar year"):
        predict(across(["Year", *SHORT[3:], *SHORT[:3]], *BY_YEAR))


@pytest.mark.parametrize(
    "pattern",
    ["{t:%d.%m.%Y};{y}", "{t:%d.%m.%Y}\t{y}", "{t:%F};{y} €", "{t:%m.%Y};{y}", "{t:%d/%m/%Y};{y}"],
)
def test_dotted_dates_or_euros_show_that_a_point_groups_thousands(assert_same, pattern):
    header = "Datum\ty" if "\t" in pattern else "Datum;y"
    grouped = lines(header, pattern, values=[f"{value / 1000:.3f}" for value in VALUES])
    assert "decimal mark: ','" in assert_same(grouped, monthly())


def test_a_cell_that_shows_the_point_overrules_the_dates(assert_same):
    rates = [f"{value / 1000:.3f}" for value in [985, *VALUES]]
    said = assert_same(lines("Datum;y", "{t:%d.%m.%Y};{y}", values=rates), monthly(rates))
    assert "decimal mark: '.'" in said


@pytest.mark.parametrize("header", ["", "Sales, USD\n", '"Sales, USD"\n', "Sales,USD\n"])
def test_a_pasted_column_is_not_split_at_its_thousands(assert_same, header):
    assert_same(header + "1,900\n2,400\n3,100\n", "y\n1900\n2400\n3100\n")


@pytest.mark.parametrize(
    ("encoding", "header", "ids"),
    [
        ("cp1251", "Дата;Магазин;Продажи", ["Северный склад", "Южный склад"]),
        ("cp1250", "Data;Sklep;Sprzedaż", ["Łódź", "Gdańsk"]),
        ("gbk", "日期;门店;销售额", ["北京", "上海"]),
        ("cp932", "日付;店舗;売上", ["東京", "大阪"]),
        ("cp1252", "Datum;Filiale;Umsatz", ["München", "Köln"]),
        ("cp1250", "Date;Store;Sales", ["Kraków", "Wrocław"]),
        ("cp1251", "Date;Store;Sales", ["Да", "Нет"]),
        *(
            ("cp1252", "Date;Store;Sales", [word, "other"])
            for word in ("Año", "café", "Liège", "Tromsø", "Größe", "£m", "µg/m³", "Cœur", "così")
        ),
    ],
)
def test_a_windows_encoding_is_found_and_named(predict, encoding, header, ids):
    rows = "".join(lines("", f"{{t:%F}};{id};{{y}}")[1:] for id in ids)
    found, said = predict(f"{header}\n{rows}".encode(encoding))
    assert [row["id"] for row in found[::2]] == ids
    assert "encoding: " in said


@pytest.mark.parametrize(("encoding", "id"), [("cp1250", "Gdańsk"), ("gbk", "广州 深圳")])
def test_an_encoding_that_cannot_be_told_is_refused(predict, encoding, id):
    data = lines("date;store;sales", f"{{t:%F}};{id};{{y}}").encode(encoding)
    with pytest.raises(InputError, match="--encoding"):
        predict(data)
    assert predict(data, "--encoding", encoding, "--id", "store")[0][0]["id"] == id


@pytest.mark.parametrize(
    ("start", "name", "kind"),
    [
        (b"%PDF-1.7\n%\xe2\xe3", "a.pdf", "a PDF"),
        (b"\x89PNG\r\n\x1a\n\0", "a.csv", "a picture"),
        (b"\xff\xd8\xff\xe0\0", "a.jpg", "a picture"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1", "a.xlsx", "an old Excel file"),
        (b"<!DOCTYPE html>\n<html>", "a.xls", "a web page"),
    ],
)
def test_a_file_of_another_kind_is_called_what_it_is(predict, start, name, kind):
    with pytest.raises(InputError, match=f"is {kind}"):
        predict(start, name=name)


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def workbook(sheets, opens=0, hidden=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.active = opens
    book.save(file := io.BytesIO())
    return file.getvalue()


DATA = [("date", "y"), *zip(MONTHS, VALUES, strict=True)]
NOTES = [("Ferry passengers",), (), ("Updated", "2024-01-01"), ("Source", "port office")]


def test_the_content_counts_before_the_name(assert_same, predict):
    assert_same(workbook({"Data": DATA}), monthly(), name="a.csv")
    assert_same(monthly().replace(",", "\t").encode("utf-16"), monthly(), name="a.xls")
    assert_same(zipped({"API.csv": monthly(), "Metadata_API.csv": "a"}), monthly(), name="a.zip")
    with pytest.raises(InputError, match="is an OpenDocument file"):
        predict(zipped({"content.xml": ""}), name="a.ods")


@pytest.mark.parametrize(
    "book",
    [
        {"sheets": {"Old": DATA[:20], "Data": DATA}, "opens": 1},
        {"sheets": {"Notes": NOTES, "Empty": [], "Data": DATA}},
        {"sheets": {"Old": DATA[:20], "Notes": NOTES, "Data": DATA}, "opens": 1, "hidden": ["Old"]},
    ],
)
def test_the_sheet_that_opens_or_the_only_table_is_read_and_named(assert_same, book):
    assert "sheet: 'Data'" in assert_same(workbook(**book), monthly(), name="a.xlsx")


def test_sheet_chooses_among_several_tables(assert_same, predict):
    book = workbook({"Notes": NOTES, "Old": DATA[:20], "Data": DATA})
    assert_same(book, monthly(), "--sheet", "data")
    with pytest.raises(InputError, match=r"'Old', 'Data' hold tables.*--sheet"):
        predict(book)
    with pytest.raises(InputError, match=r"no sheet 'New'.*'Notes', 'Old', 'Data'"):
        predict(book, "--sheet", "New")


@pytest.mark.parametrize(("stored", "value"), [("", ""), ("0", ""), ("77", 77)])
def test_a_formula_gives_its_stored_value_or_a_warning(assert_same, stored, value):
    book = zipfile.ZipFile(
        io.BytesIO(workbook({"Data": [*DATA[:29], (MONTHS[28], "=1"), *DATA[30:]]}))
    )
    parts = {name: book.read(name).decode() for name in book.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"].replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
    parts["xl/worksheets/sheet1.xml"] = sheet.replace("<v></v>", f"<v>{stored}</v>")
    said = assert_same(zipped(parts), monthly([*VALUES[:28], value, *VALUES[29:]]))
    assert ("B30 have no stored value" in said) == (value == "")


def shops(names=("north", "south", "a/b c")):
    tables = [
        pd.DataFrame({"shop": name, "date": MONTHS, "y": np.multiply(VALUES, number)})
        for number, name in enumerate(names, 1)
    ]
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_an_accent_stored_in_two_ways_is_one_id(assert_same, tmp_path, suffix):
    table = shops(["Café", "Nord"])
    clean = table.to_csv(index=False)
    table.loc[0, "shop"] = "Cafe\N{COMBINING ACUTE ACCENT}"
    write = table.to_excel if suffix == ".xlsx" else table.to_parquet
    write(path := tmp_path / f"a{suffix}", index=False)
    assert_same(path, clean)


def by_id(rows):
    return sorted(tuple(row.values()) for row in rows)


@pytest.mark.parametrize("cells", [10, 10**6], ids=["large files", "small files"])
@pytest.mark.parametrize("keys", [["shop"], ["year"], ["year", "shop"]], ids="/".join)
@pytest.mark.parametrize(
    "names", [("north", "south", "a/b c"), (2, 10, 7)], ids=["words", "numbers"]
)
def test_a_partitioned_folder_is_one_table(predict, tmp_path, monkeypatch, cells, keys, names):
    monkeypatch.setattr("seqserve.io.table.PIECE_CELLS", cells)
    table = shops(names)
    parts = table.assign(year=table["date"].dt.year) if "year" in keys else table
    parts.to_parquet(tmp_path, partition_cols=keys, index=False)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_temporary").mkdir()
    table.to_parquet(tmp_path / "_temporary/part-0.parquet")
    assert by_id(predict(tmp_path)[0]) == by_id(predict(table.to_csv(index=False))[0])


@pytest.mark.parametrize("key", ["shop", "year"])
def test_a_folder_of_files_by_series_or_by_period(predict, tmp_path, key):
    table = shops(["north", "south"])
    for name, part in table.groupby(table["date"].dt.year if key == "year" else key):
        part = part.drop(columns=key, errors="ignore")
        (tmp_path / f"{name}.csv.gz").write_bytes(gzip.compress(part.to_csv(index=False).encode()))
    assert predict(tmp_path)[0] == predict(table.to_csv(index=False))[0]
    (tmp_path / "zones.csv").write_text("zone,size\na,1\n")
    with pytest.raises(InputError, match=r"zones\.csv: It has the columns 'zone', 'size'"):
        predict(tmp_path)


def test_a_folder_that_is_no_plain_table_is_refused(predict, tmp_path):
    with pytest.raises(InputError, match="no Parquet or CSV files"):
        predict(tmp_path)
    shops().to_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="deleted rows"):
        predict(tmp_path)


@pytest.mark.parametrize(
    "piped",
    [
        shops().to_csv(index=False).encode(),
        gzip.compress(shops().to_csv(index=False, sep="\t").encode()),
        shops().to_parquet(),
        shops().astype({"date": str}).to_json(orient="records", lines=True).encode(),
        json.dumps(shops().astype({"date": str}).to_dict("records"), indent=1).encode(),
    ],
    ids=["csv", "gzip", "parquet", "jsonl", "json"],
)
def test_standard_input_in_any_format(assert_same, piped):
    assert_same("-", shops().to_csv(index=False), piped=piped)


def test_a_named_pipe_and_an_empty_one(assert_same, predict, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[monthly()], daemon=True).start()
    assert_same(pipe, monthly())
    with pytest.raises(InputError, match="Nothing was piped in"):
        predict("-", piped=b"")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("text\nIt caught fire; worst product ever.\n", 1),
        ("text\nbad;worse\nfine | good\n", 2),
        ("Customer feedback\nLoved it!\nSlow, and cold.\n", 2),
        ("Loved it!\nSlow, and cold.\nFine, I suppose.\n", 3),
        ("the parcel never came at all\nit was far too small\n", 2),
    ],
)
def test_a_lone_column_of_texts_loses_none(classify, text, count):
    assert len(classify(text)[0]) == len(classify("-", piped=text.encode())[0]) == count


def test_a_labelled_folder_of_parts_is_scored_as_one_file_is(text_bundle, tmp_path):
    table = reviews().iloc[::9].sort_values("label", kind="stable")
    table.to_parquet(folder := tmp_path / "parts", partition_cols=["label"], index=False)
    (file := tmp_path / "a.csv").write_text("# Labelled in March\n" + table.to_csv(index=False))
    scores = [
        json.loads(command("evaluate", text_bundle, each, "--json")) for each in (folder, file)
    ]
    assert scores[0] == scores[1]


def test_texts_in_a_partitioned_folder(classify, tmp_path):
    table = pd.DataFrame({"text": ["Loved it!", "Slow.", "Fine."], "day": [1, 2, 10]})
    table.to_parquet(tmp_path, partition_cols=["day"], index=False)
    assert classify(tmp_path, "--keep", "day") == classify(
        table.to_csv(index=False), "--keep", "day"
    )


@pytest.mark.parametrize(
    ("header", "pattern"),
    [
        ("yyyy,mm,y2", "{t:%Y,%m},{y}"),
        ("YY,MO,DY,y2", "{t:%y,%m,%d},{y}"),
        ("#YY,MM,DD,hh,mm,y2", "{t:%Y,%m,%d,%H,%M},{y}"),
        ("Año,Mes,y2", "{t:%Y,%m},{y}"),
        ("year,month,mm", "{t:%Y,%m},{y}"),
        ("date,yyyy,mm,y2", "{t:%F,%Y,%m},{y}"),
        ("Fiscal year/period,y2", "0{t:%m.%Y},{y}"),
        ("FISCPER;y2", "0{t:%m.%Y};{y}"),
        ("Per.,y2", "0{t:%m/%Y},{y}"),
        ("Posting period,y2", "{t:%Y/0%m},{y}"),
    ],
)
def test_short_names_of_parts_and_sap_periods_are_times(assert_same, header, pattern):
    assert_same(lines(header, pattern), monthly())


def test_millimetres_beside_a_year_are_no_months(assert_same):
    assert_same(lines("yyyy,mm", "{t},{y}", YEARS), yearly())


@pytest.mark.parametrize("zone", ["Europe/Madrid", "America/New_York", None])
@pytest.mark.parametrize("header", ["date,hour", "year,month,day,hour"])
def test_hours_are_counted_from_midnight_when_the_clocks_change(predict, header, zone):
    ends = pd.date_range("2024-03-01 01:00", "2024-11-05", freq="h", tz=zone or "Europe/Madrid")
    days = (ends - pd.Timedelta(hours=1)).strftime("%Y,%m,%d" if "year" in header else "%F")
    table = pd.DataFrame({"day": days, "y": np.arange(len(ends)) % 7})
    table.insert(1, "hour", table.groupby("day").cumcount() + 1)
    assert table.hour.max() == 25
    text = f"{header},y\n" + table.to_csv(index=False, header=False).replace('"', "")
    flags = ("--time-zone", zone) if zone else ()
    found, said = predict(text, *flags)
    assert found[0]["time"].startswith("2024-11-05T01:00")
    if zone:
        assert "missing" not in said
        assert found == predict(table[["y"]].assign(time=ends).to_csv(index=False), *flags)[0]
    with pytest.raises(InputError, match="hour 25 of a day with no change"):
        predict(text.replace("04,24,", "04,25,"), *flags)


@pytest.mark.parametrize("pattern", ["%m.%Y", "0%m.%Y"])
def test_months_with_a_point_may_run_across(assert_same, pattern):
    rows = ["Product", *MONTHS.strftime(pattern)], ["tea", *map(str, VALUES)]
    assert_same("\n".join(map(";".join, rows)), monthly())


@pytest.mark.parametrize("word", ["Total", "Grand Total", "Summe"])
def test_a_row_of_totals_under_the_dates_is_left_out(assert_same, word):
    assert "row of totals" in assert_same(f"{monthly()}{word},{sum(VALUES)}\n", monthly())


def test_a_row_of_totals_under_several_series_is_left_out_unless_it_has_a_date(
    assert_same, predict
):
    header, *rows = monthly().splitlines()
    lines = [f"store,{header}", *(f"{store},{row}" for store in "ab" for row in rows), ""]
    clean = "\n".join(lines)
    assert "row of totals" in assert_same(f"{clean}Total,,{2 * sum(VALUES)}\n", clean)
    found, _ = predict(f"{clean}Total,{rows[-1]}\n")
    assert {row["id"] for row in found} == {"a", "b", "Total"}
