"""This machine: its name, its arithmetic limits, and holding peers to the kernels' set."""

import ctypes
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path

from seqserve.runtime import kernels

PEAK_ROUNDS = 50_000  # a millisecond or less, so that some try is not interrupted


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def peak(*, int8: bool) -> float:
    """The multiply-adds a second that one core does on registers alone, on the active set."""
    run = ctypes.CDLL(str(kernels.library_path())).seqserve_peak
    run.restype, run.argtypes = ctypes.c_double, [ctypes.c_size_t, ctypes.c_bool, ctypes.c_size_t]
    isa = kernels.supported_isas().index(kernels.active_isa())
    rates = []
    for _ in range(200):
        start = time.perf_counter()
        rates.append(run(isa, int8, PEAK_ROUNDS) / (time.perf_counter() - start))
    return float(max(rates))


def hold_peers() -> str:
    """Holds the peers to AVX2 where the kernels are, and says how they will run.

    Call it before importing any of them.
    """
    if kernels.active_isa() == kernels.supported_isas()[-1]:
        return "everything uses the CPU's best instructions"
    if kernels.active_isa() != "avx2":
        return "only the kernels are held back"
    os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2")
    os.environ.update(MKL_ENABLE_INSTRUCTIONS="AVX2")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("hide_avx512.c"), Path(folder, "hide.so")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        if ctypes.CDLL(str(library)).hide_avx512():
            return "every peer is held to AVX2"
    return "PyTorch and OpenVINO are held to AVX2, but ONNX Runtime cannot be on this machine"
