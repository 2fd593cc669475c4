"""From a request's items to their vectors."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError
from ...core.items import Inputs
from ...routes.answers import Answers
from ...routes.route import Route
from ...routes.task import Runner
from ...runtime.plan import Plan, Runs
from ..classify.options import ClassifyOptions, WindowOptions
from ..classify.running import row_outputs, without_faulty
from ..classify.task import ClassifierTask, Encoded
from .answers import Embedding, Embeddings


def choose_options(task: ClassifierTask, options: WindowOptions) -> ClassifyOptions:
    """Truncates texts unless windows are asked for, so vectors match sentence-transformers'."""
    truncated = task.field == "texts" and not options.in_windows
    chosen = options.for_encoding()
    return chosen.model_copy(update={"window": False}) if truncated else chosen


def reply_numbers(task: ClassifierTask, inputs: Inputs[Any], options: WindowOptions) -> int:
    rows = task.count_rows(inputs, choose_options(task, options))
    return int(rows * task.contract.embedding_width)


def plan(task: ClassifierTask, inputs: Inputs[Any], options: WindowOptions) -> Plan[Answers]:
    if not task.contract.embedding_width:
        raise InputError(
            "This version of the model gives no embeddings. `seqserve export` makes one that does."
        )
    groups = task.encode_all(inputs, choose_options(task, options))

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        answered = []
        for encoded in groups:
            answered.append((yield from embed(task, encoded)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), sum(encoded.cost for encoded in groups))


def embed(task: ClassifierTask, encoded: Encoded) -> Runs[Embeddings]:
    outputs = rows = yield from row_outputs(encoded, ["embedding"], task.block_tokens)
    if cuts := encoded.cuts:
        outputs = cuts.merge(rows | {"length": np.linalg.norm(rows["embedding"], axis=1)[:, None]})
        if task.field == "texts":  # the mean of unit vectors is made a unit vector again
            length = np.linalg.norm(outputs["embedding"], axis=1)[:, None].clip(1e-30)
            outputs["embedding"] *= np.where(
                np.diff(cuts.offsets)[:, None] > 1, outputs["length"] / length, 1
            )
    faulty = np.asarray(~np.isfinite(outputs["embedding"]).all(axis=1))
    items, outputs = without_faulty(encoded.items, outputs, faulty)
    return Embeddings(items.places, outputs["embedding"].astype(np.float32), encoded.cost)


def embed_all(model: Runner, items: Sequence[object]) -> Array:
    """float32 [items, width]."""
    task = cast(ClassifierTask, model.task)
    found = np.empty((len(items), task.contract.embedding_width), np.float32)
    for inputs in task.parse_in_pieces(items):
        answers = model.run(plan(task, inputs, WindowOptions()))
        inputs.roster.raise_first()
        for group in cast(list[Embeddings], answers.groups):
            found[inputs.roster.first + group.places] = group.vectors
    return found


EMBED = Route(
    name="embed",
    summary="Give the vector of each text or sequence",
    serves="embedder",
    also_serves=("classifier", "regressor"),
    item_fields=("sequences", "texts"),
    reply_field="embeddings",
    options=WindowOptions,
    answer_schema=Embedding,
    reply_numbers=reply_numbers,
    plan=plan,
)
