"""`seqserve serve`. Its flags are the fields of `Settings`."""

from inspect import Parameter, Signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from pydantic import SecretStr
from pydantic.fields import FieldInfo

from ..settings import Settings


def serve(**flags: Any) -> None:
    """Serve a folder of models over HTTP."""
    settings = Settings(**flags)
    from .supervisor import Supervisor  # only now, so that --help and a wrong flag are quick

    with TemporaryDirectory(prefix="seqserve-", ignore_cleanup_errors=True) as folder:
        Supervisor(settings, Path(folder)).run()


def flag(name: str, field: FieldInfo) -> Parameter:
    kind = str | None if field.annotation == SecretStr | None else field.annotation
    declare = typer.Argument if field.is_required() else typer.Option
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=Parameter.empty if field.is_required() else field.default,
        annotation=Annotated[
            kind, declare(envvar=f"SEQSERVE_{name.upper()}", help=field.description)
        ],
    )


FLAGS = [flag(name, field) for name, field in Settings.model_fields.items()]
serve.__signature__ = Signature(FLAGS)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in FLAGS}
