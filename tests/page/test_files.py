"""The answers for a whole file, and files as people have them."""

import gzip
import io
import json

import numpy as np
import openpyxl
import pandas as pd
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests import tiny
from tests.page.actions import PHONE, column, enter, open_file, run_curl, saved, sent_by
from tests.servers import wait_until

MARKUP = "<img src=x onerror=alert(1)> awful"


def write_reviews(path, count=300):
    texts = np.resize(tiny.reviews()["text"], count).tolist()
    texts[1:3] = " ", MARKUP
    table = pd.DataFrame({"id": [f"r{n}" for n in range(count)], "text": texts})
    table.to_csv(path, index=False)
    return table.set_index("id")["text"]


def test_reviews_are_counted_filtered_and_sorted(visit, tmp_path):
    page, texts = visit("reviews"), write_reviews(tmp_path / "reviews.csv")
    answers = pd.DataFrame(open_file(page, tmp_path / "reviews.csv").json()["predictions"])
    heads = page.get_by_role("columnheader")
    expect(heads).to_have_text(["Id", "Text", "Label", "Score", "Notes"])
    assert column(page, "Text")[2] == MARKUP and not page.locator("#answer img").count()
    assert (column(page, "Label")[1], column(page, "Notes")[1]) == ("No label", "⚠ warning")
    audit = Axe().run(page)
    assert not audit.violations_count, audit.generate_report()

    complaints = answers[answers["label"] == "complaint"]
    page.get_by_role("button", name=f"complaint: {len(complaints)}").click()
    heads.get_by_text("Score").click()
    worst = complaints.sort_values("confidence", ascending=False, kind="stable")["id"][:50]
    assert column(page, "Id") == worst.tolist()
    assert column(page, "Text") == texts[worst].tolist()
    page.get_by_role("button", name=worst.iloc[0], exact=True).click()
    expect(page.locator(".passage")).to_have_text(texts[worst.iloc[0]])

    page.get_by_role("button", name=f"With warnings: {answers['warnings'].count()}").click()
    assert set(column(page, "Id")) == set(answers.dropna(subset="warnings")["id"])
    page.get_by_role("button", name="With warnings").click()
    page.get_by_label("Filter the answers").fill("ONERROR")
    assert column(page, "Id") == ["r2"]


def test_sure_answers_can_be_told_apart(visit, server):
    page = visit("reviews")

    def be_sure(route):
        reply = route.fetch().json()
        for answer, confidence in zip(reply["predictions"], (0.99912, 0.999987), strict=False):
            answer["confidence"] = confidence
        route.fulfill(json=reply)

    page.route("**/classify?*echo*", be_sure)
    file = {"name": "two.csv", "mimeType": "text/csv", "buffer": b"text\nawful\ndull\n"}
    open_file(page, file)
    assert column(page, "Score") == ["99.912%", "99.9987%"]


def test_stepping_through_answers_cancels_the_explanations_left_behind(visit, tmp_path):
    page, sent, dropped = visit("reviews"), [], []
    write_reviews(tmp_path / "reviews.csv", 30)
    open_file(page, tmp_path / "reviews.csv")
    expect(page.locator("mark").first).to_be_visible()
    page.route("**/classify", lambda route: None)  # none is answered
    page.on("request", lambda request: sent.append(request))
    page.on("requestfailed", lambda request: dropped.append(request))
    page.get_by_role("button", name="r3", exact=True).click()
    for _ in range(20):
        page.keyboard.press("ArrowDown")
    expect(page.get_by_role("heading", name="Item r23")).to_be_visible()

    def only_the_last_is_waiting():
        page.wait_for_timeout(20)  # Playwright reports events only inside its own calls
        return len(sent) - len(dropped) == 1 and len(dropped) > 1

    wait_until(only_the_last_is_waiting)


def test_compressed_and_json_files_are_answered_as_their_table_is(visit, tmp_path):
    page, sales = visit("sales"), tiny.sales(36).astype({"date": str})
    expected = enter(page, sales.to_csv(index=False)).json()["forecasts"][0]
    item = {"values": sales["sales"].tolist(), "timestamps": sales["date"].tolist()}
    for name, text in {
        "sales.csv.gz": sales.to_csv(index=False),
        "records.json": sales.to_json(orient="records", indent=1),
        "columns.json.gz": sales.to_json(),
        "lines.jsonl": sales.to_json(orient="records", lines=True),
        "request.json": json.dumps({"sequences": [item]}),
    }.items():
        packed = gzip.compress(text.encode()) if name.endswith(".gz") else text.encode()
        (tmp_path / name).write_bytes(packed)
        (found,) = open_file(page, tmp_path / name).json()["forecasts"]
        assert np.ravel(found["point"]).tolist() == np.ravel(expected["point"]).tolist(), name
        assert found["timestamps"] == expected["timestamps"]
        assert run_curl(page, tmp_path)["forecasts"] == [found]


def test_a_file_that_cannot_be_answered_is_named_in_the_pages_words(visit, tmp_path):
    page = visit("sales")
    for name, data, message in [
        ("empty.csv", b"", "“empty.csv” is empty."),
        ("all.zip", b"PK\x03\x04", "“all.zip” is an archive. Unpack it"),
        ("cut.json", b'[{"a": 1', "not valid JSON"),
    ]:
        page.locator("#picker").set_input_files({"name": name, "mimeType": "", "buffer": data})
        expect(page.get_by_role("alert")).to_contain_text(message)


def test_a_message_keeps_json_keys_and_the_users_own_words(visit):
    page = visit("sales")
    item = {"values": [1, 2, 3], "timestamps": ["2024-01-01", "2024-01-02", "2024-01-03"]}
    detail = enter(page, json.dumps(item | {"future": 5})).json()["detail"]
    assert "future" in detail
    expect(page.get_by_role("alert")).to_contain_text("future")
    enter(page, "a --id,`time`\n1,5\n7,3\n2,9\n")
    expect(page.get_by_role("alert")).to_contain_text("'a --id'")
    expect(page.get_by_role("alert")).to_contain_text("“Target”")


def test_target_takes_several_columns(visit):
    page = visit("bolt")
    enter(page, 'a,b,"c, net"\n1,5,2\n7,3,8\n2,9,4\n')
    page.locator("#columns").evaluate("details => details.open = true")
    sent_by(page, lambda: page.get_by_label("Target").fill('a, "c, net"'))
    expect(page.get_by_label("Channel").locator("option")).to_have_text(["a", "c, net"])


def test_on_a_phone_an_answer_below_the_screen_has_a_sign(visit, tmp_path):
    page = visit("sales", **PHONE)
    page.locator("#typed").fill("1, two")
    expect(page.locator("#jump")).to_contain_text("is not a number")
    expect(page.locator("#jump")).to_be_in_viewport()
    page.locator("#jump").tap()
    expect(page.get_by_role("alert")).to_be_in_viewport()
    expect(page.locator("#jump")).to_be_hidden()
    page.evaluate("scrollTo(0, 0)")
    tiny.sales().to_csv(tmp_path / "sales.csv", index=False)
    open_file(page, tmp_path / "sales.csv")
    expect(page.locator(".plot")).to_be_in_viewport()


def test_saved_times_fit_their_excel_column(visit):
    page, hours = visit("bolt"), pd.date_range("2025-01-01", periods=30, freq="h", tz="CET")
    for times in (hours, hours.tz_localize(None)):
        enter(page, pd.DataFrame({"time": times, "load": range(30)}).to_csv(index=False))
        sheet = openpyxl.load_workbook(io.BytesIO(saved(page, "Excel").read_bytes())).active
        head, cell, *_ = next(cells for cells in sheet.columns if cells[0].value == "time")
        assert sheet.column_dimensions[head.column_letter].width > len(str(cell.value))
