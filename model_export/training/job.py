"""What a user asks of training: its data, its start, and changes to any default setting."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from seqserve.core.errors import InputError, describe_invalid
from seqserve.core.record import Record
from seqserve.io.options import Reading, Source
from seqserve.runtime.bundle import Bundle, holds_bundle

TABLES = ("model", "encoder", "training")

Settings = dict[str, dict[str, Any]]
Config = str | PathLike[str] | Mapping[str, Mapping[str, Any]]  # a TOML file, or its tables
R = TypeVar("R", bound=Record)


@dataclass(frozen=True)
class Job:
    table: Source
    reading: Reading
    settings: Settings
    base: str | None = None  # `--from`
    out: Path | None = None  # `MODELS/NAME`, where an interrupted run also keeps its progress
    test: Path | None = None

    @property
    def name(self) -> str:
        """Names the training data, for messages and the manifest."""
        return self.table.name if isinstance(self.table, Path) else "a data frame"

    @property
    def test_reading(self) -> Reading:
        return self.reading.model_copy(update={"stride": None})  # test windows do not overlap

    @cached_property
    def parent(self) -> Bundle | None:
        """The version that `base` names, if that is one of our models and not a checkpoint."""
        from seqserve.served import open_served  # `--help` does not wait for every kind of model

        return open_served(self.base) if self.base and holds_bundle(Path(self.base)) else None

    def configure(self, defaults: R, **more: object) -> R:
        """Gives training settings: the user's, or else `more`, or else the `defaults`."""
        return override(defaults, more | self.settings["training"])


class TrainingConfig(Record):
    """The `[training]` table."""

    epochs: PositiveInt = 20
    batch_size: PositiveInt = 32
    accumulation: PositiveInt = 1  # batches in one update
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "linear", "step"] = "cosine"
    warmup: float = Field(0.1, ge=0, lt=1)  # share of all updates
    average: float = Field(0.0, ge=0, le=1)  # share of the last updates whose weights are averaged
    clip: PositiveFloat = 1.0
    patience: PositiveInt | None = None  # epochs without a better validation loss before stopping
    device: Literal["cpu", "cuda"] = "cpu"
    mixed_precision: bool = False  # bfloat16 arithmetic on float32 weights
    seed: int = Field(0, ge=0, lt=2**63)


def read_settings(config: Config | None = None, **training: object) -> Settings:
    """Reads the user's settings, with a key for each of `TABLES`. Flags win over the file."""
    if isinstance(config, Mapping):
        where, given = "`config`", dict(config)
    else:
        where, given = str(config), read_toml(Path(config)) if config else {}
    for name, table in given.items():
        if name not in TABLES or not isinstance(table, Mapping):
            raise InputError(f"{where}: put `{name}` under [model], [encoder] or [training].")
    settings = {name: dict(given.get(name, {})) for name in TABLES}
    settings["training"] |= drop_none(training)
    return settings


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from error


def drop_none(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value is not None}


def refuse_design_changes(settings: Settings) -> None:
    if settings["model"] or settings["encoder"]:
        raise InputError("--from keeps the model's design. Remove [model] and [encoder].")


def override(record: R, table: Mapping[str, Any]) -> R:
    """Makes a validated copy with the table's values. None keeps a value as it is."""
    fields = type(record).model_fields
    if unknown := sorted(table.keys() - fields.keys()):
        raise InputError(f"There is no setting `{unknown[0]}`. Choose from: {', '.join(fields)}.")
    try:
        return record.model_validate({**dict(record), **drop_none(table)})
    except ValidationError as error:
        raise InputError(f"A setting does not fit. {describe_invalid(error)}.") from error
