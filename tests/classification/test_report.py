"""`report.html`, in a browser."""

import re

import numpy as np
import pandas as pd
import pytest

import seqserve
from tests import tiny
from tests.browsers import chromium

MARKUP = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def visit(browser, model):
    """The page, once it has loaded with no error, no other file and no sideways scrolling."""
    page, noise = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("console", lambda message: noise.append(message.text))
    page.on("request", lambda request: noise.append(request.url))
    page.goto(address := (model / "1/report.html").as_uri())
    assert noise == [address]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


@pytest.mark.parametrize(
    ("kind", "sections"),
    [
        ("series", ["scores", "training", "classes", "mistakes"]),
        ("text", ["scores", "training", "classes", "mistakes", "exits"]),
        ("forecaster", ["scores", "training", "backtest", "mistakes"]),
        ("chronos", ["scores"]),
        ("chronos2", ["scores"]),
    ],
)
def test_every_kind_of_bundle_has_a_report(browser, request, kind, sections):
    model = request.getfixturevalue(f"{kind}_bundle")
    page = visit(browser, model)
    found = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
    assert found == [*sections, "graphs", "attention"]
    encoder = seqserve.load(model).bundle.manifest.architecture["config"]["encoder"]
    assert page.locator(".heads img").count() == encoder["layers"] * encoder["heads"]
    assert page.locator("#graphs td:first-child").all_inner_texts()[1:3] == [
        "cpu int8",
        "cuda fp16",
    ]


def test_mistakes_are_those_of_unseen_items_and_labels_stay_text(browser, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 16))).add_prefix("t")
    table["label"], table["id"] = [MARKUP, "plain"] * 30, [f"<b>{n}" for n in range(60)]
    model = tiny.train("classifier", table, tmp_path / "noise", "--epochs", 4)
    page, manifest = visit(browser, model), seqserve.load(model).bundle.manifest
    cells = np.array(page.locator(".confusion td[class]").all_inner_texts(), int).reshape(2, 2)
    assert cells.trace() / 12 == manifest.training["validation"]["accuracy"] < 0.9
    assert manifest.graphs[0].scores["seen_in_training"]
    assert MARKUP in page.inner_text("#mistakes") and "item <b>" in page.inner_text("#mistakes")
    assert float(page.locator("#coverage td").first.inner_text()) == 0.5
    assert page.inner_text("h1") == "noise, version 1"
    # The final weights know these items by heart, and none of their scores may pass for real.
    assert page.locator(".tile strong").first.inner_text() == f"{cells.trace() / 12:.1%}"
    graphs = page.locator("#graphs td:nth-child(2)").all_inner_texts()
    assert re.fullmatch(r"the same|[\d.]+ points (better|worse)", graphs[1])
    beats = f"labels {cells.trace()} of 12" if cells.trace() > 6 else "no better than always"
    assert beats in page.inner_text(".verdict")
    assert page.locator("img[src=x]").count() == 0


def test_a_forecasters_scores_each_stand_once_with_their_meaning(browser, forecaster_bundle):
    page = visit(browser, forecaster_bundle)
    scores = seqserve.load(forecaster_bundle).bundle.manifest.validation_scores
    tiles = [tile.split("\n") for tile in page.locator(".tile").all_inner_texts()]
    assert len(tiles) == sum(type(each) is float for each in scores.values())
    assert all(meaning.endswith(".") for *_, meaning in tiles)
    assert page.inner_text("body").count(f"{scores['mase']:.3f}") == 1
    best = min(each["mase"] for each in scores["baselines"].values())
    assert f"{1 - scores['mase'] / best:.0%} smaller" in page.inner_text(".verdict")
    assert "Mean's" not in page.inner_text("body")
