"""Finds the compiled operators, and says which instruction set they run on."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError

LIBRARY = "libseqserve_kernels.so"


@cache
def load_library() -> ctypes.CDLL | None:
    # An editable install keeps built files in a second folder.
    for folder in sys.modules["seqserve"].__path__:
        with suppress(OSError):
            library = ctypes.CDLL(str(Path(folder, LIBRARY)))
            library.seqserve_supported_isas.restype = ctypes.c_char_p
            return library
    return None


def call_native(name: str, *arguments: Array | int | None) -> int:
    """Calls a routine outside any graph, with counts and dense arrays. The library must load."""
    words = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
    return int(getattr(load_library(), f"seqserve_{name}")(*map(ctypes.c_void_p, words)))


def supported_isas() -> list[str]:
    """Lists the instruction sets that both this CPU and this build have, the fastest last."""
    library = load_library()
    return library.seqserve_supported_isas().decode().split() if library else []


def active_isa() -> str:
    """Names the set that a model loaded now would use; "none" without the kernels."""
    supported = supported_isas()
    if not supported:
        return "none"
    wanted = os.environ.get("SEQSERVE_ISA", "").strip().lower() or supported[-1]
    if wanted not in supported:
        raise InputError(
            f"SEQSERVE_ISA={wanted!r} is not supported on this CPU. "
            f"Unset it, or choose one of: {', '.join(supported)}."
        )
    return wanted


def library_path() -> Path | None:
    """Finds the library to register with ONNX Runtime, or None where it cannot load."""
    library = load_library()
    active_isa()  # refuses a bad SEQSERVE_ISA before ONNX Runtime meets it
    return Path(library._name) if library else None
