import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import seqserve
from seqserve import InputError
from seqserve.model_export import export_model
from seqserve.runtime import session as runtime

HAS_GPU = Path("/dev/nvidiactl").exists()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU, and `make gpu`")
needs_no_gpu = pytest.mark.skipif(HAS_GPU, reason="checks what happens without a GPU")

ASK = """
import json, sys, seqserve
from seqserve.cli.printing import describe_machine
model = seqserve.load(sys.argv[1])
found = {"device": model.session.device, "reason": model.session.reason, **describe_machine()}
try:
    seqserve.load(sys.argv[1], device="cuda")
except seqserve.InputError as error:
    found["error"] = str(error)
print(json.dumps(found | model.classify(model.task.probes())))
"""


@needs_no_gpu
def test_cuda_is_refused_with_its_cause(text_bundle):
    with pytest.raises(InputError, match="CUDA cannot be used"):
        seqserve.load(text_bundle, device="cuda")
    assert seqserve.load(text_bundle).session.device == "cpu"


@needs_no_gpu
def test_the_gpu_package_runs_on_the_cpu_and_says_why(text_bundle, gpu_runtime):
    environment = os.environ | {"PYTHONPATH": str(gpu_runtime)}
    command = [sys.executable, "-c", ASK, text_bundle]
    found = json.loads(subprocess.check_output(command, env=environment))
    assert runtime.CUDA in found["providers"]
    assert found["device"] == "cpu"
    assert "CUDA" in found["reason"]
    assert found["reason"] in found["error"]
    assert "overwrite" in found["clash"]  # both packages are visible to that process
    model = seqserve.load(text_bundle)
    assert found["predictions"] == model.classify(model.task.probes())["predictions"]


@needs_gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_gpu_gives_the_answers_of_the_cpu(any_bundle, precision, tmp_path):
    shutil.copytree(any_bundle, tmp_path / "model")
    export_model(tmp_path / "model", cuda_int8=True)
    gpu = seqserve.load(tmp_path / "model", device="cuda", precision=precision)
    cpu = seqserve.load(tmp_path / "model", device="cpu", precision="fp32")
    assert gpu.session.device == "cuda"
    for rows in cpu.task.first_rows(cpu.task.probes()):
        actual = gpu.session.run(rows.inputs)
        for name, expected in cpu.session.run(rows.inputs).items():
            scale = max(1, np.abs(expected).max())
            np.testing.assert_allclose(actual[name], expected, atol=0.05 * scale)


def test_the_slower_int8_graph_is_taken_only_when_asked_for(text_bundle, tmp_path):
    shutil.copytree(text_bundle, tmp_path / "model")
    bundle = export_model(tmp_path / "model", cuda_int8=True)
    assert runtime.find_graph(bundle, "cuda", "auto").precision == "fp16"
    assert runtime.find_graph(bundle, "cuda", "int8").precision == "int8"
