"""Every kind of model describes itself, and loads only the libraries that it needs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import seqserve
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


def test_a_forecast_waits_for_no_library_of_another_kind():
    code = (
        "import seqserve, sys; seqserve.load(sys.argv[1]).forecast([[1, 2]]); print(*sys.modules)"
    )
    arguments = [sys.executable, "-c", code, STORED / "format-2" / "chronos-bolt"]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert {"tokenizers", "PIL", "matplotlib"}.isdisjoint(loaded)
