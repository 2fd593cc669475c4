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
from ..classify.options import SignalOptions
from ..classify.running import item_outputs, without_faulty
from ..classify.task import ClassifierTask, Encoded
from .answers import Embedding, Embeddings


def reply_numbers(task: ClassifierTask, inputs: Inputs[Any], _: SignalOptions) -> int:
    return int(inputs.roster.count * task.contract.embedding_width)


def plan(task: ClassifierTask, inputs: Inputs[Any], options: SignalOptions) -> Plan[Answers]:
    if not task.contract.embedding_width:
        raise InputError(
            "This version of the model gives no embeddings. `seqserve export` makes one that does."
        )
    groups = task.encode_all(inputs, options.for_encoding())

    def runs() -> "Runs[Answers]":  # quoted, or each request would build the type
        answered = []
        for encoded in groups:
            answered.append((yield from embed(task, encoded)))
        return Answers(inputs.roster, [each for each in answered if len(each.places)])

    return Plan(runs(), sum(encoded.cost for encoded in groups))


def embed(task: ClassifierTask, encoded: Encoded) -> Runs[Embeddings]:
    outputs = yield from item_outputs(encoded, ["embedding"], task.block_tokens)
    faulty = np.asarray(~np.isfinite(outputs["embedding"]).all(axis=1))
    items, outputs = without_faulty(encoded.items, outputs, faulty)
    return Embeddings(items.places, outputs["embedding"].astype(np.float32), encoded.cost)


def embed_all(model: Runner, items: Sequence[object]) -> Array:
    """float32 [items, width]."""
    task = cast(ClassifierTask, model.task)
    found = np.empty((len(items), task.contract.embedding_width), np.float32)
    for inputs in task.parse_in_pieces(items):
        answers = model.run(plan(task, inputs, SignalOptions()))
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
    options=SignalOptions,
    answer_schema=Embedding,
    reply_numbers=reply_numbers,
    plan=plan,
)
