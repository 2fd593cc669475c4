"""Answers every row of Parquet files with Ray Data, on one machine or a cluster.

A row's item is in one column: a list of numbers, a list of steps, or a text. The output keeps the
other columns, and adds `answer`: the JSON that the service gives for that item.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import ray
import typer

import seqserve


class Scorer:
    """One actor. It loads the model once and runs it on one core."""

    def __init__(self, model: Path, column: str, horizon: int | None) -> None:
        self.model = seqserve.load(model, device="cpu", threads=1)
        self.column = column
        self.route = self.model.route(self.model.task.route)
        self.options = {"horizon": horizon} if "horizon" in self.route.options.model_fields else {}

    def answers(self, items: list[Any]) -> list[Any]:
        """One bad row gets an `error`, and does not end a long job."""
        reply = self.model.ask(self.route.name, items, on_error="skip", **self.options)
        return list(reply[self.route.reply_field])

    def __call__(self, rows: pa.Table) -> pa.Table:
        answers = map(json.dumps, self.answers(rows[self.column].to_pylist()))
        return rows.drop_columns(self.column).append_column("answer", pa.array(answers))


def main(
    model: Annotated[Path, typer.Argument(help="MODELS/NAME, at a path that every node sees.")],
    source: Annotated[str, typer.Argument(help="A Parquet file, or a folder of them.")],
    output: Annotated[str, typer.Argument(help="A new folder for Parquet files.")],
    column: Annotated[str, typer.Option(help="The column of items.")] = "values",
    horizon: Annotated[int | None, typer.Option(min=1, help="For a forecaster.")] = None,
) -> None:
    """Answer every row of Parquet files."""
    version = seqserve.load(model).bundle.folder  # so that a new version cannot split the job
    rows = ray.data.read_parquet(source)
    if column not in rows.columns():
        raise typer.BadParameter(f"the columns are {rows.columns()}.", param_hint="--column")
    rows.map_batches(
        Scorer,
        fn_constructor_args=(version, column, horizon),
        batch_format="pyarrow",
        batch_size=1024,
        num_cpus=1,
    ).write_parquet(output, mode=ray.data.SaveMode.ERROR)


if __name__ == "__main__":
    typer.run(main)
