"""Writers that overlap. No command can be paused midway, so these call the internals."""

import shutil
import subprocess
import sys

from seqserve.io.writing import replace_file
from seqserve.runtime.bundle import stage_bundle


def test_two_writers_at_once_never_mix(tmp_path):
    with replace_file(path := tmp_path / "out.csv") as first:
        first.write(b"first ")
        with replace_file(path) as second:
            second.write(b"second, whole")
        assert path.read_text() == "second, whole"
        first.write(b"whole")
    assert path.read_text() == "first whole"
    assert list(tmp_path.iterdir()) == [path]


def test_the_next_export_clears_a_killed_one_but_not_a_running_one(text_bundle, tmp_path):
    model = shutil.copytree(text_bundle, tmp_path / "model")
    script = (
        "import os, pathlib, sys; from seqserve.runtime.bundle import stage_bundle\n"
        "with stage_bundle(pathlib.Path(sys.argv[1])): os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", script, model], check=False)
    (abandoned,) = (path for path in model.glob(".writing-*") if path.is_dir())
    with stage_bundle(model) as running, stage_bundle(model):
        assert running.exists()
        assert not abandoned.exists()
