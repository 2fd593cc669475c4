"""Every kind of model describes itself, and a head works on every input."""

import json
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import seqserve
from seqserve.encoder.embed import EMBED
from seqserve.encoder.input import ItemAnswers, plan_items
from tests.tiny import command

STORED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("format-*/*")), ids=lambda path: str(path.relative_to(STORED))
)
def test_info_says_what_a_model_takes_and_gives(folder):
    model, stored = seqserve.load(folder), json.loads(command("info", folder, "--json"))
    facts = dict(line.split(maxsplit=1) for line in command("info", folder).splitlines())
    assert facts["takes"] == f"{stored['field']} on {stored['route']}"
    assert facts["gives"]
    assert stored["routes"] == [f"/{name}" for name in model.routes]
    assert (model.task.kind, model.task.serves) == (stored["kind"], stored["task"])


@dataclass(slots=True)
class Classes(ItemAnswers):
    numbers: np.ndarray

    def records(self, part):
        return [{"number": each} for each in self.numbers[part].tolist()]

    def columns(self, *, spelled):
        return 1, {"number": self.numbers}


def find_classes(task, encoded, options):
    outputs = yield from task.run_rows(encoded, ["logits"])
    return Classes(encoded.items.places, outputs["logits"].argmax(1))


@pytest.mark.parametrize("name", ["series", "text", "image"])
def test_a_new_head_works_on_every_input(name):
    model = seqserve.load(STORED / "format-2" / name)
    model.routes["number"] = replace(
        EMBED, name="number", reply_field="found", plan=partial(plan_items, find_classes)
    )
    items, labels = model.task.probes()[:2], model.task.contract.labels
    found = [labels[each["number"]] for each in model.ask("number", items)["found"]]
    assert found == [each["label"] for each in model.classify(items)["predictions"]]


def test_a_forecast_waits_for_no_library_of_another_kind():
    code = (
        "import seqserve, sys; seqserve.load(sys.argv[1]).forecast([[1, 2]]); print(*sys.modules)"
    )
    arguments = [sys.executable, "-c", code, STORED / "format-2" / "chronos-bolt"]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert {"tokenizers", "PIL", "matplotlib"}.isdisjoint(loaded)
