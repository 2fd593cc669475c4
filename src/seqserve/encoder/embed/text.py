"""A text model with no head, such as one from sentence-transformers."""

from collections.abc import Sequence

import numpy as np

from ...core.arrays import Array
from ...core.errors import InputError
from ...io.options import Reading, Source
from ...routes.task import Holdout, Runner, Scores
from ..classify.holdout import ItemHoldout
from ..classify.text.task import TextContract, TextTask
from .route import embed_all

MOST_CHECKED = 2000  # texts of a file that INT8 is checked on
LEAST_COSINE = 0.99  # between a text's vectors in INT8 and in fp32, on average


class EmbedderContract(TextContract):
    labels: tuple[str, ...] = ()


class TextEmbedderTask(TextTask):
    kind = "text_embedder"
    serves = "embedder"
    route = "embed"
    Contract = EmbedderContract

    def read_holdout(self, source: Source, reading: Reading, evaluation: object = None) -> Holdout:
        """Only for `--data`. The command `evaluate` is the caller that gives an `evaluation`."""
        if evaluation is not None:
            raise InputError(
                "An embedder has no right answers to score. To see how well its vectors tell your "
                "classes apart, run `seqserve train classifier FILE --from` it."
            )
        pieces = (texts for inputs in self.read(source, reading) for texts in inputs.groups)
        items = [text for texts in pieces for text in texts.texts if text.strip()]
        return SampleTexts(items[:: max(1, -(-len(items) // MOST_CHECKED))])


class SampleTexts(ItemHoldout):
    """With no right answers, each graph is compared with the first one scored, which is fp32."""

    def __init__(self, items: Sequence[object]) -> None:
        super().__init__(items)
        self.exact: Array | None = None

    def score(self, model: Runner) -> Scores:
        vectors = embed_all(model, self.items)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        self.exact = vectors if self.exact is None else self.exact
        cosine = float((vectors * self.exact).sum(1).mean())
        return {"cosine_to_fp32": cosine, "items": len(vectors), "baselines": {}}

    def harm(self, fp32: Scores, int8: Scores) -> str | None:
        cosine = int8["cosine_to_fp32"]
        return f"the mean cosine to fp32 is {cosine:.3f}" if cosine < LEAST_COSINE else None
