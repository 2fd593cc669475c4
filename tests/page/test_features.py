"""Events, components, entities and live accuracy, on the page and in /docs."""

import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.classification.test_entities import save_tagger
from tests.page.actions import PHONE, column, enter, sent_by
from tests.servers import serve, wait_until


@pytest.fixture(scope="module")
def server(series_bundle, chronos_bundle, chronos2_bundle, tiny_folder, tmp_path_factory):
    def import_tagger(out):
        tiny.imported(save_tagger(tmp_path_factory.mktemp("source"), "bert"), out)

    folder = tmp_path_factory.mktemp("features")
    tagger = tiny.once(tiny_folder / "names", import_tagger)
    for bundle in (series_bundle, chronos_bundle, chronos2_bundle, tagger):
        shutil.copytree(bundle, folder / "models" / bundle.name)
    with serve(folder / "models", "--record", folder / "record.db") as server:
        yield server


def test_events_are_ranked_and_marked_on_their_own_channel(visit):
    page, hours = visit("bolt", **PHONE), pd.date_range("2025-03-03", periods=21 * 24, freq="h")
    values = np.random.default_rng(0).normal(100, 1, (len(hours), 2)).round(1)
    values[300, 0], values[400, 1] = 109, 160
    table = pd.DataFrame(values, columns=["cpu", "disk"]).assign(time=hours.as_unit("s").asi8)
    page.get_by_label("Task").select_option("Find anomalies")
    enter(page, table.drop(index=250).to_csv(index=False))
    page.locator("#columns").evaluate("details => details.open = true")
    found = sent_by(page, lambda: page.get_by_label("Target").fill("cpu, disk")).json()
    events = found["anomalies"][0]["events"]
    assert column(page, "Channel", "All events")[:2] == ["disk", "cpu"]
    assert float(column(page, "Size", "All events")[0]) == pytest.approx(60, abs=3)
    assert column(page, "From", "All events")[0].startswith("2025-03-19 16:00")

    page.get_by_role("button", name="2", exact=True).click()
    expect(page.locator(".readout")).to_contain_text("2025-03-15 12:00")
    expect(page.locator(".readout")).to_contain_text(": 109 ")
    own = [each for each in events if each["channel"] == "cpu" and each["kind"] != "missing"]
    expect(page.locator(".plot rect.event")).to_have_count(len(own))
    labels = page.locator(".plot .time").all_text_contents()
    assert len(labels) >= 3 and all(label.startswith("Mar ") for label in labels)

    keen = sent_by(page, lambda: page.get_by_label("Sensitivity").select_option("0.99"))
    assert len(column(page, "Rank", "All events")) > len(events) and "level=0.99" in keen.url


def test_a_forecast_shows_its_covariates_holidays_and_components(visit):
    page, days = visit("chronos2"), pd.date_range("2023-01-01", "2024-12-31")
    price = np.resize([5, 5, 4], len(days))
    sales = 200.0 - 20 * price - 60 * ((days.month == 12) & (days.day == 25))
    sales = np.where(days < "2024-12-20", sales + np.random.default_rng(0).normal(size=731), np.nan)
    enter(page, pd.DataFrame({"date": days, "sales": sales, "price": price}).to_csv(index=False))
    page.locator("#columns").evaluate("details => details.open = true")
    sent_by(page, lambda: page.get_by_label("Known ahead").fill("price"))
    sent_by(page, lambda: page.get_by_label("Steps ahead").fill("12"))
    sent_by(page, lambda: page.get_by_label("Holidays").fill("US"))
    answered = sent_by(page, page.get_by_label("Components").check)
    assert "holidays=US" in answered.url
    parts = answered.json()["forecasts"][0]["components"]
    shown = page.locator(".components h3").all_text_contents()
    assert shown == [name for name, path in parts.items() if np.any(path)]
    assert {"level", "price"} <= set(shown)
    page.locator(".plot").first.press("End")
    expect(page.locator(".readout").first).to_contain_text(f"· price {price[-1]}")


def test_sums_by_month_keep_the_bounds_and_name_each_channel(visit):
    page, days = visit("bolt"), pd.date_range("2024-10-01", "2024-12-31")
    sales = pd.DataFrame(
        {"date": days, "units": 50 + days.day_of_week, "returns": 2 + days.day % 2}
    )
    shops = pd.concat([sales.assign(shop=name) for name in "ab"])
    enter(page, shops.to_csv(index=False))
    page.locator("#columns").evaluate("details => details.open = true")
    sent_by(page, lambda: page.get_by_label("Target").fill("units, returns"))
    sent_by(page, lambda: page.get_by_label("Steps ahead").fill("31"))
    sent_by(page, lambda: page.get_by_label("Minimum").fill("5"))
    sent_by(page, lambda: page.get_by_label("Maximum").fill("10"))
    sent_by(page, lambda: page.get_by_label("Add up by").select_option("Month"))
    assert column(page, "Sum of units") == ["310", "310"]
    assert column(page, "Sum of returns") == ["155", "155"]
    expect(page.locator("#detail").get_by_role("row", name="2025-01-01")).to_contain_text("310")


def test_entities_are_marked_in_their_text(visit):
    page, text = visit("names"), "😀 a charming film in the rain, and an awful plot"
    (entities,) = enter(page, text).json()["entities"]
    assert page.locator(".passage").text_content() == text
    assert page.locator("mark").all_text_contents() == [each["text"] for each in entities] != []


def test_live_accuracy_follows_the_actuals(visit, server):
    page = visit("waves")
    expect(page.locator("#live")).to_contain_text("No answer has an actual yet")
    items = [{"id": name, "values": [1, -1] * 32} for name in "ab"]
    server.client.post("/classify", json={"model": "waves", "sequences": items}).raise_for_status()
    actuals = [{"id": "a", "label": "sine"}, {"id": "b", "label": "square"}]
    server.client.post("/feedback", json={"model": "waves", "actuals": actuals}).raise_for_status()
    wait_until(lambda: server.client.get("/models/waves").json()["live"])
    page.reload()
    expect(page.locator("#live h3")).to_have_text("Version 1, on 2 actuals")
    expect(page.get_by_role("row", name="accuracy").get_by_role("cell").nth(1)).to_have_text("0.5")


def test_behind_a_key_the_examples_in_the_docs_are_answered(browser, series_bundle):
    with serve(series_bundle, "--api-key", "sesame") as locked, browser.new_page() as page:
        assert "waves" not in locked.client.get("/openapi.json").text
        page.goto(f"{locked.url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("sesame")
        with page.expect_response("**/openapi.json"):
            page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close").click()
        page.get_by_text("/classify", exact=True).click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/classify") as caught:
            page.get_by_role("button", name="Execute").click()
        assert caught.value.json()["model"] == "waves"
