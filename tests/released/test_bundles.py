"""Every bundle that a release stored still opens, whole, and gives its answers."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest

import seqserve
from seqserve.model_export import export_model
from tests.released.store import ask
from tests.tiny import command

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("format-*/*"))
TOLERANCES = {"fp32": 1e-3, "int8": 0.03}  # instruction sets round INT8 attention differently


@cache
def list_instruction_sets():
    return json.loads(command("info", "--json"))["supported_kernels"]


def describe(path):
    return str(path.relative_to(HERE))


each_stored = pytest.mark.parametrize("folder", STORED, ids=describe)


def assert_close(actual, expected, tolerance):
    """An answer may gain keys, but never lose one."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key != "warnings":  # their words may change
                assert_close(actual[key], value, tolerance)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair, tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance)
    else:
        assert actual == expected


def check(model, folder):
    stored, precision = json.loads((folder / "answers.json").read_text()), model.session.precision
    for item, answer in zip(stored["items"], stored[precision], strict=True):
        if item == "" and "label" in answer:  # an empty text keeps its probabilities alone
            answer["label"] = None
    assert_close(ask(model, stored["items"]), stored[precision], TOLERANCES[precision])


@each_stored
@pytest.mark.parametrize("precision", TOLERANCES)
def test_it_answers_on_every_instruction_set(folder, precision, monkeypatch):
    seqserve.load(folder, device="cpu").bundle.verify()
    for isa in list_instruction_sets():
        monkeypatch.setenv("SEQSERVE_ISA", isa)
        check(seqserve.load(folder, device="cpu", precision=precision), folder)


@pytest.mark.parametrize("file", sorted(HERE.glob("format-*/*/requests.json")), ids=describe)
def test_it_answers_dates_options_and_covariates_as_it_did(file):
    model = seqserve.load(file.parent, device="cpu", precision="fp32")
    for request in json.loads(file.read_text()):
        reply = getattr(model, model.task.route)(request["items"], **request["options"])
        assert_close(reply, request["reply"], TOLERANCES["fp32"])


@each_stored
def test_its_weights_export_again(folder, tmp_path):
    again = export_model(shutil.copytree(folder, tmp_path / "model"))
    check(seqserve.load(again.folder, device="cpu", precision="fp32"), folder)
