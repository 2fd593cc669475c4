"""Arguments that several commands share, and flags made from the fields of records."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from inspect import Parameter, get_annotations, signature
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer import Argument, Option

from ..core.errors import InputError
from ..core.record import SomeRecord, validate_record
from ..io.arguments import spool_pipe

# The groups of flags in `--help`, in the order that it shows them after the general ones.
FORECAST_PANEL = "For forecasters"
ENCODER_PANEL = "For classifiers and regressors"
ANOMALY_PANEL = "For anomalies"
TRAINING_PANEL = "Training"
READING_PANEL = "Reading the file"
PANELS = (None, FORECAST_PANEL, ENCODER_PANEL, ANOMALY_PANEL, TRAINING_PANEL, READING_PANEL)

# A flag goes with the package that declares its field, unless it is named here.
PACKAGE_PANELS = {
    "forecaster": FORECAST_PANEL,
    "encoder": ENCODER_PANEL,
    "anomalies": ANOMALY_PANEL,
    "model_export": TRAINING_PANEL,
    "io": READING_PANEL,
}
FIELD_PANELS = {
    **dict.fromkeys(("target", "future", "static", "future_file"), FORECAST_PANEL),
    **dict.fromkeys(("label", "text", "pair", "window", "segments", "sample_rate"), ENCODER_PANEL),
}

ModelPath = Annotated[Path, Argument(metavar="MODELS/NAME")]
FILE_HELP = "A file, a folder, or - for standard input."
File = Annotated[Path, Argument(metavar="FILE", callback=spool_pipe, help=FILE_HELP)]

Given = dict[str, Any]  # the flags that were used, by the names of their fields


class Flags:
    """Annotates a parameter, to give its command a flag for each field of these records.

    The parameter gets the record, or if its type is `Given`, the values that are not defaults.
    """

    def __init__(
        self,
        *records: type[BaseModel],
        only: tuple[str, ...] | None = None,
        without: tuple[str, ...] = (),
        shared: Mapping[str, str] | None = None,
    ) -> None:
        self.shared = shared or {}  # the help of flags that several records use differently
        self.panels = {
            name: choose_panel(each, name) for each in records for name in each.model_fields
        }
        self.fields = {
            name: field
            for record in records
            for name, field in record.model_fields.items()
            if name not in without and (only is None or name in only)
        }

    def parameters(self) -> Iterator[Parameter]:
        for name, field in self.fields.items():
            kind, names = flag_type(field.annotation), flag_name(name, field)
            if kind is bool and field.default:
                names += f"/--no-{names[2:]}"
            metavar = flag_settings(field).get("metavar")
            text = self.shared.get(name, field.description)
            panel = None if name in self.shared else self.panels[name]
            flag = Option(names, metavar=metavar, help=text, rich_help_panel=panel)
            default = Parameter.empty if field.is_required() else flag_default(field)
            yield Parameter(
                name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag]
            )

    def collect(self, arguments: dict[str, Any]) -> Given:
        """Takes this group's values out of a command's arguments."""
        values = {name: arguments.pop(name) for name in self.fields}
        return {n: value for n, value in values.items() if value != flag_default(self.fields[n])}

    def make_record(
        self, record: type[SomeRecord], given: Mapping[str, Any], why: str
    ) -> SomeRecord:
        """Makes one of this group's records. `why` begins the refusal of another's flag."""
        if others := [n for n in given if n not in record.model_fields]:
            names = ", ".join(flag_name(name, self.fields[name]) for name in others)
            raise InputError(f"{why} Leave out {names}.")
        return validate_record(record, given)


def choose_panel(record: type[BaseModel], name: str) -> str | None:
    """Chooses the group in `--help` for the flag of one of a record's fields."""
    declaring = next(each for each in record.__mro__ if name in get_annotations(each))
    return FIELD_PANELS.get(name) or PACKAGE_PANELS.get(declaring.__module__.split(".")[1])


def rank_panel(parameter: Parameter) -> int:
    _, declared = get_args(parameter.annotation)
    return PANELS.index(declared.rich_help_panel)


def flag_settings(field: FieldInfo) -> dict[str, Any]:
    return dict(field.json_schema_extra) if isinstance(field.json_schema_extra, dict) else {}


def flag_name(name: str, field: FieldInfo) -> str:
    return str(flag_settings(field).get("flag", f"--{name.replace('_', '-')}"))


def flag_default(field: FieldInfo) -> Any:
    return None if field.default == () else field.default


def flag_type(annotation: Any) -> Any:
    """Strips a field's type of the constraints that the record checks. A sequence repeats."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return flag_type(arguments[0])
    if origin in (Union, UnionType):
        return flag_type(next(each for each in arguments if each is not NoneType))
    if origin in (list, tuple):
        return list[flag_type(arguments[0])]  # type: ignore[misc]
    return annotation


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each parameter that is annotated with `Flags` into its flags."""
    groups: dict[str, tuple[Any, Flags]] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        kind, *marks = get_args(parameter.annotation) or [None]
        if marks and isinstance(marks[0], Flags):
            groups[name] = kind, marks[0]
            parameters += marks[0].parameters()
        else:
            parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))

    parameters.sort(key=rank_panel)

    @wraps(command)
    def spread(**arguments: Any) -> None:
        given = {name: flags.collect(arguments) for name, (_, flags) in groups.items()}
        for name, (kind, _) in groups.items():
            arguments[name] = given[name] if kind == Given else validate_record(kind, given[name])
        command(**arguments)

    spread.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread
