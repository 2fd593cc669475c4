"""An output file is replaced whole or not at all, and keeps what its owner set."""

import resource
import stat
import subprocess
import sys

import pytest

from tests.tiny import command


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
