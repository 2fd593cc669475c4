"""The encoders of BERT, DistilBERT, RoBERTa and XLM-R."""

from ..models.config import EncoderConfig
from .body import Body
from .checkpoint import Checkpoint, rename

FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")

BODY_NAMES: dict[str, str | None] = {
    r"^(bert|distilbert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.(position_ids|token_type_ids)$": None,
    r"^embeddings\.word_embeddings\.weight": "words",
    r"^embeddings\.token_type_embeddings\.weight": "types",
    r"^embeddings\.position_embeddings\.weight": "encoder.positions.table",
    r"^embeddings\.LayerNorm": "encoder.norm",
    r"^(encoder|transformer)\.layer\.": "encoder.layers.",
    r"attention\.(self\.query|q_lin)": "attention.query",
    r"attention\.(self\.key|k_lin)": "attention.key",
    r"attention\.(self\.value|v_lin)": "attention.value",
    r"attention\.(output\.dense|out_lin)": "attention.out",
    r"attention\.output\.LayerNorm|sa_layer_norm": "attention.norm",
    r"intermediate\.dense|ffn\.lin1": "feed_forward.up",
    r"output\.dense|ffn\.lin2": "feed_forward.down",
    r"output\.LayerNorm|output_layer_norm": "feed_forward.norm",
}
HEAD_NAMES: dict[str, str | None] = {
    r"^(pooler\.dense|pre_classifier|classifier\.dense)": "pooler",
    r"^classifier(\.out_proj)?": "head",
}
ANY_HEAD = r"^(pooler|pre_classifier|classifier|cls|lm_head|vocab_\w+|qa_outputs)\."


def read_body(checkpoint: Checkpoint) -> Body:
    checkpoint.require("position_embedding_type", "absolute")
    checkpoint.require("is_decoder", False)
    checkpoint.require("add_cross_attention", False)
    checkpoint.require("pruned_heads", {})
    config, weights = checkpoint.config, rename(checkpoint.read_weights(), BODY_NAMES)
    if "roberta" in config["model_type"]:  # its positions start after the padding id
        table = weights["encoder.positions.table"]
        weights["encoder.positions.table"] = table[config.get("pad_token_id", 1) + 1 :]
    distilled = config["model_type"] == "distilbert"
    encoder = EncoderConfig(
        width=config["dim" if distilled else "hidden_size"],
        heads=config["n_heads" if distilled else "num_attention_heads"],
        ff_width=config["hidden_dim" if distilled else "intermediate_size"],
        layers=config["n_layers" if distilled else "num_hidden_layers"],
        activation=checkpoint.activation("activation" if distilled else "hidden_act", "gelu"),
        norm_position="post",
        norm_eps=1e-12 if distilled else config.get("layer_norm_eps", 1e-12),
        positions="learned",
        max_tokens=len(weights["encoder.positions.table"]),
    )
    own = rename(weights, {ANY_HEAD: None})
    head = {name: weights[name] for name in weights.keys() - own.keys()}
    if "classifier.dense.weight" in head:  # RoBERTa's head does not read its pooler
        head = rename(head, {r"^pooler\.": None})
    head_settings = {"pooling": "first", "pooler": "relu" if distilled else "tanh"}
    return Body({"encoder": encoder}, own, head_settings, rename(head, HEAD_NAMES))
