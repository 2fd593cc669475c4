"""A checkpoint's tokenizer, as `transformers` builds it from the same files."""

import struct
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from seqserve.core.errors import InputError

from .checkpoint import Checkpoint, Settings

Options = dict[str, Any]  # of `tokenizer_config.json`

# The family of each `tokenizer_class`, without its "Fast". A "whole" one is just `tokenizer.json`.
CLASSES = {
    "BertTokenizer": "bert",
    "DistilBertTokenizer": "bert",
    "ElectraTokenizer": "bert",
    "RobertaTokenizer": "roberta",
    "XLMRobertaTokenizer": "xlm-roberta",
    "MPNetTokenizer": "mpnet",
    "DebertaV2Tokenizer": "deberta-v2",
    "PreTrainedTokenizer": "whole",
    "TokenizersBackend": "whole",
}
BY_MODEL_TYPE = {"distilbert": "bert", "modernbert": "whole"}  # the others have their own name
ROLES = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token", "bos_token", "eos_token")
ROBERTA_TOKENS = ("<s>", "</s>", "<unk>", "<pad>", "<mask>", "<s>", "</s>")
SPECIAL_TOKENS = {  # in the order of `ROLES`
    "bert": ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"),
    "roberta": ROBERTA_TOKENS,
    "xlm-roberta": ROBERTA_TOKENS,
    "mpnet": ("<s>", "</s>", "[UNK]", "<pad>", "<mask>", "<s>", "</s>"),
    "deberta-v2": ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]"),
    "whole": (),
}
VOCABULARIES = {
    **dict.fromkeys(("bert", "mpnet"), "WordPiece"),
    **dict.fromkeys(("xlm-roberta", "deberta-v2"), "Unigram"),
    "roberta": "BPE",
}


class Tokenizing(NamedTuple):
    tokenizer: Tokenizer
    max_tokens: float  # `model_max_length`; infinite if there is none
    types: bool  # the model is told which sentence of a pair each token is from


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizing:
    options = checkpoint.read_json("tokenizer_config.json", optional=True)
    options.require("truncation_side", "right")
    options.require("split_special_tokens", False)
    options.require("auto_map", None)
    family = read_family(checkpoint, options)
    if "added_tokens_decoder" not in options:  # the older layout
        options.update(checkpoint.read_json("special_tokens_map.json", optional=True))
    for role, token in zip(ROLES, SPECIAL_TOKENS[family], strict=False):
        options.setdefault(role, token)
    try:
        tokenizer = read_vocabulary(checkpoint, family, options)
        set_pipeline(tokenizer, family, options)
        add_tokens(checkpoint, tokenizer, options)
        limit = float(options.get("model_max_length") or options.get("max_len") or "inf")
    except InputError:
        raise
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"The tokenizer of {checkpoint.name} cannot be read ({error}).") from error
    inputs = options.get("model_input_names")
    types = "token_type_ids" in inputs if inputs else family in ("bert", "deberta-v2")
    return Tokenizing(tokenizer, limit, types)


def read_family(checkpoint: Checkpoint, options: Settings) -> str:
    for settings in (options, checkpoint.config):
        if name := settings.get("tokenizer_class"):
            return settings.look_up("tokenizer_class", CLASSES, str(name).removesuffix("Fast"))
    model_type: str = checkpoint.config["model_type"]
    return BY_MODEL_TYPE.get(model_type, model_type)


def get_token_text(token: str | Options) -> str:
    return token if isinstance(token, str) else token["content"]


def read_vocabulary(checkpoint: Checkpoint, family: str, options: Options) -> Tokenizer:
    """Reads the tokenizer from `tokenizer.json`, or else from the older files."""
    folder, wanted = checkpoint.folder, VOCABULARIES.get(family)
    if (whole := folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(whole))
        if wanted not in (None, found := type(tokenizer.model).__name__):
            raise InputError(
                f"{checkpoint.name}: its tokenizer_class takes a {wanted} vocabulary, and its "
                f"tokenizer.json holds a {found} one. Save the tokenizer again."
            )
        return tokenizer
    if wanted == "WordPiece" and (words := folder / "vocab.txt").exists():
        unknown = get_token_text(options["unk_token"])
        return Tokenizer(models.WordPiece.from_file(str(words), unk_token=unknown))
    if wanted == "BPE" and (merges := folder / "merges.txt").exists():
        return Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(merges)))
    if family == "deberta-v2" and (pieces := folder / "spm.model").exists():
        return read_sentencepiece(pieces.read_bytes(), get_token_text(options["unk_token"]))
    raise InputError(
        f"{checkpoint.name} has no tokenizer.json, and its tokenizer cannot be built without one. "
        "Save the tokenizer beside the model with `save_pretrained`."
    )


def read_sentencepiece(content: bytes, unknown: str) -> Tokenizer:
    """Reads a unigram model by the field numbers of `sentencepiece_model.proto`."""

    def list_fields(message: bytes) -> list[tuple[int, Any]]:
        return [(x.field_number, x.data) for x in UnknownFieldSet(Empty.FromString(message))]

    fields = list_fields(content)
    pieces = (dict(list_fields(message)) for number, message in fields if number == 1)
    vocabulary = [
        (x[1].decode(), struct.unpack("f", struct.pack("I", x.get(2, 0)))[0]) for x in pieces
    ]
    tokenizer = Tokenizer(models.Unigram(vocabulary, [x for x, _ in vocabulary].index(unknown)))
    table = dict(list_fields(dict(fields).get(3, b""))).get(2)  # the normalizer's map of characters
    steps = [normalizers.Precompiled(table)] if table else []
    spaces = [normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), " ")]
    tokenizer.normalizer = normalizers.Sequence([*steps, *spaces])
    return tokenizer


def set_pipeline(tokenizer: Tokenizer, family: str, options: Options) -> None:
    """A class takes only the vocabulary from `tokenizer.json`. Its options decide the rest."""
    if family == "whole":
        return
    ends = [get_token_text(options[role]) for role in ("sep_token", "cls_token")]
    end, start = ((token, token_id(tokenizer, token)) for token in ends)
    if VOCABULARIES[family] == "WordPiece":
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=options.get("tokenize_chinese_chars", True),
            strip_accents=options.get("strip_accents"),
            lowercase=options.get("do_lower_case", True),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = (
            processors.BertProcessing(end, start)
            if family == "bert"
            else processors.RobertaProcessing(end, start, False, False)
        )
        return
    if family == "deberta-v2":
        if options.get("do_lower_case"):
            add_lower_casing(tokenizer)
        scheme = "always" if options.get("add_prefix_space", True) else "first"
        steps = [pre_tokenizers.Punctuation()] if options.get("split_by_punct") else []
        marks = pre_tokenizers.Metaspace(prepend_scheme=scheme)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, marks])
        tokenizer.post_processor = processors.BertProcessing(end, start)
        return
    space = options.get("add_prefix_space", family == "xlm-roberta")
    if family == "roberta":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space)
    else:
        marks = pre_tokenizers.Metaspace(prepend_scheme="always" if space else "never")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])
    tokenizer.post_processor = processors.RobertaProcessing(end, start, family == "roberta", space)


def add_lower_casing(tokenizer: Tokenizer) -> None:
    steps = filter(None, (normalizers.Lowercase(), tokenizer.normalizer))
    tokenizer.normalizer = normalizers.Sequence(list(steps))


def token_id(tokenizer: Tokenizer, token: str) -> int:
    if (found := tokenizer.token_to_id(token)) is None:
        raise InputError(f"The tokenizer's vocabulary lacks its special token {token!r}.")
    return int(found)


def make_added_token(fields: str | Options, **changes: bool) -> AddedToken:
    given = {"content": fields} if isinstance(fields, str) else fields
    kept: Options = {key: value for key, value in given.items() if key != "__type"} | changes
    kept.setdefault("normalized", not kept.get("special"))
    return AddedToken(**kept)


def add_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> None:
    """Adds the words that are never split. Each must get the id of its row of the weights."""
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    named = [options[role] for role in ROLES if options.get(role)]
    named += extra.values() if isinstance(extra, dict) else extra
    special = {get_token_text(token): token for token in named}
    if "added_tokens_decoder" in options:
        listed = options["added_tokens_decoder"]
        by_id = {int(id): make_added_token(each) for id, each in listed.items()}
    else:
        listed = checkpoint.read_json("added_tokens.json", optional=True)
        by_id = {id: make_added_token(word, special=word in special) for word, id in listed.items()}
        by_id |= tokenizer.get_added_tokens_decoder()
    for id, token in sorted(by_id.items()):
        tokenizer.add_tokens([token])
        if (found := tokenizer.token_to_id(token.content)) != id:
            raise InputError(
                f"{checkpoint.name}: the added token {token.content!r} has the id {id}, and its "
                f"place after the vocabulary is {found}. Check added_tokens.json, or save the "
                "tokenizer again."
            )
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    others = (token for word, token in special.items() if word not in added)
    tokenizer.add_special_tokens([make_added_token(token, special=True) for token in others])
