"""Fails the image's build if `slim.sh` deleted or broke a library that the service loads.

It also leaves their bytecode, which the image has only for modules that are imported.
"""

import ctypes
import importlib
import pkgutil
from pathlib import Path

import adbc_driver_postgresql
import adbc_driver_sqlite.dbapi

import seqserve
from seqserve.runtime.session import kernel_library

SKIPPED = ("model_export", "sklearn", "ray_serve", "plot", "__main__", "libseqserve_kernels")
LOADED_ON_USE = (
    *("grpc.aio", "holidays", "httptools", "openpyxl", "pandas", "PIL.Image", "tokenizers"),
    *("pyarrow.acero", "pyarrow.csv", "pyarrow.json", "pyarrow.parquet", "uvloop"),
)


def import_tree(name: str) -> None:
    for module in pkgutil.iter_modules(getattr(importlib.import_module(name), "__path__", [])):
        if module.name not in SKIPPED:
            import_tree(f"{name}.{module.name}")


for name in LOADED_ON_USE:
    importlib.import_module(name)
import_tree(seqserve.__name__)
assert kernel_library(), "The native kernels did not load."
adbc_driver_sqlite.dbapi.connect().close()
ctypes.CDLL(str(next(Path(adbc_driver_postgresql.__file__).parent.glob("*.so"))))
