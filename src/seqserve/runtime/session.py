"""ONNX Runtime sessions: the device, the precision, the threads, and a GPU's batch size."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import cache
from importlib.metadata import distributions
from pathlib import Path, PurePosixPath
from timeit import repeat
from typing import Any, get_args

from ..core.arrays import Tensors
from ..core.errors import InputError
from . import kernels
from .bundle import Bundle, Device, DeviceChoice, GraphEntry, Precision, PrecisionChoice
from .plan import Rows, Run, collate

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at the import
import onnxruntime

RUNTIME_PACKAGES = ("onnxruntime", "onnxruntime-gpu")

CUDA = "CUDAExecutionProvider"
FLASH_ATTENTION, EFFICIENT_ATTENTION, UNFUSED_ATTENTION = 1, 2, 16  # bits of `sdpa_kernel`
PROVIDER_OPTIONS = {
    # Left to choose, Hopper and later take cuDNN's attention, which plans again for each shape.
    "sdpa_kernel": str(FLASH_ATTENTION | EFFICIENT_ATTENTION | UNFUSED_ATTENTION),
    # TF32 keeps 10 bits of each factor, as fp16 does. Layers in fp32 are there to keep more.
    "use_tf32": "0",
    # Only format 1 graphs hold Conv nodes. The default times every algorithm on each new shape.
    "cudnn_conv_algo_search": "HEURISTIC",
}

# Arithmetic on shapes is meant to stay on the CPU. These never are.
HEAVY_OPERATORS = {
    *("Conv", "Gelu", "Gemm", "MatMul", "MatMulNBits", "MultiHeadAttention", "RotaryEmbedding"),
    *(f"{kind}LayerNormalization" for kind in ("", "Simplified", "Skip", "SkipSimplified")),
}
INLINED = "_inlfunc_"  # starts the name of a node that came from an operator's body

RUN_SECONDS = 0.010  # a run this short keeps no other request waiting for long
LAUNCH_SHARE = 0.25  # the most of a full run's time that may be its fixed cost
MAX_BATCH_TOKENS = 32_768  # a row has a token or more, and attention launches under 65,536 rows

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
        # Python's wrapper repeats the native checks, at 4% of a lone small classification.
        outputs = self._session._sess.run(self._outputs, inputs, None)
        return dict(zip(self._outputs, outputs, strict=True))


class CudaSession(Session):
    """One graph on the GPU. It refuses to start where ONNX Runtime would fall back to the CPU.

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
        if nodes := find_misplaced(session.get_provider_graph_assignment_info()):
            kinds = sorted({node.op_type for node in nodes})
            raise DeviceError(f"ONNX Runtime placed {', '.join(kinds)} on the CPU")
        return session


def installed_runtimes() -> list[str]:
    """Lists ONNX Runtime's packages. They overwrite each other, so more than one is a clash."""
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
    """Counts the cores that this process may use. ONNX Runtime ignores container quotas."""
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


def find_misplaced(assignment: Iterable[Any]) -> list[Any]:
    """Lists the network's heavy nodes that are not on the GPU. Framing belongs on the host."""
    return [
        node
        for part in assignment
        if part.ep_name != CUDA
        for node in part.get_nodes()
        if node.op_type in HEAVY_OPERATORS and not node.name.startswith(INLINED)
    ]


def measure_budget(run: Run, samples: Sequence[Rows]) -> int:
    """Finds the padded tokens of a full run, by timing ever more copies of the middle sample."""
    sample = sorted(samples, key=lambda rows: rows.tokens)[len(samples) // 2]

    def seconds(copies: int) -> float:
        batch = collate([sample] * copies)
        # The first run at a size also loads kernels and grows the memory arena.
        return min(repeat(lambda: run(batch), number=1, repeat=3))

    return choose_budget(seconds, sample.tokens)


def choose_budget(seconds: Callable[[int], float], tokens: int) -> int:
    """Chooses a budget in tokens, given the time for so many copies of a sample that has `tokens`.

    A small run costs a GPU the same whatever its size, since launching kernels is all of it. The
    batch doubles until that cost is a small share, and further while the run stays short.
    """
    allowed = max(RUN_SECONDS, seconds(1) / LAUNCH_SHARE)
    copies = 1
    while 2 * copies * tokens <= MAX_BATCH_TOKENS and seconds(2 * copies) <= allowed:
        copies *= 2
    return copies * tokens


def cpu_quota(root: Path = Path("/")) -> float | None:
    """Reads the cores that Linux's control groups allow this process, or None for no quota."""
    quotas = (read_group_quota(folder) for folder in list_cpu_groups(root))
    return min((quota for quota in quotas if quota is not None), default=None)


def list_cpu_groups(root: Path) -> Iterator[Path]:
    """Lists the folders of this process's group and its visible ancestors, in cgroup v1 and v2."""
    own: dict[str, PurePosixPath] = {}  # by the type of file system
    for line in read_if_any(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            own["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            own["cgroup"] = PurePosixPath(path)

    for line in read_if_any(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        top, mount_point = mount.split(" ")[3:5]  # a container mounts only its own subtree
        kind, *_, options = source.split(" ")
        if kind not in own or (kind == "cgroup" and "cpu" not in options.split(",")):
            continue
        below = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
        for group in (below, *below.parents):
            yield root / mount_point.lstrip("/") / group


def read_group_quota(folder: Path) -> float | None:
    """Reads one group's quota, in cores."""
    # v2 writes "quota period" in one file, with "max" for none. v1 has two files, and -1.
    v2 = read_if_any(folder / "cpu.max")
    v1 = f"{read_if_any(folder / 'cpu.cfs_quota_us')} {read_if_any(folder / 'cpu.cfs_period_us')}"
    match (v2 or v1).split():
        case [quota, period] if quota.isdigit():
            return int(quota) / int(period)
    return None


def read_if_any(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
