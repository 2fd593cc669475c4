"""Prints the CUDA kernels of an `onnxruntime-gpu` install as JSON, with no GPU or CUDA at hand.

The provider library lists its kernels once it loads, and listing them never calls CUDA. So the
NVIDIA libraries that it links to are replaced by empty ones that define the same symbols.
"""

import ctypes
import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

NVIDIA = re.compile(r"lib(cu|nv)")


def inspect(library, *flags):
    return subprocess.run(["readelf", "-W", *flags, library], capture_output=True, text=True).stdout


def load_stand_ins(providers, folder):
    symbols = defaultdict(set)  # by library; NVIDIA names its symbol versions after the library
    for provider in providers:
        needed = filter(NVIDIA.match, re.findall(r"NEEDED.*\[(.+)\]", inspect(provider, "-d")))
        needed = list(needed)
        undefined = re.findall(
            r"GLOBAL +DEFAULT +UND (\w+)(?:@(\S+))?", inspect(provider, "--dyn-syms")
        )
        for name in needed:
            symbols[name] |= {symbol for symbol, version in undefined if version == name}
        symbols[needed[0]] |= {
            s for s, version in undefined if not version and s != "Provider_GetHost"
        }
    for name, wanted in symbols.items():
        source = folder / f"{name}.c"
        source.write_text("".join(f"long {symbol}(void) {{ return 0; }}\n" for symbol in wanted))
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver"]
        subprocess.run(["cc", *flags, source, "-o", folder / name], check=True)
        ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)


if __name__ == "__main__":
    install = Path(sys.argv[1])
    sys.path.insert(0, str(install))
    with tempfile.TemporaryDirectory() as scratch:
        capi = install / "onnxruntime" / "capi"
        load_stand_ins(
            [capi / f"libonnxruntime_providers_{x}.so" for x in ("cuda", "tensorrt")], Path(scratch)
        )
    from onnxruntime.capi import _pybind_state

    kernels = [
        [each.domain, each.op_name, each.version_range, each.type_constraints]
        for each in _pybind_state.get_all_opkernel_def()
        if each.provider == "CUDAExecutionProvider"
    ]
    print(json.dumps(kernels))
