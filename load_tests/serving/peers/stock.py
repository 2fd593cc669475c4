"""The model and the settings that every peer shares."""

import os
from typing import Any

import msgspec
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

VARIABLE = "PEER_SETUP"
QUANTILES = ("0.1", "0.5", "0.9")

Sequences = list[Any]  # lists of numbers to classify, or dated items to forecast
Reply = dict[str, Any]


class Setup(msgspec.Struct):
    route: str
    graph: str
    piece: int  # the batch size at which the graph is fastest
    constants: dict[str, tuple[str, Any]]  # the graph's other inputs: a type, and one row
    names: list[str]  # along axis 1 of its output: the labels, or the quantile levels
    kernels: str | None = None  # the path of seqserve's operators, for a peer that is lent them
    port: int = 0
    workers: int = 1
    batch: int = 1  # the most requests that run together
    fronts: int = 1  # LitServe's HTTP processes

    @staticmethod
    def from_environment() -> "Setup":
        """Unlike a command line, it reaches the workers that a peer spawns."""
        return msgspec.json.decode(os.environ[VARIABLE], type=Setup)


class StockModel:
    """Written for the benchmark's requests alone: equal lengths, no gaps, and monthly dates."""

    def __init__(self, setup: Setup) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
        if setup.kernels:
            options.register_custom_ops_library(setup.kernels)
        self._session = onnxruntime.InferenceSession(setup.graph, options)
        self._setup = setup
        self._constants = {
            name: np.array([row] * setup.piece, kind)
            for name, (kind, row) in setup.constants.items()
        }

    def answer(self, requests: list[Sequences]) -> list[Reply]:
        items = [item for items in requests for item in items]
        if self._setup.route == "/classify":
            field, answers = "predictions", iter(self._predictions(items))
        else:
            field, answers = "forecasts", iter(self._forecasts(items))
        return [
            {"model": "peer", "version": "1", field: [next(answers) for _ in items]}
            for items in requests
        ]

    def _run(self, output: str, series: list[list[float]]) -> Any:
        _, steps = self._setup.constants["lengths"]  # a forecaster reads only the newest
        values, pieces = np.array([each[-steps:] for each in series])[:, :, None], []
        for start in range(0, len(values), self._setup.piece):
            piece = values[start : start + self._setup.piece]
            others = {name: rows[: len(piece)] for name, rows in self._constants.items()}
            pieces += self._session.run([output], {"values": piece, **others})
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _predictions(self, items: Sequences) -> list[Reply]:
        labels = self._setup.names
        return [
            {
                "label": labels[chances.index(max(chances))],
                "confidence": max(chances),
                "probabilities": dict(zip(labels, chances, strict=True)),
            }
            for chances in self._run("probabilities", items).tolist()
        ]

    def _forecasts(self, items: Sequences) -> list[Reply]:
        levels = [self._setup.names.index(level) for level in QUANTILES]
        bands = self._run("quantiles", [item["values"] for item in items])[..., 0][:, levels]
        months = np.array([item["timestamps"] for item in items], "M8[D]").astype("M8[M]")
        coming = months[:, -1:] + np.diff(months)[:, -1:] * np.arange(1, bands.shape[2] + 1)
        dates = coming.astype("M8[D]").astype(str).tolist()
        return [
            {
                "id": item["id"],
                "point": band[1],
                "quantiles": dict(zip(QUANTILES, band, strict=True)),
                "timestamps": labels,
            }
            for item, band, labels in zip(items, bands.tolist(), dates, strict=True)
        ]
