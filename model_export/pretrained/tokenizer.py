"""A checkpoint's tokenizer, from `tokenizer.json` or the older vocabulary files."""

from typing import Any

from tokenizers import Tokenizer, processors
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer
from tokenizers.implementations.byte_level_bpe import ByteLevelBPETokenizer

from seqserve.data.errors import InputError

from .checkpoint import Checkpoint

WORDPIECE = ("BertTokenizer", "DistilBertTokenizer")
BYTE_PAIRS = ("RobertaTokenizer",)
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    has_settings = (checkpoint.folder / "tokenizer_config.json").exists()
    settings = checkpoint.read_json("tokenizer_config.json") if has_settings else {}
    if settings.get("truncation_side", "right") != "right":
        raise InputError(
            f"{checkpoint.name} has truncation_side='left'. Only 'right' is supported."
        )
    try:
        if (whole := checkpoint.folder / "tokenizer.json").exists():
            return Tokenizer.from_file(str(whole))
        return Tokenizer.from_str(from_vocabulary(checkpoint, settings))
    except InputError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"The tokenizer of {checkpoint.name} cannot be read ({error}).") from error


def from_vocabulary(checkpoint: Checkpoint, settings: dict[str, Any]) -> str:
    folder = checkpoint.folder
    kind = str(settings.get("tokenizer_class", "")).removesuffix("Fast")
    if (folder / "vocab.txt").exists() and kind in ("", *WORDPIECE):
        words = BertWordPieceTokenizer(
            str(folder / "vocab.txt"),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
        return str(words.to_str())
    if (folder / "merges.txt").exists() and kind in ("", *BYTE_PAIRS):
        pairs = ByteLevelBPETokenizer(
            str(folder / "vocab.json"),
            str(folder / "merges.txt"),
            add_prefix_space=settings.get("add_prefix_space", False),
        )
        pairs.add_special_tokens([*ROBERTA_TOKENS])
        end, start = ((token, pairs.get_vocab()[token]) for token in ("</s>", "<s>"))
        pairs.post_processor = processors.RobertaProcessing(end, start)
        return str(pairs.to_str())
    raise InputError(
        f"{checkpoint.name} has no tokenizer.json, and its {kind or 'tokenizer'} cannot be built "
        "without one. Save the tokenizer beside the model with `save_pretrained`."
    )
