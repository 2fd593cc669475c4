"""`seqserve serve`. Its flags are the fields of `Settings`."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from inspect import Parameter, Signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from seqserve.runtime.bundle import holds_bundle

from ..settings import EngineSettings, HttpSettings, Settings

PANELS = {EngineSettings: "Models and queues", HttpSettings: "Requests", Settings: "The server"}
HUB_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(@[\w./-]+)?")
M_ARENA_MAX = -8  # from glibc's malloc.h


def serve(**flags: Any) -> None:
    """Serve a folder of models over HTTP, or a checkpoint from the Hugging Face hub."""
    settings = Settings(**flags)
    hub_id = HUB_ID.fullmatch(settings.models.as_posix())
    if hub_id and not Path(hub_id[1]).exists():  # `models/typo` is no hub id
        settings = settings.model_copy(update={"models": import_to_cache(hub_id[0], hub_id[2])})
    share_heap()
    from .workers import Supervisor  # only now, so that --help and a wrong flag are quick

    with TemporaryDirectory(prefix="seqserve-", ignore_cleanup_errors=True) as folder:
        Supervisor(settings, Path(folder)).run()


def import_to_cache(hub_id: str, name: str) -> Path:
    """Imports a checkpoint unless the cache has it, and gives a folder with that one model.

    `seqserve import` runs in a process of its own, so the service never loads torch.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "seqserve")
    folder = cache / hub_id.replace("/", "--")
    if not holds_bundle(folder / name):
        print(f"{hub_id} is not a folder. Importing it from the hub to {folder}", file=sys.stderr)
        command = [sys.executable, "-m", "seqserve", "import", hub_id, "--out", str(folder / name)]
        if status := subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
            raise typer.Exit(status)  # it has said why
    return folder


def share_heap() -> None:
    """Lets any thread reuse the memory that another has freed. No thread may have started yet.

    glibc gives each thread a heap of its own, and each would keep the room of its largest table.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


def make_flag(name: str, field: FieldInfo) -> Parameter:
    kind = str | None if field.annotation == SecretStr | None else field.annotation
    declare = typer.Argument if field.is_required() else typer.Option
    panel = next(title for record, title in PANELS.items() if name in record.model_fields)
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[
            kind,
            declare(
                envvar=f"SEQSERVE_{name.upper()}",
                help=field.description,
                rich_help_panel=None if field.is_required() else panel,
            ),
        ],
    )


FLAGS = [make_flag(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = Signature(FLAGS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in FLAGS}
