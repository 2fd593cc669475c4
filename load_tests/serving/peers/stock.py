"""The model and the settings that every peer shares."""

import os
from typing import Any

import msgspec
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

LABELS = ("sine", "square")
VARIABLE = "PEER_SETUP"

Sequences = list[list[float]]
Reply = dict[str, Any]


class Setup(msgspec.Struct):
    graph: str
    piece: int  # the batch size at which the graph is fastest
    port: int = 0
    workers: int = 1
    batch: int = 1  # the most requests that run together
    fronts: int = 1  # LitServe's HTTP processes

    @staticmethod
    def from_environment() -> "Setup":
        """Unlike a command line, it reaches the workers that a peer spawns."""
        return msgspec.json.decode(os.environ[VARIABLE], type=Setup)


class StockModel:
    def __init__(self, setup: Setup) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
        self._session = onnxruntime.InferenceSession(setup.graph, options)
        self._piece = setup.piece

    def answer(self, requests: list[Sequences]) -> list[Reply]:
        values = np.array([item for items in requests for item in items], np.float32)[:, :, None]
        pieces = [
            self._session.run(["logits"], {"values": values[start : start + self._piece]})[0]
            for start in range(0, len(values), self._piece)
        ]
        odds = np.exp(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
        rows = iter((odds / odds.sum(1, keepdims=True)).tolist())
        return [
            {"model": "waves", "version": "1", "predictions": [describe(next(rows)) for _ in items]}
            for items in requests
        ]


def describe(chances: list[float]) -> dict[str, Any]:
    best = max(chances)
    by_label = dict(zip(LABELS, chances, strict=True))
    return {
        "label": LABELS[chances.index(best)],
        "confidence": best,
        "probabilities": by_label,
    }
