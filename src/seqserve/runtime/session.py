"""ONNX Runtime sessions, on the device and at the precision that were asked for."""

import logging
import os
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import get_args

from ..core.arrays import Tensors
from ..core.errors import InputError
from . import kernels
from .bundle import Bundle
from .cuda import CUDA as CUDA
from .cuda import PROVIDER_OPTIONS, misplaced
from .manifest import Device, DeviceChoice, GraphEntry, Precision, PrecisionChoice
from .quota import cpu_quota

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at the import
import onnxruntime

RUNTIME_PACKAGES = ("onnxruntime", "onnxruntime-gpu")

log = logging.getLogger(__name__)


class DeviceError(InputError):
    """The device or the precision that was asked for cannot be had."""


class Session:
    """One graph, ready to run on the CPU."""

    device: Device = "cpu"
    batch_tokens: int | None = None  # padded tokens in a full run on a GPU, which `Model` measures

    def __init__(
        self,
        path: Path,
        precision: Precision,
        *,
        threads: int | None = None,
        use_kernels: bool = True,
    ) -> None:
        self.precision, self.threads = precision, threads
        self.reason = ""  # why `auto` chose this device
        options = session_options(threads)
        library = kernel_library() if use_kernels else None
        self.uses_kernels = library is not None
        if library:
            options.register_custom_ops_library(str(library))
        self._session = self._open(path, options)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def _open(
        self, path: Path, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def run(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._session.run(self._outputs, inputs), strict=True))


class CudaSession(Session):
    """Refuses to start unless the work really runs on the GPU. ONNX Runtime would only be slow.

    Our framing operators run on the host, so the inputs start there and the outputs end there.
    I/O binding would therefore save no copy, and it refuses inputs that have a default.
    """

    device = "cuda"

    def _open(
        self, path: Path, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        with redirect_stdout(sys.stderr):  # it prints its failures, which are not results
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        wanted = [(CUDA, PROVIDER_OPTIONS)]
        try:
            session = onnxruntime.InferenceSession(path, options, wanted, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise DeviceError(f"CUDA did not start ({error})") from error
        if CUDA not in session.get_providers():
            raise DeviceError(
                "ONNX Runtime could not load its CUDA provider, which needs an NVIDIA driver, "
                "CUDA 13 and cuDNN 9"
            )
        if nodes := misplaced(session.get_provider_graph_assignment_info()):
            kinds = sorted({node.op_type for node in nodes})
            raise DeviceError(f"ONNX Runtime placed {', '.join(kinds)} on the CPU")
        return session


def installed_runtimes() -> list[str]:
    """ONNX Runtime's packages overwrite each other's files, so more than one is a clash."""
    found = (each for name in RUNTIME_PACKAGES for each in distributions(name=name))
    return sorted({f"{each.name} {each.version}" for each in found})


def providers() -> list[str]:
    return list(onnxruntime.get_available_providers())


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


def available_cpus(root: Path = Path("/")) -> int:
    """The cores that this process may use. ONNX Runtime's own count ignores container quotas."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = cpu_quota(root)
    return cores if quota is None else max(1, min(cores, int(quota)))


def find_graph(bundle: Bundle, device: Device, precision: PrecisionChoice) -> GraphEntry:
    if precision == "auto":
        precision = bundle.manifest.precision if device == "cpu" else "fp16"
    graphs = [graph for graph in bundle.manifest.graphs if graph.device == device]
    for graph in graphs:
        if graph.precision == precision:
            bundle.verify(graph.files)
            return graph
    fix = " or ".join(graph.precision for graph in graphs)
    if (device, precision) == ("cuda", "int8"):
        fix += ", or add one with `seqserve export --cuda-int8`"
    raise DeviceError(f"{bundle.name} has no {precision} graph for {device}: choose {fix}")


def open_cuda(bundle: Bundle, precision: PrecisionChoice, threads: int | None) -> Session:
    if CUDA not in providers():
        installed = " and ".join(installed_runtimes())
        raise DeviceError(f"{installed} is installed, without CUDA; `make gpu` replaces it")
    graph = find_graph(bundle, "cuda", precision)
    return CudaSession(bundle.folder / graph.file, graph.precision, threads=threads)


def open_session(
    bundle: Bundle, device: DeviceChoice, precision: PrecisionChoice, threads: int | None
) -> Session:
    for given, choices in (
        (device, get_args(DeviceChoice)),
        (precision, get_args(PrecisionChoice)),
    ):
        if given not in choices:
            raise InputError(f"{given!r} is not one of: {', '.join(choices)}.")
    reason = f"{device} was asked for"
    if device != "cpu":
        try:
            session = open_cuda(bundle, precision, threads)
        except DeviceError as error:
            if device == "cuda" or precision == "fp16":
                raise DeviceError(f"CUDA cannot be used: {error}.") from error
            reason = str(error) if CUDA in providers() else "this ONNX Runtime has no CUDA"
        else:
            session.reason = reason if device == "cuda" else "a GPU is available"
            return session
    graph = find_graph(bundle, "cpu", precision)
    session = Session(bundle.folder / graph.file, graph.precision, threads=threads)
    session.reason = reason
    return session
