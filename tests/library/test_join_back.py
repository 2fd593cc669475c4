"""Answers that can be joined back to the caller's table."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import seqserve
from seqserve import InputError
from tests.tiny import command, reviews, sales


def predicted(bundle, table, folder, *flags):
    table.to_csv(file := folder / "in.csv", index=False)
    return pd.read_csv(io.StringIO(command("predict", bundle, file, *flags)), dtype=str)


@pytest.fixture
def tickets():
    own = {
        "customer_id": [7, 7, 8],
        "ticket_id": ["007", "T-2", "T-3"],
        "note": ["=1+1", None, "a,b"],
    }
    return reviews().iloc[[0, 1, -1]].assign(**own)


def test_a_files_own_id_and_kept_columns_come_back(text_bundle, tickets, tmp_path):
    found = predicted(text_bundle, tickets, tmp_path, "--keep", "Note,label", "--top-k", 1)
    assert list(found)[:4] == ["id", "note", "input_label", "label"]
    assert [name for name in found if name.startswith("probability")] == ["probability_1"]
    assert found["id"].tolist() == ["007", "T-2", "T-3"]
    assert found.note.fillna("").tolist() == ["'=1+1", "", "a,b"]
    assert found.input_label.tolist() == tickets.label.tolist()
    output = tmp_path / "out.jsonl"
    command("predict", text_bundle, tmp_path / "in.csv", "--keep", "note", "--output", output)
    assert json.loads(output.read_text().splitlines()[0])["kept"] == {"note": "=1+1"}


def test_texts_come_back_with_the_parts_of_their_id(text_bundle, tickets, tmp_path):
    found = predicted(text_bundle, tickets, tmp_path, "--id", "customer_id,ticket_id")
    assert found[["id", "customer_id", "ticket_id"]].iloc[0].tolist() == ["7/007", "7", "007"]


@pytest.fixture
def stores():
    keys = [(2, 1), (2, 3), (5, 1)]
    tables = [sales(30).assign(store=s, item=i, month=range(30)) for s, i in keys]
    return pd.concat(tables).sample(frac=1, random_state=0)


def test_series_have_their_id_parts_and_their_newest_kept_cell(forecaster_bundle, stores):
    model = seqserve.load(forecaster_bundle)
    stores.loc[(stores.store == 2) & (stores["item"] == 3), "sales"] = np.nan
    flags = {"horizon": 2, "id": "store,item", "target": "sales", "on_error": "skip"}
    with pytest.warns(UserWarning, match="Skipped 1|sorted by time"):
        found = model.predict(stores, keep=["month"], **flags).sort_values("id")
    assert " ".join(found) == "id month channel time point q0.1 q0.5 q0.9 store item warnings"
    rows = found[["id", "store", "item", "month"]].to_numpy().tolist()
    assert rows == [["2/1", 2, 1, 29]] * 2 + [["5/1", 5, 1, 29]] * 2


def test_a_total_has_the_parts_that_its_series_share(forecaster_bundle, stores, tmp_path):
    flags = ["--id", "store,item", "--target", "sales", "--horizon", 1, "--totals"]
    found = predicted(forecaster_bundle, stores, tmp_path, *flags).set_index("id").fillna("")
    parts = found.loc[["2/3", "5/total", "total"], ["store", "item"]]
    assert parts.to_numpy().tolist() == [["2", "3"], ["5", ""], ["", ""]]


def test_one_series_a_row_keeps_its_columns(forecaster_bundle):
    steps = pd.DataFrame(np.arange(60.0).reshape(2, 30), columns=[f"t{n}" for n in range(30)])
    table = pd.concat([pd.DataFrame({"store": "a", "item": ["x", "y"]}), steps], axis=1)
    found = seqserve.load(forecaster_bundle).predict(table, id="store,item", horizon=1)
    assert found[["id", "store", "item"]].to_numpy().tolist() == [
        ["a/x", "a", "x"],
        ["a/y", "a", "y"],
    ]


@pytest.mark.parametrize("layout", ["rows", "lists"])
def test_sequences_keep_their_own_id(series_bundle, layout):
    model, waves = seqserve.load(series_bundle), np.sin(np.arange(128) * np.pi / 8).reshape(2, 64)
    steps = pd.DataFrame(waves).add_prefix("t") if layout == "rows" else {"values": list(waves)}
    table = pd.DataFrame(steps).assign(test_id=[501, 502], site=["a", "b"])
    found = model.predict(table, keep="site")
    assert found[["id", "site"]].to_numpy().tolist() == [[501, "a"], [502, "b"]]
    assert found.confidence.tolist() == [
        p["confidence"] for p in model.classify(waves)["predictions"]
    ]


def test_a_window_keeps_the_cell_of_its_last_step(series_bundle):
    steps = np.arange(128)
    one = pd.DataFrame({"step": steps, "value": np.sin(steps * np.pi / 8), "line": "L"})
    table = pd.concat([one.assign(unit=unit) for unit in (1, 2)]).iloc[::-1]
    found = seqserve.load(series_bundle).predict(
        table, id="line,unit", window=64, stride=64, keep="step"
    )
    assert found[["unit", "step"]].to_numpy().tolist() == [[2, 63], [2, 127], [1, 63], [1, 127]]


def test_a_column_that_is_not_there_is_named(text_bundle, tickets, tmp_path):
    with pytest.raises(InputError, match="no column 'agent'"):
        predicted(text_bundle, tickets, tmp_path, "--keep", "note,agent")
    (file := tmp_path / "lines.txt").write_text("a warm film\n")
    with pytest.raises(InputError, match="--keep copies a table's columns"):
        command("predict", text_bundle, file, "--keep", "note")


@pytest.mark.parametrize("form", ["csv", "ragged", "xlsx"])
@pytest.mark.parametrize("kind", ["text", "series", "forecaster"])
def test_empty_rows_keep_their_numbers(request, tmp_path, kind, form):
    table = pd.DataFrame(np.arange(6 * 64).reshape(6, 64) % 7 + 0.5).add_prefix("t")
    table = reviews().head(6) if kind == "text" else table
    table = table.where(pd.Series([False, True, False, False, True, True]), axis=0)
    if form == "xlsx":
        table.to_excel(file := tmp_path / "in.xlsx", index=False)
    else:
        lines = table.to_csv(index=False).splitlines()
        lines[3] = " , " if form == "ragged" and kind != "text" else lines[3]
        (file := tmp_path / "in.csv").write_text("\n".join([*lines[:3], "", *lines[3:]]))
    found = command("predict", request.getfixturevalue(f"{kind}_bundle"), file)
    assert pd.read_csv(io.StringIO(found))["id"].unique().tolist() == [2, 5, 6]


def test_empty_rows_are_counted_through_a_folder(text_bundle, tmp_path):
    for number in range(2):
        (tmp_path / f"part-{number}.csv").write_text("text,note\n,\nwarm,a\n\ndull,b\n,\n")
    found = command("predict", text_bundle, tmp_path)
    assert pd.read_csv(io.StringIO(found))["id"].tolist() == [2, 3, 6, 7]
