"""The schema of a bundle's `manifest.json`."""

from typing import Any, Literal

from ..core.record import Record

# In format 2 a graph takes raw values and gives the answer in the user's units. A format 1 graph
# holds the network alone, and `legacy` frames it.
FORMAT_VERSION = 2

Device = Literal["cpu", "cuda"]
Precision = Literal["int8", "fp32", "fp16"]
DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["auto", "int8", "fp32", "fp16"]


class GraphEntry(Record):
    device: Device
    precision: Precision
    file: str
    operators: tuple[str, ...] = ()  # ours; each also has a body of standard operators
    error: float | None = None  # largest difference from torch, relative to the output's scale
    scores: dict[str, Any] | None = None  # on the validation data

    @property
    def files(self) -> tuple[str, str]:
        return self.file, self.file.removesuffix(".onnx") + ".weights"


class Manifest(Record):
    format_version: Literal[1, 2] = 2
    created: str
    producer: str
    task: str  # such as "classifier" or "forecaster"
    kind: str  # a key of `kinds.KINDS`
    contract: dict[str, Any]  # that task's inputs, labels or channels, and scaling
    architecture: dict[str, Any]  # rebuilds the network for `weights.safetensors`
    graphs: tuple[GraphEntry, ...]
    precision: Precision  # the default on a CPU
    precision_reason: str
    checked_on: Literal["data", "probes"]
    example: Any  # one item that the model accepts
    training: dict[str, Any] | None = None
    source: dict[str, Any] | None = None  # the checkpoint it came from, with its revision
    held_because: str | None = None  # why it does not go live by itself, as export found
    checksums: dict[str, str]  # SHA-256 by file name

    @property
    def validation_scores(self) -> dict[str, Any] | None:
        """From before any refit, where the trainer kept them, or else the default graph's."""
        default = (each.scores for each in self.graphs if each.precision == self.precision)
        return (self.training or {}).get("validation") or next(default, None)
