"""The network and tokenizer that text training starts from."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from seqserve.core.console import progress
from seqserve.core.errors import InputError
from seqserve.core.items import Corpus
from seqserve.core.record import Record
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.entities import ENTITIES
from seqserve.encoder.text import TextInput
from seqserve.encoder.tokens import TextContract
from seqserve.io.entities import OUTSIDE
from seqserve.kinds import open_task
from seqserve.task import Route

from ...blocks import EncoderConfig
from ...export.bundle import load_network
from ...models.network import copy_weights
from ...models.text import TextClassifier, TextConfig, TextPooling
from ...pretrained.checkpoint import UnreachableError, open_checkpoint
from ...pretrained.text import import_backbone, import_text_model, is_tagger
from ..job import Job, override
from ..targets import Targets
from .exits import drop_exits

SCRATCH = "scratch"  # as `--from`, never downloads anything
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TAGGING = "cross-encoder/nli-deberta-v3-xsmall"  # for English; unlike MiniLM, it reads capitals
TUNED_WIDTH = 384  # of the encoder that the tuning rates were chosen on
SHORTEST_WINDOW = 64  # of a tagger, in tokens
LETTERS = re.compile(r"[^\W\d_]{2,}")
NOT_PROSE = re.compile(r"[!-~]*[/@0-9_][!-~]*")  # addresses, handles and codes
ENGLISH_WORDS = re.compile(r"\b(the|and|you|your|of|my|it|this|that|what|with|not|how)\b")
FOREIGN_SHARE = 0.06  # English files reach about half of this, through names, jargon and typos

SMALL_ENCODER = EncoderConfig(
    width=64, ff_width=128, positions="rotary", max_tokens=256, dropout=0.2
)
SPECIAL_TOKENS = ["[UNK]", "[CLS]", "[SEP]"]


class TextSettings(Record):
    """The `[model]` table."""

    pooling: TextPooling | None = None  # a sentence-transformers checkpoint's own, or the mean
    vocabulary: int = Field(8000, ge=100)  # from scratch: the most tokens to learn
    train_embeddings: bool = False  # of a pretrained encoder; slower, and rarely better
    exits: bool = True  # tries early exits


class Start(NamedTuple):
    network: TextClassifier
    task: TextInput
    source: dict[str, Any] | None = None
    new_head: bool = True

    def adapt_rate(self, rate: float) -> float:
        """Lowers a tuning rate for a wider encoder, which needs smaller steps."""
        return float(rate * min(1, TUNED_WIDTH / self.network.config.encoder.width) ** 1.5)


def choose_base(job: Job, items: Corpus, english: str = ENGLISH) -> Job:
    """Gives the job with the `base` that training starts from. None is from scratch."""
    if job.base is not None:
        return replace(job, base=None) if job.base == SCRATCH else job
    if job.settings["encoder"] or "vocabulary" in job.settings["model"]:
        progress.print("Training from scratch, since the settings give the model's own sizes.")
        return job
    try:
        name = choose_encoder(items, english)
    except UnreachableError as error:
        raise InputError(
            "A text model starts from a pretrained encoder, which could not be downloaded. Give "
            f"--from a folder that holds one, or --from {SCRATCH} for a smaller model that is "
            f"usually far less accurate.\n{error}"
        ) from error
    progress.print(f"Starting from {name}. --from names another, and --from {SCRATCH} none.")
    return replace(job, base=name)


def choose_encoder(items: Corpus, english: str = ENGLISH) -> str:
    """Downloads the English encoder, or the multilingual one if enough of the texts need it."""
    name = english if is_english(items) else MULTILINGUAL
    open_checkpoint(name).fetch_weights()
    return name


def is_english(items: Corpus) -> bool:
    """Whether nearly all of the texts are in English. Very short ones count for less.

    A foreign text has next to none of the commonest English words, and most of its letters are in
    words that the English encoder's vocabulary lacks.
    """
    vocabulary = open_checkpoint(ENGLISH, files=["vocab.txt"]).folder / "vocab.txt"
    english = set(vocabulary.read_text("utf-8").split())
    foreign = total = 0
    for index in np.random.default_rng(0).permutation(len(items))[:2000]:
        for text in filter(None, (column[index] for column in items.columns.values())):
            text = unicodedata.normalize("NFKC", text[:1000]).lower()
            words = LETTERS.findall(NOT_PROSE.sub(" ", text))
            letters = sum(map(len, words))
            unknown = sum(len(word) for word in words if word not in english)
            un_english = len(ENGLISH_WORDS.findall(text)) <= len(words) // 25
            total += min(letters, 60)
            foreign += min(letters, 60) * (un_english and 2 * unknown > letters)
    return foreign <= FOREIGN_SHARE * total


def start_text_model(job: Job, items: Corpus, targets: Targets) -> Start:
    """Puts a head for these targets on an encoder. A bundle keeps its own if that suits them."""
    start = open_encoder(job, items, targets.names)
    old = start.task.contract
    alike = start.task.route == targets.route.name and bool(old.thresholds) == targets.multi_label
    if start.new_head or (alike and set(targets.names) <= set(old.labels)):
        return start
    pooling = start.network.config.pooling or "mean"  # a tagger has none
    contract = TextContract(labels=targets.names, max_tokens=old.max_tokens, types=old.types)
    return replace_head(start, {"normalize": True, "pooling": pooling}, contract, CLASSIFY)


def start_tagger(job: Job, items: Corpus, labels: Sequence[str]) -> Start:
    """Puts a head for these labels on an encoder. A tagger that has all their tags keeps its own.

    Its windows are no longer than the training texts, since it has learned no longer ones. A
    checkpoint that classifies whole texts loses its top third, which has forgotten single words.
    """
    tags = (OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI"))
    start = open_encoder(job, items, tags, tagger=True)
    old = start.task.contract
    if start.task.serves == "tagger" and set(tags) <= set(old.labels):
        return start._replace(new_head=False)
    changes: dict[str, Any] = dict.fromkeys(("pooling", "pooler", "pooler_width"))
    changes |= {"pooler_norm": False, "normalize": False}
    origin, encoder = (start.source or {}).get("architecture", ""), start.network.config.encoder
    if start.new_head and origin.endswith("ForSequenceClassification"):
        layers = encoder.layers - encoder.layers // 3
        changes["encoder"] = override(
            encoder, {"layers": layers, "windows": encoder.windows[:layers]}
        )
    longest = len(start.task.tokenizer.encode(max(items.texts, key=len)))
    size = min(old.max_tokens, max(SHORTEST_WINDOW, longest))
    contract = TextContract(labels=tags, max_tokens=size, types=old.types, strict_tags=True)
    return replace_head(start, changes, contract, ENTITIES)


def replace_head(
    start: Start, changes: dict[str, Any], contract: TextContract, route: Route
) -> Start:
    """Gives the encoder a new head for the contract's labels, and `changes` to its config."""
    changes = changes | {"classes": len(contract.labels), "prototypes": 0}
    network = TextClassifier(start.network.config.model_copy(update=changes))
    copy_weights(start.network, network, skip="head.")
    network.words.requires_grad_(start.network.words.requires_grad)
    return Start(network, TextInput(contract, route, start.task.tokenizer), start.source)


def open_encoder(job: Job, items: Corpus, labels: Sequence[str], *, tagger: bool = False) -> Start:
    """Opens one of our bundles or a checkpoint, or with no `base` makes a small model."""
    chosen, sizes = override(TextSettings(), job.settings["model"]), job.settings["encoder"]
    if job.base is None:
        return start_from_scratch(items, labels, chosen, override(SMALL_ENCODER, sizes))
    if sizes:
        raise InputError(
            "With --from, the encoder is the one it names. Remove the [encoder] table."
        )
    if bundle := job.parent:
        network, task = load_network(bundle), open_task(bundle)
        if not isinstance(network, TextClassifier) or not isinstance(task, TextInput):
            raise InputError(f"{job.base} is a {bundle.manifest.kind}, and this file holds texts.")
        network.set_detector(None)  # training fits both anew
        start = Start(network, drop_exits(network, task), bundle.manifest.source, new_head=False)
    else:
        checkpoint = open_checkpoint(job.base)
        if tagger and is_tagger(checkpoint):
            network, task = import_text_model(checkpoint)
        else:
            network, task = import_backbone(checkpoint, labels, chosen.pooling)
        start = Start(network, task, checkpoint.source())
    if start.source:  # tokens that the file lacks would fall out of step with the trained ones
        start.network.words.requires_grad_(chosen.train_embeddings)
    return start


def start_from_scratch(
    items: Corpus,
    labels: Sequence[str],
    settings: TextSettings,
    encoder: EncoderConfig,
) -> Start:
    tokenizer = learn_tokenizer(items, settings.vocabulary)
    paired = items.pairs is not None
    config = TextConfig(
        encoder=encoder,
        vocabulary=tokenizer.get_vocab_size(),
        classes=len(labels),
        token_types=2 * paired,
        pooling=settings.pooling or "mean",
    )
    contract = TextContract(labels=tuple(labels), max_tokens=encoder.max_tokens, types=paired)
    return Start(TextClassifier(config), TextInput(contract, CLASSIFY, tokenizer))


def learn_tokenizer(items: Corpus, size: int) -> Tokenizer:
    """Learns byte pairs within words. Each Chinese character is a word of its own."""
    tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.BertNormalizer(strip_accents=False)]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, special_tokens=SPECIAL_TOKENS, show_progress=False
    )
    texts = chain.from_iterable(items.columns.values())
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer
