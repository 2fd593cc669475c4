"""ONNX Runtime sessions, on the device and at the precision that were asked for."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import Literal

from . import kernels
from .arrays import Tensors
from .bundle import Bundle
from .errors import InputError
from .manifest import Device, GraphEntry, Precision

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at the import
import onnxruntime

DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["auto", "int8", "fp32", "fp16"]

log = logging.getLogger(__name__)


class Session:
    """One graph, ready to run."""

    def __init__(
        self,
        path: Path,
        precision: Precision,
        *,
        threads: int | None = None,
        use_kernels: bool = True,
    ) -> None:
        self.device: Device = "cpu"
        self.precision = precision
        self.reason = ""  # why `auto` chose this device and precision
        options = session_options(threads)
        library = kernel_library() if use_kernels else None
        self.uses_kernels = library is not None
        if library:
            options.register_custom_ops_library(str(library))
        self._adopt(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]))

    def _adopt(self, session: onnxruntime.InferenceSession) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


def session_options(threads: int | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or available_cpus()
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it keeps a plan for every input shape ever seen
    # Threads spin between the operators of one run, but not between runs: an event loop needs them.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


@cache
def kernel_library() -> Path | None:
    path = kernels.library_path()
    if path is None:
        log.warning("The native kernels did not load, so models run on the slower portable graph.")
    return path


def available_cpus(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may use. ONNX Runtime's own count ignores container quotas."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    if quota_file.exists():
        quota, period = quota_file.read_text().split()
        if quota != "max":
            return max(1, min(cores, int(quota) // int(period)))
    return cores


def find_graph(bundle: Bundle, device: Device, precision: PrecisionChoice) -> GraphEntry:
    if precision == "auto":
        precision = bundle.manifest.precision if device == "cpu" else "fp16"
    graphs = [graph for graph in bundle.manifest.graphs if graph.device == device]
    for graph in graphs:
        if graph.precision == precision:
            bundle.verify(graph.files)
            return graph
    known = " or ".join(graph.precision for graph in graphs)
    raise InputError(f"{bundle.name} has no {precision} graph for {device}. Choose {known}.")


def open_session(
    bundle: Bundle, device: DeviceChoice, precision: PrecisionChoice, threads: int | None
) -> Session:
    graph = find_graph(bundle, "cpu", precision)
    return Session(bundle.folder / graph.file, graph.precision, threads=threads)
