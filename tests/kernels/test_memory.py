"""Weights are mapped, not copied, and memory grows no faster than the input."""

import sys

import pytest

from load_tests.memory import memory_above_idle
from load_tests.models.workloads import Classifier, Workload, long
from seqserve.model_export.blocks import EncoderConfig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measure(workload, folder):
    return memory_above_idle(Classifier(workload).export(folder / "model.onnx"), workload.inputs())


def test_weights_are_in_memory_once(tmp_path):
    config = EncoderConfig(width=768, heads=12, ff_width=3072, layers=4)
    used = measure(workload := Workload(config, (8,)), tmp_path)
    stored = (tmp_path / "model.weights").stat().st_size / 2**20
    assert 0.9 * stored < used < stored + 25
    # Without the kernels, ONNX Runtime also holds them transposed and reshaped while it loads.
    unpacked = memory_above_idle(tmp_path / "model.onnx", workload.inputs(), kernels=False)
    assert unpacked < 3.4 * stored


def test_attention_keeps_no_matrix_of_scores(tmp_path):
    assert measure(long(8192), tmp_path) < 50  # one head's scores would take 256 MB
