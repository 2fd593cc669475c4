"""No node of a variant's or an image model's CUDA graph would fall back to the CPU."""

import numpy as np
import pytest

from seqserve.model_export.blocks import EncoderConfig
from seqserve.model_export.graph.cuda import CudaGraph
from seqserve.model_export.models.images import ImageClassifier, ImageConfig
from seqserve.model_export.models.series import SeriesClassifier, SeriesConfig
from seqserve.runtime.plan import Rows
from tests.cuda.test_graphs import cuda_kernels, without_kernels  # noqa: F401
from tests.model_export.test_variants import SIZES, VARIANTS


@pytest.fixture
def falling_back(cuda_kernels, tmp_path):  # noqa: F811
    def check(network, **inputs):
        graph = CudaGraph("fp16")
        graph.add_network(network.emit, inputs)
        graph.save(path := tmp_path / "graph.onnx")
        return without_kernels(path, [Rows(inputs, 1, 1)], cuda_kernels)

    return check


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_behind_the_spectrogram_stem(name, falling_back):
    encoder = EncoderConfig(**SIZES | VARIANTS[name])
    config = SeriesConfig(channels=20, classes=2, stem="spectrogram", patch=4, encoder=encoder)
    values = np.ones((1, 41, 20), np.float32)
    assert not falling_back(SeriesClassifier(config), values=values, lengths=np.int32([41]))


def test_an_image_classifier(falling_back):
    sizes = {"grid": (2, 2), "patch": (4, 4), "mean": (1, 1, 1), "std": (1, 1, 1)}
    network = ImageClassifier(ImageConfig(encoder=EncoderConfig(), classes=2, **sizes))
    assert not falling_back(network, pixels=np.zeros((1, 8, 8, 3), np.uint8))
