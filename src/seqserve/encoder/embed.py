"""The head that gives the vector that a model makes of each item."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.errors import InputError
from ..core.items import Inputs
from ..core.record import option
from ..io.answers import Answer, Answers
from ..runtime.plan import Plan, Runs
from ..task import AnswerSchema, Facts, Route
from .input import Encoded, Encoder, EncoderContract, ItemAnswers, plan_items, refuse_faulty
from .windows import WindowOptions


class EmbedOptions(WindowOptions):
    prompt: str | None = option(
        "The name of one of the model's prompts, such as query, to put before each text.", "NAME"
    )

    @property
    def prompt_name(self) -> str | None:
        return self.prompt


class Embedding(AnswerSchema):
    vector: list[float]


@dataclass
class Embeddings(ItemAnswers):
    vectors: Array  # float32 [items, width]
    tokens: Array  # [items]: that the model read

    def records(self, part: slice) -> list[Answer]:
        return [{"vector": vector} for vector in self.vectors[part].tolist()]

    def columns(self, *, spelled: bool) -> tuple[int, dict[str, Any]]:
        """Gives a column for each number, which every format and every library can take."""
        columns = np.ascontiguousarray(self.vectors.T)
        return 1, {f"vector_{index}": column for index, column in enumerate(columns)}


def choose_options(task: Encoder, options: WindowOptions) -> WindowOptions:
    """Truncates texts unless windows are asked for, so vectors match sentence-transformers'."""
    truncated = task.truncates and not options.in_windows
    return options.model_copy(update={"window": False}) if truncated else options


def plan(task: Encoder, inputs: Inputs[Any], options: WindowOptions) -> Plan[Answers]:
    if not task.contract.embedding_width:
        raise InputError(
            "This version of the model gives no embeddings. `seqserve export` makes one that does."
        )
    return plan_items(embed, task, inputs, choose_options(task, options))


def embed(task: Encoder, encoded: Encoded, options: WindowOptions) -> Runs[Embeddings]:
    outputs = rows = yield from task.run_rows(encoded, ["embedding"])
    if cuts := encoded.cuts:
        outputs = cuts.merge(rows | {"length": np.linalg.norm(rows["embedding"], axis=1)[:, None]})
        if task.unit_vectors:
            length = np.linalg.norm(outputs["embedding"], axis=1)[:, None].clip(1e-30)
            outputs["embedding"] *= np.where(
                np.diff(cuts.offsets)[:, None] > 1, outputs["length"] / length, 1
            )
    faulty = np.asarray(~np.isfinite(outputs["embedding"]).all(axis=1))
    items, outputs = refuse_faulty(encoded.items, outputs, faulty)
    tokens = cuts.reduce(np.add, encoded.widths) if cuts else encoded.widths
    return Embeddings(items.places, outputs["embedding"].astype(np.float32), tokens[~faulty])


def count_numbers(task: Encoder, inputs: Inputs[Any], options: WindowOptions) -> int:
    return task.count_rows(inputs, choose_options(task, options)) * task.contract.embedding_width


def describe_vector(contract: EncoderContract) -> Facts:
    return {"gives": f"a vector of {contract.embedding_width:,} numbers"}


EMBED = Route(
    name="embed",
    summary="Give the vector of each text or sequence",
    serves="embedder",
    item_fields=("sequences", "texts"),
    reply_field="embeddings",
    options=EmbedOptions,
    answer_schema=Embedding,
    reply_numbers=count_numbers,
    plan=plan,
    describe=describe_vector,
)
