"""A text model with no head, such as one from sentence-transformers."""

from ..classify.text.task import TextContract, TextTask


class EmbedderContract(TextContract):
    labels: tuple[str, ...] = ()


class TextEmbedderTask(TextTask):
    kind = "text_embedder"
    serves = "embedder"
    route = "embed"
    Contract = EmbedderContract
