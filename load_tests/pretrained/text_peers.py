"""Text models in stock ONNX Runtime, OpenVINO and CTranslate2, in their fastest forms."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from seqserve.core.arrays import Array, Tensors
from seqserve.kinds import open_task
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.models.text import TextClassifier
from seqserve.runtime.bundle import open_bundle
from seqserve.runtime.plan import Rows, stack

from ..models.peers import onnxruntime  # type: ignore[attr-defined]  # turns all telemetry off
from ..models.stock_export import FLOAT, StockGraph

Run = Callable[[Tensors], Array]

AUTO_MODELS: dict[str, Any] = {
    "classifier": AutoModelForSequenceClassification,
    "tagger": AutoModelForTokenClassification,
    "embedder": AutoModel,
}
FUSED_FORMS = ("Attention", "MultiHeadAttention")
CALIBRATION_SENTENCES = 32


def read_sentences(bundle: Path, items: Sequence[object]) -> list[Rows]:
    return open_task(open_bundle(bundle)).first_rows(items)


def padded(sentences: Sequence[Array] | Array) -> Tensors:
    lengths = np.array([len(each) for each in sentences], np.int32)
    return {"ids": stack([each[None] for each in sentences]), "lengths": lengths}


class Reference(nn.Module):
    """The model of `transformers`, with our inputs."""

    def __init__(self, source: str, bundle: Path) -> None:
        super().__init__()
        self.model = AUTO_MODELS[open_bundle(bundle).manifest.task].from_pretrained(source)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        found = self.model(ids, mask.long())
        if "logits" in found:
            return cast(Tensor, found.logits)
        # An embedder: the direction of its tokens' mean.
        return nn.functional.normalize((found.last_hidden_state * mask[..., None]).sum(1))


class Trained(nn.Module):
    """One of our own classifiers, whose weights `transformers` does not have. It has no pairs."""

    def __init__(self, bundle: Path) -> None:
        super().__init__()
        self.network = cast(TextClassifier, load_network(open_bundle(bundle)))

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        features = self.network.features({"ids": ids, "lengths": lengths, "types": 0 * ids})
        return cast(Tensor, self.network.head(features))


@contextmanager
def quietly() -> Iterator[None]:
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
        yield
    logging.disable(logging.NOTSET)


def samples(bundle: Path, items: Sequence[object]) -> list[Array]:
    return [rows.inputs["ids"][0] for rows in read_sentences(bundle, items[:CALIBRATION_SENTENCES])]


def example(sentences: Sequence[Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(each) for name, each in padded(sentences[:3]).items()}


def convert_openvino(reference: nn.Module, sentences: Sequence[Array], folder: Path) -> None:
    import nncf
    import openvino

    with quietly():
        shapes = {"ids": [-1, -1], "lengths": [-1]}
        model = openvino.convert_model(reference, example_input=example(sentences), input=shapes)
        openvino.save_model(model, folder / "openvino-fp32.xml", compress_to_fp16=False)
        data = nncf.Dataset([padded([each]) for each in sentences])
        model = nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER)
        openvino.save_model(model, folder / "openvino-INT8.xml", compress_to_fp16=False)


def convert(source: str, bundle: Path, sentences: Sequence[Array], folder: Path) -> None:
    """Writes the files of ONNX Runtime and OpenVINO, and for DistilBERT its other forms."""
    reference = Reference(source, bundle).eval()
    with quietly():
        exported = folder / "fp32.onnx"
        axes = {"ids": {0: "batch", 1: "tokens"}, "lengths": {0: "batch"}}
        torch.onnx.export(reference, (), exported, kwargs=example(sentences), dynamic_shapes=axes)
        optimize_model(str(exported), "bert", opt_level=0).save_model_to_file(str(exported))
        quantize(exported, folder / "usual.onnx")
        if reference.model.config.model_type == "distilbert":
            convert_distilbert(source, bundle, folder)
    convert_openvino(reference, sentences, folder)


def convert_distilbert(source: str, bundle: Path, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    write_fused_forms(bundle, folder)
    converted = str(folder / "ctranslate2")
    TransformersConverter(source).convert(converted, quantization="int8", force=True)


def write_fused_forms(bundle: Path, folder: Path) -> None:
    network = cast(TextClassifier, load_network(open_bundle(bundle)))
    for form in FUSED_FORMS:
        onnx.save(fused_by_hand(network, form), folder / "fp32.onnx")
        quantize(folder / "fp32.onnx", folder / f"{form}.onnx")


def quantize(fp32: Path, int8: Path) -> None:
    options = {"DefaultTensorType": FLOAT}
    quantize_dynamic(fp32, int8, weight_type=QuantType.QInt8, extra_options=options)


def fused_by_hand(network: TextClassifier, form: Any) -> onnx.ModelProto:
    """Writes DistilBERT or a classifier on MiniLM with ONNX Runtime's own fused operators."""
    graph = StockGraph(form, masked=True)
    words = network.words if network.types is None else network.words + network.types[0]
    ids = graph.input("ids", np.int32, ["batch", "tokens"])
    x = graph.encode(network.encoder, graph.embedding(words, ids))
    if network.pooler:
        x = graph.linear(network.pooler, x[:, 0], activation="relu")
    else:
        assert graph.lengths
        x = graph.pool(x, graph.lengths, "mean").op("LpNormalization")
    return graph.finish(graph.linear(network.head, x))


def stock_runtime(path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda batch: session.run(None, batch)[0]


def openvino_recipes(folder: Path) -> Iterator[tuple[str, str, Run]]:
    import openvino

    core = openvino.Core()
    forms = [("INT8", "f32")]
    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        forms += [("INT8", "bf16"), ("fp32", "bf16")]
    for weights, floats in forms:
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": floats}
        model = core.compile_model(folder / f"openvino-{weights}.xml", "CPU", settings)

        def run(batch: Tensors, request: Any = model.create_infer_request()) -> Array:  # noqa: B008
            return cast(Array, request.infer(batch, share_inputs=True)[0])

        yield "OpenVINO", f"{weights} with {floats}", run


def ctranslate(bundle: Path, folder: Path) -> Run:
    """It converts only the encoder, so the two small layers after it run in NumPy."""
    import ctranslate2

    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=1)
    weights = load_network(open_bundle(bundle)).state_dict()
    pooler, head = (
        [weights[f"{layer}.{part}"].numpy() for part in ("weight", "bias")]
        for layer in ("pooler", "head")
    )

    def run(batch: Tensors) -> Array:
        ids, lengths = map(ctranslate2.StorageView.from_array, batch.values())
        first = np.array(encoder.forward_batch(ids, lengths).last_hidden_state)[:, 0]
        return cast(Array, np.maximum(first @ pooler[0].T + pooler[1], 0) @ head[0].T + head[1])

    return run


def recipes(bundle: Path, folder: Path) -> Iterator[tuple[str, str, Run]]:
    """Yields the peer, name and function of each recipe whose files were prepared."""
    forms = {"usual": "exported, optimized and quantized"}
    for file, name in (forms | {form: f"INT8 with {form}" for form in FUSED_FORMS}).items():
        if (path := folder / f"{file}.onnx").exists():
            yield "ONNX Runtime", name, stock_runtime(path)
    yield from openvino_recipes(folder)
    if (folder / "ctranslate2").exists():
        yield "CTranslate2", "INT8", ctranslate(bundle, folder / "ctranslate2")
