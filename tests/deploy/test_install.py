"""`make serve`: which torch it takes, through real make and pip, and its starter models."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.deploy.programs import ROOT, find, run

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyPI has the CPU build")


def index(folder, *versions):
    """A package index of empty torch wheels."""
    (folder / "torch").mkdir(parents=True)
    names = [f"torch-{version}-py3-none-any.whl" for version in versions]
    for version, name in zip(versions, names, strict=True):
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            info = f"torch-{version}.dist-info"
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    (folder / "torch/index.html").write_text("".join(f'<a href="{n}">{n}</a>' for n in names))
    return folder.as_uri()


def make_torch(folder, own, pytorch):
    """Runs the step that installs torch, given the versions on pip's own index and on PyTorch's."""
    venv = folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = venv / "bin/pip"  # this environment's pip, which is quicker than installing one
    source = Path(find_spec("pip").origin).with_name("__pip-runner__.py")
    pip.write_text(f'#!/bin/sh\nexec "{venv}/bin/python" "{source}" "$@"\n')
    pip.chmod(0o755)
    environment = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_INDEX_URL": index(folder / "own", *own),
        "TORCH_INDEX": index(folder / "pytorch", *pytorch),
    }
    command = [find("make"), f"VENV={venv}", "TORCH_VERSION=2.0", f"{venv}/.torch"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return done, [each.stem for each in venv.glob("lib/*/site-packages/torch-*")]


@on_linux
@pytest.mark.parametrize(
    ("own", "pytorch"), [(["2.0"], ["2.0+cpu"]), (["2.0", "2.0+cpu"], [])], ids=["pypi", "mirror"]
)
def test_the_cpu_build_of_torch_is_taken_and_pip_is_heard(own, pytorch, tmp_path):
    done, installed = make_torch(tmp_path, own, pytorch)
    assert installed == ["torch-2.0+cpu"]
    assert "Successfully installed" in done.stdout


@on_linux
def test_the_cuda_build_is_never_taken_unasked(tmp_path):
    done, installed = make_torch(tmp_path, ["2.0"], [])
    assert (done.returncode, installed) == (2, [])
    assert "TORCH_BUILD=pypi" in done.stderr
    assert not (tmp_path / "venv/.torch").exists()


@pytest.mark.parametrize("version", ["3.10", "3.15"])
@pytest.mark.parametrize("made", [False, True], ids=["new", "made-before"])
def test_a_python_that_cannot_work_is_refused_before_anything_is_installed(version, made, tmp_path):
    venv = tmp_path / "venv"
    python = venv / "bin/python" if made else tmp_path / "python"
    python.parent.mkdir(parents=True, exist_ok=True)
    python.write_text(f"#!/bin/sh\necho {version}\n")
    python.chmod(0o755)
    if made:
        (venv / "pyvenv.cfg").touch()
        (venv / "bin/pip").touch()
    command = [find("make"), "--no-print-directory", f"VENV={venv}"]
    command.append(f"PYTHON={sys.executable if made else python}")
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"is Python {version}. These versions work: 3.11 " in done.stderr
    assert (f"Delete {venv}" in done.stderr) == venv.exists() == made
    assert (done.returncode, done.stdout) == (2, "")


def test_make_gpu_takes_the_cuda_build(tmp_path):
    steps = run("make", "--dry-run", f"VENV={tmp_path}", "gpu")
    assert "test pypi = pypi" in steps
    assert "pip install 'torch===" in steps


def test_make_serve_asks_for_the_starter_models_at_every_start(tmp_path):
    for name in ("waves", "seasonal"):
        (tmp_path / name).mkdir()
    steps = run("make", "--dry-run", "--no-print-directory", f"MODELS={tmp_path}", "serve")
    small, large, service = steps.splitlines()[-4:-1]
    assert [step.split()[1] for step in (small, large, service)] == ["demo", "demo", "serve"]
    assert small.endswith("--no-pretrained")
    assert " & " in large  # the service does not wait for the downloads
