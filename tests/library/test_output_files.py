"""An output file is replaced whole or not at all, and keeps what its owner set."""

import resource
import shutil
import stat
import subprocess
import sys

import pytest

from seqserve.io.writing import replace_file
from seqserve.runtime.bundle import stage_bundle
from tests.tiny import command


def test_two_writers_at_once_never_mix(tmp_path):
    with replace_file(path := tmp_path / "out.csv") as first:
        first.write(b"first ")
        with replace_file(path) as second:
            second.write(b"second, whole")
        assert path.read_text() == "second, whole"
        first.write(b"whole")
    assert path.read_text() == "first whole"
    assert list(tmp_path.iterdir()) == [path]


def test_the_mode_and_a_link_are_kept(forecaster_bundle, tmp_path):
    (target := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "latest.csv").symlink_to(target)
    arguments = ("predict", forecaster_bundle, forecaster_bundle.with_suffix(".csv"))
    command(*arguments, "--output", link)
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (command(*arguments), 0o600)


@pytest.mark.parametrize(("flag", "name"), [("--output", "out.csv"), ("--plot", "plot.png")])
def test_a_full_disk_gives_a_message_and_keeps_the_old_file(
    forecaster_bundle, tmp_path, flag, name
):
    (old := tmp_path / name).write_text("yesterday's")
    arguments = ["predict", forecaster_bundle, forecaster_bundle.with_suffix(".csv"), flag, old]
    done = subprocess.run(
        [sys.executable, "-B", "-m", "seqserve", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert f"{name} cannot be written" in done.stderr
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "yesterday's")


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
