"""What the page shows and saves stays true when the input, a file, the model or the key changes."""

import json
import os
import shutil

from playwright.sync_api import expect

from tests.page.actions import enter, open_file, readout, saved, sent_by
from tests.servers import serve, wait_until


def rewrite(file, text):
    file.write_text(text)
    os.utime(file, (0, file.stat().st_mtime + 10))


def test_a_corrected_file_is_opened_again_with_its_settings(visit, tmp_path):
    page, file = visit("sales"), tmp_path / "sales.csv"
    file.write_text("a,b\n1,5\n7,3\n2,9\n")
    open_file(page, file)
    sent_by(page, lambda: page.get_by_label("Target").fill("b"))
    rewrite(file, "a,b\n1,66\n7,3\n2,9\n")
    assert "point" in saved(page, "CSV").read_text()  # of the file as it was answered
    page.get_by_role("button", name="Forecast").click()
    expect(page.get_by_role("alert")).to_contain_text("“sales.csv” has changed on the disk")
    with page.expect_file_chooser() as dialog:
        page.get_by_role("button", name="Open it again").click()
    sent_by(page, lambda: dialog.value.set_files(file))
    assert readout(page, "Home").endswith(": 66")


def test_a_dropped_file_is_read_anew(visit, tmp_path):
    page, file = visit("sales"), tmp_path / "sales.csv"
    file.write_text("sales\n1\n2\n3\n")
    data = {"items": [], "files": [str(file)], "dragOperationsMask": 1}
    browser = page.context.new_cdp_session(page)

    def drop():
        for step in ("dragEnter", "dragOver", "drop"):
            browser.send("Input.dispatchDragEvent", {"type": step, "x": 99, "y": 99, "data": data})

    sent_by(page, drop)
    rewrite(file, "sales\n77\n2\n3\n")
    sent_by(page, page.get_by_role("button", name="Forecast").click)
    assert readout(page, "Home").endswith(": 77")


def test_nothing_is_saved_while_an_answer_is_on_its_way(visit):
    page, held = visit("sales"), []
    page.route("**/forecast", lambda route: held.append(route))
    with page.expect_request("**/forecast"):
        page.get_by_label("Steps ahead").fill("3")
        assert page.get_by_role("button", name="JSON").is_disabled()
    assert page.get_by_role("button", name="JSON").is_disabled()
    held[0].continue_()
    assert len(json.loads(saved(page, "JSON").read_text())["forecasts"][0]["point"]) == 3


def test_after_a_failed_change_of_model_the_old_one_does_not_answer(visit):
    page = visit("sales")
    page.route("**/models/bolt", lambda route: route.abort(), times=1)
    page.get_by_role("radio", name="bolt").check()
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    assert sent_by(page, page.locator("#run").click).json()["model"] == "bolt"


def test_input_and_settings_outlast_other_models_and_an_edit(visit):
    page, table = visit("sales"), "a,b\n1,5\n7,3\n2,9\n"
    enter(page, table)
    sent_by(page, lambda: page.get_by_label("Target").fill("b"))
    for name in ("reviews", "pictures", "sales"):
        answered = sent_by(page, page.get_by_role("radio", name=name).check)
    assert answered.request.post_data == table and "target=b" in answered.url
    enter(page, "1,234\n1,310\n1,295\n")  # another table, with no header
    expect(page.get_by_label("Target")).to_have_value("")
    sent_by(page, lambda: page.get_by_label("Decimal mark").select_option(","))
    enter(page, "1,999\n1,310\n1,295\n")
    assert readout(page, "Home").endswith(": 1.999")


def test_the_key_is_asked_for_whenever_it_is_refused(visit):
    page = visit("waves")
    page.route("**/classify", lambda route: route.fulfill(status=401), times=1)
    page.locator("#typed").fill("1 2 3")
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    key.fill("sesame")
    request = sent_by(page, lambda: key.press("Enter")).request
    assert request.headers["authorization"] == "Bearer sesame"
    assert request.post_data_json["sequences"] == [[1, 2, 3]]
    expect(key).to_be_hidden()


def test_after_a_retrain_the_card_and_the_report_name_the_new_version(
    visit, series_bundle, tmp_path
):
    def open_report():
        with page.context.expect_page() as caught:
            page.get_by_role("link", name="Report").click()
        return caught.value.get_by_role("heading", level=1)

    model = shutil.copytree(series_bundle, tmp_path / "waves")
    with serve(model, "--reload-seconds", 0.1) as server:
        page = visit("waves", server.url)
        expect(open_report()).to_have_text("waves, version 1")
        shutil.copytree(model / "1", tmp_path / "new").rename(model / "2")
        wait_until(lambda: server.client.get("/models/waves").json()["version"] == "2")
        sent_by(page, page.locator("#run").click)
        expect(page.locator("#models")).to_contain_text("v2")
        expect(open_report()).to_have_text("waves, version 2")
