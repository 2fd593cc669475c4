"""What a person does on the page."""

import json
import os
import subprocess

from playwright.sync_api import expect

PHONE = {"viewport": {"width": 390, "height": 700}, "is_mobile": True, "has_touch": True}


def sent_by(page, action):
    """The response to the first model request after `action`, apart from explanations."""

    def is_answer(response):
        request = response.request
        return request.method == "POST" and b'"explain"' not in (request.post_data_buffer or b"")

    with page.expect_response(is_answer) as caught:
        action()
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")
    return caught.value


def enter(page, text):
    return sent_by(page, lambda: page.locator("#typed").fill(text))


def open_file(page, path):
    return sent_by(page, lambda: page.locator("#picker").set_input_files(path))


def run_curl(page, folder=None, **variables):
    command, env = page.locator("#curl").text_content(), os.environ | variables
    done = subprocess.run(
        ["sh"], input=command, cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def saved(page, kind):
    with page.expect_download() as caught:
        page.locator("#save").get_by_role("button", name=kind).click()
    return caught.value.path()


def readout(page, *keys):
    for key in keys:
        page.locator(".plot:has(svg)").press(key)
    return page.locator(".readout").text_content()


def column(page, name, table="All answers"):
    """The texts of a column's cells, in a table that can be sorted."""
    table = page.get_by_role("group", name=table)
    place = table.get_by_role("columnheader").all_text_contents().index(name)
    return table.locator(f"td:nth-child({place + 1})").all_text_contents()
