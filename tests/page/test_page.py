"""The page at `/`, in Chromium, against the real service."""

import json
import re

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from PIL import Image
from playwright.sync_api import expect

from tests import tiny
from tests.checkpoints import save_sentence_model
from tests.page.actions import column, enter, open_file, readout, run_curl, saved, sent_by
from tests.servers import serve

SINE = np.sin(np.arange(64) * np.pi / 8).round(3).tolist()
SQUARE = [1 if step % 16 < 8 else -1 for step in range(64)]
MARKUP = '<img src=x onerror=alert(1)> it\'s $HOME `id` \\ "superb"'


def test_every_model_answers_its_example_and_curl_gets_the_same(visit, models):
    page = visit("waves")
    for name in sorted(path.name for path in models.iterdir()):
        sent_by(page, page.get_by_role("radio", name=name).check)
        assert page.url.endswith(f"#{name}")
        expect(page.locator("#answer").locator(".plot svg, .passage, img")).to_be_visible()
        reply = json.loads(saved(page, "JSON").read_text())
        assert reply["model"] == name
        assert run_curl(page) == reply


def test_probabilities_and_important_steps_are_the_services(visit, server):
    page = visit("waves")
    enter(page, " ".join(map(str, SQUARE)))
    body = {"model": "waves", "sequences": [SQUARE], "explain": True}
    (expected,) = server.client.post("/classify", json=body).json()["predictions"]
    expect(page.locator(".verdict strong")).to_have_text("square")
    widths = page.locator(".track > *").evaluate_all(
        "all => all.map(bar => parseFloat(bar.style.width))"
    )
    assert widths == pytest.approx([100 * p for p in expected["probabilities"].values()], abs=1e-3)
    kinds = ["supports" if span["score"] >= 0 else "opposes" for span in expected["importance"]]
    expect(page.locator(".plot rect")).to_have_class(kinds)
    score = expected["importance"][0]["score"]
    assert readout(page, "Home") == f"Step 0: 1 · importance {score:.2f}"


def test_values_are_read_as_people_type_them(visit):
    page = visit("waves")
    for typed in (
        "1.5,-2,,400",
        " 1.5, -2, null, 400, ",
        "1.5;-2;;4e2",
        "1.5\t-2\t\t400\r\n",
        "1.5\N{NO-BREAK SPACE}\N{MINUS SIGN}2  NA +400",
        "[  1.5  -2.\n   nan 400. ]",
        "[1.5, -2, None, 400]",
    ):
        assert enter(page, typed).request.post_data_json["sequences"] == [[1.5, -2, None, 400]]
        expect(page.locator(".warning", has_text="1 missing value")).to_be_visible()
    assert enter(page, "1.5\n-2\nNA\n400\n").json()["inputs"] == [
        {"values": [[1.5], [-2], [None], [400]]}
    ]


def test_a_mistake_is_named_and_the_old_answer_goes(visit):
    page = visit("waves")
    for typed, message in {
        "1,5 2,5": "Value 1, “1,5”, could be one number or two",
        "1, two": "Value 2, “two”, is not a number",
        "1, 1e999": "too large",
        '{"values": [1, 2': "not valid JSON",
        "[[1, 2], [3, 4]]": "Each step has 2 channel(s)",
    }.items():
        page.locator("#typed").fill(typed)
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator(".verdict")).to_have_count(0)
    enter(page, str(SINE))
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_text_stays_text_in_the_page_and_in_the_shell(visit):
    page = visit("reviews")
    text = f"😀 {MARKUP}\nEND\na charming film"
    reply = enter(page, text).json()
    expect(page.locator("mark").last).to_have_text("film")  # spans count code points
    assert page.locator(".passage").text_content() == text
    expect(page.locator("#answer img")).to_have_count(0)
    assert run_curl(page) == reply
    reply = enter(page, "charming " * 20_000).json()  # more than one shell argument holds
    assert run_curl(page) == reply


def test_a_dropped_table_is_charted_as_the_service_read_it(visit, tmp_path):
    page, sales = visit("sales"), tiny.sales()
    table = sales[::-1].to_csv(sep=";", decimal=",", index=False)  # newest first
    (tmp_path / "Q4's sales.csv").write_text(table)
    files = page.evaluate_handle(
        """(text) => {
            const files = new DataTransfer();
            files.items.add(new File([text], "Q4's sales.csv"));
            return files;
        }""",
        table,
    )
    sent_by(page, lambda: page.dispatch_event("main", "drop", {"dataTransfer": files}))
    reply = sent_by(page, lambda: page.get_by_label("Steps ahead").fill("3")).json()
    assert readout(page, "ArrowRight", "ArrowLeft") == f"2024-12-01: {sales['sales'].iloc[-1]}"
    (forecast,) = reply["forecasts"]
    date, *numbers = re.findall(r"[\d.-]{4,}", readout(page, "End"))
    paths = (forecast["point"], forecast["quantiles"]["0.1"], forecast["quantiles"]["0.9"])
    assert date == "2025-03-01"
    assert list(map(float, numbers)) == pytest.approx([path[-1] for path in paths], abs=0.06)
    expect(page.locator(".plot .band")).to_have_count(2)
    assert run_curl(page, tmp_path)["forecasts"] == reply["forecasts"]


def test_each_row_of_a_table_can_be_looked_at(visit):
    page = visit("waves")
    rows = [["id", *(f"t{n}" for n in range(64))], ["<b>a</b>", *SINE], ["END", *SQUARE]]
    reply = enter(page, "\n".join(",".join(map(str, row)) for row in rows)).json()
    assert (column(page, "Id"), column(page, "Label")) == (["<b>a</b>", "END"], ["sine", "square"])
    page.get_by_role("button", name="END", exact=True).click()
    expect(page.locator(".verdict strong")).to_have_text("square")
    expect(page.locator(".plot rect").first).to_be_visible()
    assert run_curl(page)["predictions"] == reply["predictions"]


def test_channels_keep_their_names_and_times_their_order(visit):
    page = visit("bolt")
    times = ["2024-01-03", "2024-01-02", "2024-01-01"]
    enter(page, json.dumps({"values": {"b": [3, 2, 1], "a": [30, 20, None]}, "timestamps": times}))
    page.get_by_role("combobox", name="Channel").select_option("a")
    assert readout(page, "Home") == "2024-01-01: missing"
    assert readout(page, "ArrowRight") == "2024-01-02: 20"


def test_a_picture_is_classified(visit, tmp_path):
    page = visit("pictures")
    Image.new("RGB", (31, 20), "teal").save(file := tmp_path / "it's 100%.png")
    reply = open_file(page, file).json()
    expect(page.locator(".picture")).to_have_js_property("naturalWidth", 31)
    assert run_curl(page, tmp_path) == reply


def test_it_works_from_the_keyboard(visit):
    page = visit("sales", permissions=["clipboard-read", "clipboard-write"])
    keyboard = page.keyboard

    def tab_to(selector):
        for _ in range(16):
            keyboard.press("Tab")
            if page.locator(f"{selector}:focus-visible").count():
                return
        pytest.fail(f"Tab never reached {selector}")

    tab_to("[type=radio]")
    sent_by(page, lambda: keyboard.press("ArrowRight"))
    tab_to("#typed")
    keyboard.press("Control+A")
    keyboard.insert_text(str(SQUARE))
    sent_by(page, lambda: keyboard.press("Control+Enter"))
    expect(page.locator(".legend").first).to_contain_text("Supports square")
    tab_to(".plot")
    tab_to("#copy")
    keyboard.press("Enter")
    expect(page.locator("#copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == page.locator("#curl").text_content()
    tab_to("#repeat")
    keyboard.press("Space")
    expect(page.locator(".bars .compute").nth(4)).to_be_attached()
    expect(page.locator(".figures dd")).to_have_text([re.compile(r"\d m?s$")] * 4)
    keyboard.press("Space")
    expect(page.locator("#repeat")).to_have_attribute("aria-pressed", "false")


@pytest.mark.parametrize(("model", "scheme"), [("sales", "light"), ("reviews", "dark")])
def test_it_fits_a_phone_and_passes_an_accessibility_audit(visit, model, scheme):
    page = visit(
        model,
        viewport={"width": 320, "height": 640},
        is_mobile=True,
        has_touch=True,
        color_scheme=scheme,
    )
    expect(page.locator("#answer .legend")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    audit = Axe().run(page)
    assert not audit.violations_count, audit.generate_report()


def test_it_asks_for_the_key_and_says_when_the_service_is_gone(visit, series_bundle):
    with serve(series_bundle, "--api-key", "sesame") as locked:
        page = visit("waves", locked.url)
        key = page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key was refused.")
        key.fill("sesame")
        reply = sent_by(page, lambda: key.press("Enter")).json()
        assert "sesame" not in page.locator("#curl").text_content()
        expect(page.locator("#curl-needs")).to_have_text("Set SEQSERVE_API_KEY to the key first.")
        with page.expect_download() as caught:
            page.get_by_role("link", name="Report").click()
        assert "Validation scores" in caught.value.path().read_text()
        assert locked.client.get("/models/waves/report").status_code == 401
        assert run_curl(page, SEQSERVE_API_KEY="sesame") == reply
    page.get_by_role("button", name="Classify").click()
    expect(page.get_by_role("alert")).to_contain_text("did not answer")


def test_an_embedder_classifies_by_the_labels_that_are_typed(visit, tmp_path):
    tiny.imported(save_sentence_model(tmp_path / "source"), tmp_path / "models/vectors")
    with serve(tmp_path / "models") as server:
        page = visit("vectors", server.url)
        expect(page.locator("#save")).to_be_visible()
        expect(page.locator("#labels")).to_be_hidden()
        sent_by(page, lambda: page.locator("#route").select_option("/classify"))
        reply = sent_by(page, lambda: page.locator("#labels").fill("film, late parcel")).json()
        assert reply["predictions"][0]["probabilities"].keys() == {"film", "late parcel"}
        expect(page.locator(".verdict strong")).to_have_text(reply["predictions"][0]["label"])
