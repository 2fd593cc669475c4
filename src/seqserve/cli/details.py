"""The scores of each series, step and class as text. `--json` has all that is cut here."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..core.console import aligned, cell
from ..task import Scores

SHOWN_ROWS = 12
MATRIX_CLASSES = 12  # with more, the commonest mistakes are listed instead
NAME_LENGTH = 40


def describe_details(details: Scores) -> Iterator[str]:
    """Paragraphs."""
    for key, found in details.items():
        yield "\n".join(SECTIONS[key](found))


def table(title: str, cut_title: str, records: list[Scores], order: list[int]) -> list[str]:
    """All records, or the first of `order` if they are many."""
    if len(records) > SHOWN_ROWS:
        title = cut_title.format(SHOWN_ROWS, f"{len(records):,}")
        records = [records[index] for index in order[:SHOWN_ROWS]]
    rows = ([text(value) for value in record.values()] for record in records)
    return [title, *aligned([list(records[0]), *rows])]


def text(value: object) -> str:
    if value is None or isinstance(value, float):
        return cell(value)
    return " ".join(str(value).split())[:NAME_LENGTH]


def by_series(records: list[Scores]) -> list[str]:
    order = np.argsort([-(record["mase"] or 0) for record in records], kind="stable").tolist()
    return table("By series:", "The {} of {} series with the highest MASE:", records, order)


def by_step(records: list[Scores]) -> list[str]:
    order = np.linspace(0, len(records) - 1, SHOWN_ROWS).round().astype(int).tolist()
    return table("By step of the horizon:", "{} of the horizon's {} steps:", records, order)


def by_class(records: list[Scores]) -> list[str]:
    order = np.argsort([record["f1"] for record in records], kind="stable").tolist()
    return table("By class:", "The {} of {} classes with the lowest F1:", records, order)


def confusion(found: dict[str, Any]) -> list[str]:
    labels, matrix = list(map(text, found["labels"])), np.array(found["matrix"])
    if len(labels) <= MATRIX_CLASSES:
        rows = ([label, *map(str, row)] for label, row in zip(labels, matrix, strict=True))
        title = "Confusion matrix, with a row for each true class:"
        return [title, *aligned([["", *labels], *rows])]
    np.fill_diagonal(matrix, 0)
    mistakes = np.argwhere(matrix)
    commonest = mistakes[np.argsort(-matrix[matrix > 0], kind="stable")[:SHOWN_ROWS]]
    rows = ([labels[true], labels[given], str(matrix[true, given])] for true, given in commonest)
    return ["The commonest mistakes:", *aligned([["actual", "predicted", "items"], *rows])]


SECTIONS: dict[str, Any] = {
    each.__name__: each for each in (by_series, by_step, by_class, confusion)
}
