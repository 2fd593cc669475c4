"""The network and tokenizer that text training starts from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.record import Record
from seqserve.encoder.classify.text.task import TextContract, TextTask
from seqserve.routes.task import open_task
from seqserve.runtime.bundle import holds_bundle, open_bundle

from ...export.bundle import load_network
from ...models.config import EncoderConfig
from ...models.network import copy_weights
from ...models.text_classifier import TextClassifier, TextConfig, TextPooling
from ...pretrained.checkpoint import UnreachableError, open_checkpoint
from ...pretrained.text import import_backbone
from ..settings import Settings, override
from ..targets import Targets

SMALL_ENCODER = EncoderConfig(
    width=64, ff_width=128, positions="rotary", max_tokens=256, dropout=0.2
)
SPECIAL_TOKENS = ["[UNK]", "[CLS]", "[SEP]"]


class TextSettings(Record):
    """The `[model]` table."""

    pooling: TextPooling | None = None  # a sentence-transformers checkpoint's own, or the mean
    vocabulary: int = Field(8000, ge=100)  # from scratch: the most tokens to learn
    train_embeddings: bool = False  # with `--from` a checkpoint; slower, and rarely better


@dataclass(frozen=True)
class Start:
    network: TextClassifier
    task: TextTask
    new_head: bool = True
    source: dict[str, Any] | None = None


def start_text_model(
    base: str | None, items: Sequence[Mapping[str, str]], targets: Targets, settings: Settings
) -> Start:
    labels = targets.names
    chosen = override(TextSettings(), settings["model"])
    if base is None:
        return from_scratch(items, labels, chosen, override(SMALL_ENCODER, settings["encoder"]))
    if settings["encoder"]:
        raise InputError(
            "With --from, the encoder is the one it names. Remove the [encoder] table."
        )
    if holds_bundle(Path(base)):
        start = from_bundle(Path(base), targets)
    else:
        checkpoint = open_checkpoint(base)
        network, task = import_backbone(checkpoint, labels, chosen.pooling)
        start = Start(network, task, source=checkpoint.source())
    if start.source:  # tokens that the file lacks would fall out of step with the trained ones
        start.network.words.requires_grad_(chosen.train_embeddings)
    return start


def learn_tokenizer(items: Sequence[Mapping[str, str]], size: int) -> Tokenizer:
    """Byte pairs within words. Each Chinese character is a word, as the script has no spaces."""
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    texts = (item[key] for item in items for key in ("text", "pair") if key in item)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer


def from_scratch(
    items: Sequence[Mapping[str, str]],
    labels: Sequence[str],
    settings: TextSettings,
    encoder: EncoderConfig,
) -> Start:
    tokenizer = learn_tokenizer(items, settings.vocabulary)
    paired = "pair" in items[0]
    config = TextConfig(
        encoder=encoder,
        vocabulary=tokenizer.get_vocab_size(),
        classes=len(labels),
        token_types=2 * paired,
        pooling=settings.pooling or "mean",
    )
    contract = TextContract(labels=tuple(labels), max_tokens=encoder.max_tokens, types=paired)
    return Start(TextClassifier(config), TextTask(contract, tokenizer=tokenizer))


def from_bundle(path: Path, targets: Targets) -> Start:
    """Keeps the head if it gives this kind of answer, and knows every label."""
    bundle = open_bundle(path)
    network, task = load_network(bundle), open_task(bundle)
    if not isinstance(network, TextClassifier) or not isinstance(task, TextTask):
        raise InputError(f"{path} is a {bundle.manifest.kind}, and this file holds texts.")
    network.set_detector(None)  # training fits a new one
    old, labels = task.contract, targets.names
    alike = task.serves == targets.serves and bool(old.thresholds) == targets.multi_label
    if alike and set(labels) <= set(old.labels):
        return Start(network, task, False, bundle.manifest.source)
    changes = {"classes": len(labels), "prototypes": 0, "normalize": True}
    relabelled = TextClassifier(override(network.config, changes))
    copy_weights(network, relabelled, skip="head.")
    fields = old.model_dump(include={"max_tokens", "types"})
    contract = TextContract(labels=labels, **fields)
    task = TextTask(contract, tokenizer=task.tokenizer)
    return Start(relabelled, task, source=bundle.manifest.source)


SCRATCH = "scratch"  # as `--from`, never downloads anything
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
FEW = 20  # texts for each class, on average
# Texts for each class, and the points of accuracy that `ENGLISH` gains over a model from scratch.
# They are measured on CLINC150: see docs/texts.md.
GAINS = {5: 43, 20: 24, 100: 7}
COMMON_WORDS = frozenset(
    [
        "the",
        "and",
        "you",
        "is",
        "of",
        "to",
        "my",
        "for",
        "it",
        "this",
        "that",
        "what",
        "with",
        "not",
        "have",
        "was",
        "i",
    ]
)
ENGLISH_SHARE = 0.06  # of the words; English has about 0.2 to 0.3


def is_english(items: Sequence[Mapping[str, str]]) -> bool:
    some = items[:: max(1, len(items) // 500)]
    words = [word for item in some for word in item["text"][:500].lower().split()]
    return sum(word in COMMON_WORDS for word in words) >= ENGLISH_SHARE * len(words)


def texts_a_class(items: int, outputs: int) -> float:
    return items / max(2, outputs)


def reachable(name: str) -> bool:
    try:
        open_checkpoint(name)
    except UnreachableError:
        progress.print(f"{name} could not be downloaded.")
        return False
    return True


def choose_base(items: Sequence[Mapping[str, str]], outputs: int, *, may_start: bool) -> str | None:
    """Says what a pretrained encoder would gain, and gives one for a few single English texts."""
    count, english = texts_a_class(len(items), outputs), is_english(items)
    gain = np.interp(np.log(count), np.log(list(GAINS)), list(GAINS.values()))
    points = "a few" if count > 2 * max(GAINS) else f"around {gain:.0f}"
    said = (
        f"With about {count:,.0f} text(s) for each class, a pretrained start is likely to gain "
        f"{points} points of accuracy over training from scratch"
    )
    if outputs == 1:
        said = f"With {len(items):,} texts, a pretrained start is likely to lower the error"
    if may_start and english and count <= FEW and "pair" not in items[0] and reachable(ENGLISH):
        progress.print(
            f"{said}, so this starts from {ENGLISH}. --from names another encoder, and "
            f"--from {SCRATCH} none."
        )
        return ENGLISH
    name = ENGLISH if english else MULTILINGUAL
    progress.print(f"{said}, for a larger and slower model. To try it, add --from {name}.")
    return None
