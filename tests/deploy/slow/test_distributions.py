"""The source distribution, and the wheel that is built from it."""

import json
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.deploy.programs import ROOT, run

INSTALLED_AS = {"src/seqserve": "seqserve", "service": "seqserve/service"}
INSTALLED_AS["model_export"] = "seqserve/model_export"
KERNELS = "seqserve/libseqserve_kernels.so"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder)
    return folder


def checkout(*paths):
    return set(run("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths).split())


def test_the_source_distribution_is_the_checkout(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == checkout() | {"PKG-INFO"}


def test_the_wheel_holds_the_packages_the_kernels_and_the_licence(dist):
    (wheel,) = dist.glob("*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        (licence,) = (name for name in names if name.endswith(".dist-info/licenses/LICENSE"))
        assert archive.read(licence) == (ROOT / "LICENSE").read_bytes()
    sources = {
        str(place / Path(name).relative_to(folder))
        for folder, place in INSTALLED_AS.items()
        for name in checkout(folder)
    }
    assert {name for name in names if ".dist-info/" not in name} == sources | {KERNELS}


def test_a_wheel_whose_kernels_cannot_load_says_so_and_answers(dist, series_bundle, tmp_path):
    with zipfile.ZipFile(*dist.glob("*.whl")) as archive:
        archive.extractall(tmp_path)
    script = (
        "import logging, sys;"
        f"sys.path += {json.dumps(sys.path)};"
        "import seqserve; logging.basicConfig(stream=sys.stdout);"
        f"reply = seqserve.load({str(series_bundle)!r}).classify([[1, -1] * 24]);"
        "print(reply['predictions'][0]['label'])"
    )
    # -S leaves out the editable install's import hook.
    (label,) = run(sys.executable, "-S", "-c", script, cwd=tmp_path).splitlines()
    (tmp_path / KERNELS).write_bytes(b"built for another system")
    warning, portable_label = run(sys.executable, "-S", "-c", script, cwd=tmp_path).splitlines()
    assert "portable graph" in warning
    assert portable_label == label
