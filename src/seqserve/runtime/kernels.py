"""Finds the compiled operators, and says which instruction set they run on."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

from ..core.arrays import Array
from ..core.errors import InputError

LIBRARY = "libseqserve_kernels.so"


@cache
def _library() -> tuple[Path, ctypes.CDLL] | None:
    # An editable install keeps built files in a second folder.
    for folder in sys.modules["seqserve"].__path__:
        path = Path(folder, LIBRARY)
        try:
            library = ctypes.CDLL(str(path))
        except OSError:
            continue
        library.seqserve_supported_isas.restype = ctypes.c_char_p
        return path, library
    return None


def native_functions() -> ctypes.CDLL | None:
    """Gives the library itself, for the routines that run outside a graph."""
    found = _library()
    return found[1] if found else None


def call_native(name: str, *arrays: Array | None) -> bool:
    """Calls a routine that takes only dense arrays. False if the library did not load."""
    if library := native_functions():
        addresses = (None if each is None else each.ctypes.data for each in arrays)
        getattr(library, f"seqserve_{name}")(*map(ctypes.c_void_p, addresses))
    return library is not None


def supported_isas() -> list[str]:
    """The instruction sets that both this CPU and this build have, the fastest last."""
    found = _library()
    return found[1].seqserve_supported_isas().decode().split() if found else []


def active_isa() -> str:
    """The set that a model loaded now would use; "none" without the kernels."""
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
    """The library to register with ONNX Runtime, or None where it is absent or cannot load."""
    found = _library()
    active_isa()
    return found[0] if found else None
