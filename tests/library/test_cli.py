"""The command as a process: its streams, its exit status, and what it imports."""

import json
import re
import subprocess
import sys

import pytest

from seqserve import InputError
from tests import tiny

# As if only the base install were there.
TRAIN_EXTRA = "huggingface_hub jinja2 matplotlib onnx safetensors scipy sklearn torch"
WITHOUT_TRAIN = f"import sys; sys.modules.update(dict.fromkeys({TRAIN_EXTRA.split()}));"
REPORT_PANDAS = "import atexit, sys; atexit.register(lambda: print('pandas' in sys.modules));"


def run(*arguments, prelude=""):
    script = f"{prelude}import runpy; runpy.run_module('seqserve', run_name='__main__')"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_mistake_is_one_line_and_status_2(series_bundle, tmp_path):
    cases = {
        "holds no model": ("info", tmp_path),
        "No such file": ("predict", series_bundle, tmp_path / "absent.csv"),
        "is a classifier": ("evaluate", series_bundle, tmp_path, "--horizon", 3),
    }
    for message, arguments in cases.items():
        done = run(*arguments)
        assert (done.returncode, done.stdout) == (2, "")
        (line,) = done.stderr.splitlines()
        assert message in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--future-file", "next.csv"], "is a classifier. Leave out --future-file"),
        (["--plot", "a.png"], "is a classifier. Leave out --plot"),
        (["--explain"], "A table has no room"),
        (["--output", "a.doc"], "cannot write .doc files"),
        (["--output", "a.csv"], "would replace the input"),
        (["--output", "absent/a.csv"], "no folder absent"),
    ],
)
def test_predict_refuses_flags_that_cannot_work(text_bundle, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("text\na warm film\n")
    with pytest.raises(InputError, match=message):
        tiny.command("predict", text_bundle, "a.csv", *flags)


def test_evaluating_needs_no_train_extra_and_prints_only_its_result(forecaster_bundle):
    file = forecaster_bundle.with_suffix(".csv")
    done = run("evaluate", forecaster_bundle, file, "--json", prelude=WITHOUT_TRAIN)
    assert {"mse", "mae", "mase", "smape", "baselines"} <= json.loads(done.stdout).keys()
    assert "Read 1 series" in done.stderr


def test_predicting_a_csv_file_does_not_wait_for_pandas(forecaster_bundle):
    done = run(
        "predict", forecaster_bundle, forecaster_bundle.with_suffix(".csv"), prelude=REPORT_PANDAS
    )
    assert done.stdout.splitlines()[::13] == [
        "id,channel,time,point,q0.1,q0.5,q0.9,warnings",
        "False",
    ]


def test_nor_does_a_file_with_ids_and_a_missing_value(forecaster_bundle, tmp_path):
    rows = "a,2024-01-01,1\nb,2024-01-01,NA\na,2024-02-01,2\nb,2024-02-01,3\n"
    (file := tmp_path / "a.csv").write_text("shop,ds,y\n" + rows)
    done = run("predict", forecaster_bundle, file, prelude=REPORT_PANDAS)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "False")


def test_training_without_the_extra_says_how_to_get_it(tmp_path):
    done = run("demo", "--out", tmp_path, prelude=WITHOUT_TRAIN)
    assert done.returncode == 2
    assert "pip install '.[train]'" in done.stderr


@pytest.mark.parametrize("command", [(), ("train", "classifier"), ("import",)])
def test_help_loads_no_torch(command):
    done = run(*command, "--help", prelude=WITHOUT_TRAIN)
    assert done.returncode == 0
    assert "Usage" in done.stdout
    assert "<bool>" not in done.stdout


def test_info_describes_the_machine_and_any_bundle(any_bundle):
    assert "this CPU runs portable" in tiny.command("info")
    assert "portable" in json.loads(tiny.command("info", "--json"))["supported_kernels"]
    shown = tiny.command("info", any_bundle)
    assert "each matches its checksum" in shown
    assert not set("{}[]") & set(shown)
    found = json.loads(tiny.command("info", any_bundle, "--json"))
    assert (found["name"], found["served"], found["held"]) == (any_bundle.name, "1", [])
    assert f"takes         {found['field']} on {found['route']}" in shown
    assert all(label in shown for label in found["contract"].get("labels", ()))


@pytest.mark.parametrize("command", ["predict", "evaluate", "compare", "promote"])
def test_help_keeps_a_forecasters_flags_apart_from_a_classifiers(command):
    shown = tiny.command(command, "--help")
    general, forecasting, rest = re.split("For forecasters|For classifiers and regressors", shown)
    for flag in ("--horizon", "--future "):
        assert [flag in part for part in (general, forecasting, rest)] == [False, True, False]
    for flag in ("--label", "--text", "--encoding"):
        assert [flag in part for part in (general, forecasting, rest)] == [False, False, True]
