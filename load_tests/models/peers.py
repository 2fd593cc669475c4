"""Every way in which PyTorch, stock ONNX Runtime and OpenVINO might run a workload fastest."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from seqserve.core.arrays import Array, Tensors
from seqserve.runtime.session import onnxruntime  # type: ignore[attr-defined]  # with its telemetry off

from .stock_export import Parts, write_stock
from .workloads import Classifier

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # no telemetry; read at the import

LONGEST_MATRIX = 2048  # beyond it, forms that store every score of a head are far the slower
Run = Callable[[Tensors], Array]


@dataclass(frozen=True)
class Split:
    """A batch cut into pieces, each trimmed to its longest row. Cutting is not timed."""

    name: str
    order: Array
    pieces: list[Tensors]  # with `lengths` only where a mask is needed

    @property
    def masked(self) -> bool:
        return "lengths" in self.pieces[0]


@dataclass(frozen=True)
class Recipe:
    peer: str
    name: str
    run: Run
    split: Split

    def __call__(self) -> list[Array]:
        return [self.run(piece) for piece in self.split.pieces]

    def logits(self) -> Array:
        """In the order of the whole batch."""
        outputs = [self.run(piece).copy() for piece in self.split.pieces]
        return np.asarray(np.concatenate(outputs)[np.argsort(self.split.order)])


def splits(inputs: Tensors) -> list[Split]:
    lengths = inputs["lengths"]
    order, ragged = np.argsort(lengths, kind="stable"), len(set(lengths)) > 1
    found = []
    for size in sorted({min(size, len(lengths)) for size in (1, 4, 8, len(lengths))}):
        pieces = []
        for rows in np.split(order, range(size, len(order), size)):
            pieces.append({"values": inputs["values"][rows, : lengths[rows].max()].copy()})
            if ragged and size > 1:
                pieces[-1]["lengths"] = lengths[rows]
        name = {1: "one by one", len(lengths): "whole batch"}.get(size)
        found.append(Split(name or f"{'sorted ' * ragged}batches of {size}", order, pieces))
    return found


def pytorch(network: Classifier, ways: list[Split], folder: Path) -> Iterator[Recipe]:
    torch.set_num_threads(1)

    @torch.inference_mode()
    def run(piece: Tensors) -> Array:
        return np.asarray(network(*map(torch.from_numpy, piece.values())).numpy())

    for split in ways:
        yield Recipe("PyTorch", "eager fp32", run, split)


def stock_runtime(network: Classifier, ways: list[Split], folder: Path) -> Iterator[Recipe]:
    parts = Parts(network.stem, network.encoder, network.head, network.pooling)
    long = ways[0].pieces[-1]["values"].shape[1] > LONGEST_MATRIX
    for masked in sorted({split.masked for split in ways}):
        for name, path in write_stock(parts, folder, masked=masked).items():
            if long and not name.startswith("MultiHeadAttention"):
                continue
            for gelu in ("", ", approximate GELU")[: 1 + ("INT8" in name)]:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = 1
                approximate = str(int(bool(gelu)))
                options.add_session_config_entry(
                    "optimization.enable_gelu_approximation", approximate
                )
                run = partial(run_session, onnxruntime.InferenceSession(path, options))
                for split in ways:
                    if split.masked == masked:
                        yield Recipe("ONNX Runtime", name + gelu, run, split)


def run_session(session: Any, piece: Tensors) -> Array:
    logits: Array = session.run(["logits"], piece)[0]
    return logits


def openvino(network: Classifier, ways: list[Split], folder: Path) -> Iterator[Recipe]:
    import openvino

    core = openvino.Core()
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")

    @cache
    def compiled(path: Path, floats: str, shape: tuple[int, ...] | None) -> Run:
        model = core.read_model(path)
        if shape:
            model.reshape({"values": list(shape)})
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": floats}
        settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        request = core.compile_model(model, "CPU", settings).create_infer_request()

        def run(piece: Tensors) -> Array:
            request.infer(piece, share_inputs=True, share_outputs=True)
            logits: Array = request.get_output_tensor().data
            return logits

        return run

    for split in ways:
        shapes = {piece["values"].shape for piece in split.pieces}
        fixed = shapes.pop() if len(shapes) == 1 and not split.masked else None  # runs faster
        for precision, path in write_openvino(network, split, folder).items():
            for floats in ("f32", "bf16")[: 1 + has_bf16]:
                name = precision if floats == "f32" else f"{precision} with bf16"
                yield Recipe("OpenVINO", name, compiled(path, floats, fixed), split)


def write_openvino(network: Classifier, split: Split, folder: Path) -> dict[str, Path]:
    """Converted from PyTorch, which keeps attention whole, and quantized by NNCF."""
    import openvino

    masked = "-masked" * split.masked
    fp32, int8 = (folder / f"openvino-{each}{masked}.xml" for each in ("fp32", "int8"))
    if not int8.exists():
        import nncf

        nncf.set_log_level(logging.ERROR)
        example = {name: torch.from_numpy(array) for name, array in split.pieces[-1].items()}
        shapes = {"values": [-1, -1, network.stem.in_features], "lengths": [-1]}
        with warnings.catch_warnings(action="ignore"), redirect_stdout(None):
            model = openvino.convert_model(
                network, example_input=example, input={name: shapes[name] for name in example}
            )
            openvino.save_model(model, fp32, compress_to_fp16=False)
            samples = [
                piece | {"values": piece["values"][:, :LONGEST_MATRIX]}
                for piece in split.pieces[-2:]
            ]
            model = nncf.quantize(
                model,
                nncf.Dataset(samples),
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=len(samples),
                # These two only raise accuracy, and smoothing adds work.
                advanced_parameters=nncf.AdvancedQuantizationParameters(
                    disable_bias_correction=True, smooth_quant_alpha=-1
                ),
            )
        openvino.save_model(model, int8, compress_to_fp16=False)
    return {"fp32": fp32, "INT8": int8}


def installed() -> list[Callable[[Classifier, list[Split], Path], Iterator[Recipe]]]:
    """OpenVINO comes with the `bench` dependency group."""
    peers = [pytorch, stock_runtime]
    return [*peers, openvino] if find_spec("openvino") and find_spec("nncf") else [*peers]
