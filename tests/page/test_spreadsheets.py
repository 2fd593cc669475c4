"""The page as a planner uses it: pasted columns, files, their settings, and saved results."""

import json

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.page.actions import column, enter, open_file, readout, run_curl, saved, sent_by


def paste(page, text):
    """Through the clipboard, over whatever was there."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.locator("#typed").press("Control+A")
    return sent_by(page, lambda: page.keyboard.press("Control+V"))


def values_read(response):
    return [value for (value,) in response.json()["inputs"][0]["values"]]


def test_a_pasted_column_is_one_series_however_its_numbers_are_spelled(visit):
    page = visit("sales")
    for pasted, values in {
        "1,234\n1,310\n1,295\n": [1234, 1310, 1295],
        "sales\r\n1,234\r\n1,310\r\n": [1234, 1310],
        "12,5\n13,25\n11,5\n": [12.5, 13.25, 11.5],
        "1 234\n1 310\n": [1234, 1310],
        "$1,234\n$1,310\n": [1234, 1310],
        "$1,234\t$1,310\t$987\n": [1234, 1310, 987],
        "987\n1.010\n995\n": [987, 1010, 995],
        "5\n6\n\n8\n": [5, 6, None, 8],
    }.items():
        assert values_read(paste(page, pasted)) == values


def test_a_doubtful_comma_is_pointed_out_and_has_a_control(visit):
    page = visit("sales")
    paste(page, "1,234\n1,310\n1,295\n")
    expect(page.locator(".warning", has_text="“Decimal mark”").first).to_be_visible()
    changed = sent_by(page, lambda: page.get_by_label("Decimal mark").select_option(","))
    assert values_read(changed) == [1.234, 1.31, 1.295]


def test_an_excel_file_goes_in_and_its_forecast_is_saved_as_csv_and_excel(visit, tmp_path):
    page = visit("sales")
    tiny.sales().to_excel(file := tmp_path / "sales.xlsx", index=False)
    open_file(page, file)
    (forecast,) = json.loads(saved(page, "JSON").read_text())["forecasts"]
    expect(page.locator("#layout")).to_contain_text("time: 'date'; targets: 'sales'")
    expect(page.locator("#curl-needs")).to_have_text("Run it in the folder that holds sales.xlsx.")
    assert run_curl(page, tmp_path)["forecasts"] == [forecast]
    for table in (pd.read_csv(saved(page, "CSV")), pd.read_excel(saved(page, "Excel"))):
        assert table["point"].tolist() == pytest.approx(np.ravel(forecast["point"]))
        assert pd.to_datetime(table["time"]).astype(str).tolist() == forecast["timestamps"]


def test_errors_name_the_pages_own_controls(visit):
    page = visit("sales")
    problem = page.get_by_role("alert")
    enter(page, "a,b\n1,5\n7,3\n2,9\n")
    expect(problem).to_contain_text("Choose one with “Target”.")
    assert sent_by(page, lambda: page.get_by_label("Target").fill("b")).ok
    enter(page, "[null, null]")
    expect(problem).to_have_text(
        "Channel 'sales' has no value in its newest 2 step(s). Give at least one."
    )
    enter(page, "1 2 3")
    sent_by(page, lambda: page.get_by_label("Steps ahead").fill("99999"))
    expect(problem).to_contain_text("“Steps ahead”: ")


def test_the_suggested_date_format_works_as_shown_and_ends_with_its_file(visit, tmp_path):
    page = visit("sales")
    (doubtful := tmp_path / "a.csv").write_text("date,sales\n03/04/2024,1\n07/09/2024,2\n")
    open_file(page, doubtful)
    shown = page.get_by_role("alert").text_content().partition("“Date format” set to ")[2]
    assert shown == "“%d/%m/%Y”."
    sent_by(page, lambda: page.get_by_label("Date format").fill(shown))
    assert readout(page, "Home") == "2024-04-03: 1"
    tiny.sales().to_csv(plain := tmp_path / "b.csv", index=False)
    assert open_file(page, plain).ok
    expect(page.get_by_label("Date format")).to_have_value("")


def test_a_small_value_is_read_out_beside_a_huge_one(visit):
    page = visit("sales")
    enter(page, "73 70 250000 71")
    assert readout(page, "Home") == "-3: 73"


def test_any_series_can_be_seen_and_stays_chosen(visit):
    page = visit("sales")
    rows = [f"shop {n},{step},{n + step}" for n in range(150) for step in range(1, 4)]
    enter(page, "\n".join(["id,step,sales", *rows, "closed,1,", "closed,2,"]))
    page.get_by_role("button", name="First step").click()
    firsts = list(map(float, column(page, "First step")))
    assert len(firsts) == 50 and firsts == sorted(firsts, reverse=True)
    page.get_by_label("Filter the answers").fill("shop 149")
    page.get_by_role("button", name="shop 149").click()
    assert readout(page, "Home") == "1: 150"
    sent_by(page, lambda: page.get_by_label("Steps ahead").fill("2"))
    expect(page.get_by_role("heading", name="Item shop 149")).to_be_visible()
    assert readout(page, "Home") == "1: 150"
    page.get_by_role("button", name="Failed: 1").click()
    page.get_by_role("button", name="closed").click()
    expect(page.locator("#answer .problem")).to_contain_text("has no value")


def test_on_a_phone_a_wide_table_says_that_it_scrolls_and_links_fit_a_finger(visit):
    page = visit("sales", viewport={"width": 390, "height": 800}, is_mobile=True, has_touch=True)
    enter(page, "1250000000 1260000000 1240000000")
    page.get_by_text("As a table").click()
    expect(page.get_by_text("Scroll sideways")).to_be_visible()
    assert min(link.bounding_box()["height"] for link in page.get_by_role("link").all()) >= 44
    page.set_viewport_size({"width": 1400, "height": 800})
    expect(page.get_by_text("Scroll sideways")).to_be_hidden()


def test_the_report_is_a_click_away(visit):
    page = visit("sales")
    with page.context.expect_page() as caught:
        page.get_by_role("link", name="Report").click()
    expect(caught.value.get_by_role("heading", level=1)).to_contain_text("sales")
    expect(caught.value.locator("h1 + p")).to_contain_text("This model")
    expect(caught.value.get_by_role("row", name="MASE").first).to_contain_text("The mean error")


def test_anomalies_show_the_band_and_the_events(visit):
    page, sales = visit("sales"), tiny.sales()
    sales.loc[150, "sales"] += 60
    enter(page, sales.to_csv(index=False))
    reply = sent_by(page, lambda: page.get_by_label("Task").select_option("Find anomalies")).json()
    (found,) = reply["anomalies"]
    expect(page.locator(".plot rect.event")).to_have_count(len(found["events"]))
    expect(page.locator(".plot .band")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="2022-07-01")).to_be_visible()
    assert pd.read_csv(saved(page, "CSV"))["score"].max() == pytest.approx(found["scores"][150])


@pytest.mark.parametrize("typed", ["table", "newest first"])
def test_a_value_is_drawn_at_its_own_time_after_missing_days(visit, typed):
    page, days = visit("sales"), pd.date_range("2025-01-01", "2025-01-30").delete([5, 6])
    values = np.where(days.day == 25, 180, 100 + np.random.default_rng(0).normal(size=28).round(1))
    table = pd.DataFrame({"date": days.strftime("%Y-%m-%d"), "sales": values})
    item = {"values": values.tolist()[::-1], "timestamps": table["date"].tolist()[::-1]}
    enter(page, table.to_csv(index=False) if typed == "table" else json.dumps(item))
    sent_by(page, lambda: page.get_by_label("Task").select_option("Find anomalies"))
    expect(page.get_by_role("row").filter(has_text="2025-01-25")).to_contain_text("spike")
    assert readout(page, "End", *["ArrowLeft"] * 5).startswith("2025-01-25: 180")
    mark = page.locator(".plot rect.event").bounding_box()
    cursor = page.locator(".plot .cursor").bounding_box()
    assert mark["x"] < cursor["x"] < mark["x"] + mark["width"]
