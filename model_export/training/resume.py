"""Saves a run in progress, so that the same command picks it up again."""

import hashlib
import json
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from seqserve.core.console import progress
from seqserve.io.output_files import replacing

PREFIX = ".checkpoint-"

Groups = dict[str, dict[str, Tensor]]


def fingerprint(description: object, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(repr(description).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class ResumeFile:
    """One hidden file in `MODELS/NAME`. Another run has another fingerprint, and never finds it."""

    def __init__(self, folder: Path, run: str) -> None:
        self.path = folder / f"{PREFIX}{run}.safetensors"

    def save(self, groups: Groups, state: dict[str, Any]) -> None:
        tensors = {
            f"{group}/{name}": tensor.detach().cpu().contiguous()
            for group, named in groups.items()
            for name, tensor in named.items()
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as stream:
            stream.write(save(tensors, {"state": json.dumps(state)}))

    def load(self) -> tuple[Groups, dict[str, Any]] | None:
        if not self.path.exists():
            return None
        groups: Groups = {}
        try:
            with safe_open(self.path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    group, name = key.split("/", 1)
                    groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
                return groups, json.loads(file.metadata()["state"])
        except SafetensorError:
            progress.print(f"{self.path} is damaged, so training starts from the beginning.")
            return None


def clear_resume_files(folder: Path) -> None:
    for path in [*folder.glob(f"{PREFIX}*"), *folder.glob(".*.partial")]:
        path.unlink(missing_ok=True)


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that the update in hand can finish."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
