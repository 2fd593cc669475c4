import shutil

import pytest
from playwright.sync_api import expect

from tests import tiny
from tests.browsers import chromium
from tests.checkpoints import save_vit
from tests.servers import PATIENCE, serve

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="session")
def models(
    series_bundle, channels_bundle, forecaster_bundle, text_bundle, chronos_bundle, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("models")
    for bundle in (series_bundle, channels_bundle, forecaster_bundle, text_bundle, chronos_bundle):
        shutil.copytree(bundle, folder / bundle.name)
    tiny.imported(save_vit(tmp_path_factory.mktemp("vit")), folder / "pictures")
    return folder


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, server):
    """Opens the page at a model. A script error, or a request elsewhere, fails the test."""
    contexts, faults = [], []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def visit(model, url=server.url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", note)
        page.on(
            "request",
            lambda sent: sent.url.startswith((url, "data:", "blob:")) or faults.append(sent),
        )
        page.goto(f"{url}/#{model}")
        if url == server.url:
            expect(page.locator("#save")).to_be_visible()
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults
