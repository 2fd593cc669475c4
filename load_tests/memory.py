"""Measures a graph's memory in a process of its own, on Linux."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from seqserve.core.arrays import Tensors
from seqserve.runtime.session import Session


def memory_above_idle(graph: Path, inputs: Tensors, *, kernels: bool = True) -> float:
    """The MB that loading the graph and running it once add to a process at its peak."""
    saved = graph.with_name("inputs.npz")
    np.savez(saved, allow_pickle=False, **inputs)
    mode = "kernels" if kernels else "bodies"
    return float(subprocess.check_output([sys.executable, "-P", __file__, graph, saved, mode]))


def status_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    idle = status_mb("VmRSS")
    session = Session(Path(sys.argv[1]), "int8", threads=1, use_kernels=sys.argv[3] == "kernels")
    session.run(dict(np.load(sys.argv[2])))
    print(status_mb("VmHWM") - idle)
