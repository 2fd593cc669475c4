"""A checkpoint's files, from a folder or the Hugging Face hub. None of its code runs."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from seqserve.core.console import progress
from seqserve.core.errors import InputError

from ..blocks import Activation, EncoderConfig

HUB_ID = re.compile(r"[\w][\w.-]*(/[\w][\w.-]*)?(@[\w./-]+)?")
CONFIG, ADAPTER = "config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# The file of each format of weights, by preference, and the pattern of its shards.
WEIGHT_FILES = {WEIGHTS: "model*-of-*.safetensors", "pytorch_model.bin": "pytorch_model*-of-*.bin"}
HUB_FILES = [  # all but the weights, which are downloaded once the rest has been accepted
    *(CONFIG, ADAPTER),
    *("tokenizer.json", "tokenizer_config.json", "vocab.*", "merges.txt", "spm.model"),
    *("added_tokens.json", "special_tokens_map.json", "preprocessor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("*_Pooling/config.json", "*_Dense/config.json"),
]
JSON_NAMES: dict[type, str] = {dict: "object", list: "list"}
ACTIVATION_NAMES: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# What `transformers` calls the width, the heads, the feed-forward width and the layers.
USUAL_SIZES = ("hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers")

T = TypeVar("T")
Weights = dict[str, Tensor]
Renaming = dict[str, str | None]  # patterns of weights' names, and their replacements


class UnreachableError(InputError):
    """The hub gave no files, and none are cached."""


class Settings(dict[str, Any]):
    """One JSON file of a checkpoint, which can say which of its options is not supported."""

    def __init__(self, content: Mapping[str, Any], owner: str, file: str = CONFIG) -> None:
        super().__init__(content)
        self.owner, self.file = owner, file

    def refuse(self, option: str, advice: str, value: object = None) -> InputError:
        place = "" if self.file == CONFIG else f" in {self.file}"
        value = self.get(option) if value is None else value
        return InputError(f"{self.owner} has {option}={value!r}{place}. {advice}")

    def require(self, option: str, *supported: object) -> None:
        """Refuses any other value of an option. An absent one has the first value."""
        if self.get(option, supported[0]) not in supported:
            raise self.refuse(option, f"Only {' or '.join(map(repr, supported))} is supported.")

    def look_up(self, option: str, table: Mapping[str, T], key: str) -> T:
        """Gives the table's entry for `key`, which is what the option amounts to."""
        if key not in table:
            raise self.refuse(option, f"It is not supported. These are: {', '.join(table)}.", key)
        return table[key]

    def read_activation(self, option: str, default: str = "gelu") -> Activation:
        return self.look_up(option, ACTIVATION_NAMES, self.get(option, default))

    def read_encoder(self, sizes: Sequence[str] = USUAL_SIZES, **fields: Any) -> EncoderConfig:
        width, heads, ff_width, layers = (self[option] for option in sizes)
        return EncoderConfig(width=width, heads=heads, ff_width=ff_width, layers=layers, **fields)


@dataclass
class Checkpoint:
    name: str
    folder: Path
    revision: str | None  # the hub's commit

    def read_json(self, file: str, *, optional: bool = False) -> Settings:
        absent = optional and not (self.folder / file).exists()
        return Settings({} if absent else self.read_as(dict, file), self.name, file)

    def read_as(self, kind: type[T], file: str) -> T:
        try:
            content = json.loads((self.folder / file).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{self.name} has no readable {file} ({error}).") from error
        if not isinstance(content, kind):
            raise InputError(f"{self.name}: {file} must hold a JSON {JSON_NAMES[kind]}.")
        return content

    @cached_property
    def config(self) -> Settings:
        return self.read_json(CONFIG)

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [self.config.get("model_type")])[0])

    @property
    def outputs(self) -> int:
        """The size of a classifier's head."""
        return len(self.config.get("id2label") or ()) or int(self.config.get("num_labels", 2))

    def source(self) -> dict[str, Any]:
        return {"name": self.name, "revision": self.revision, "architecture": self.architecture}

    @contextmanager
    def report_faults(self) -> Iterator[None]:
        """Reports a missing or malformed setting or tensor as the checkpoint's fault."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise InputError(f"{self.name} lacks a valid setting or tensor: {error}") from error

    def fetch_weights(self, module: str = "") -> list[Path]:
        """Downloads and lists the files of weights that `transformers` would read."""
        self.config.require("transformers_weights", None, WEIGHTS, INDEX)
        folder = self.folder / module
        if (folder / ADAPTER).exists():
            raise InputError(
                f"{self.name} has an {ADAPTER}. Merge the adapter with `merge_and_unload`, and "
                "save the model again."
            )
        for whole, shards in WEIGHT_FILES.items():
            index = f"{whole}.index.json"
            if self.revision and not (folder / whole).exists():
                patterns = [Path(module, each).as_posix() for each in (whole, index, shards)]
                download_files(self.name, self.revision, patterns)
            if (folder / whole).exists() and self.config.get("transformers_weights") != index:
                return [folder / whole]
            if (folder / index).exists():
                names = sorted(set(self.read_json(str(Path(module, index)))["weight_map"].values()))
                for name in names:
                    if Path(name).name != name or not (folder / name).is_file():
                        raise InputError(
                            f"{self.name} lacks the file {name!r} that its {index} names."
                        )
                return [folder / name for name in names]
        raise InputError(f"{self.name} has no {' or '.join(WEIGHT_FILES)}.")

    def read_weights(self, module: str = "") -> Weights:
        """Reads the tensors of the checkpoint, or of its folder `module`.

        This is the large download, so an importer first refuses all that the settings show.
        """
        weights: Weights = {}
        for file in self.fetch_weights(module):
            try:
                weights |= load_file(file) if file.suffix == ".safetensors" else self.unpickle(file)
            except SafetensorError as error:
                raise InputError(f"The weights of {self.name} are damaged ({error}).") from error
        return weights

    def unpickle(self, file: Path) -> Weights:
        """Reads a `pytorch_model.bin`. With `weights_only`, torch builds nothing but plain data."""
        refusal = (
            f"The {file.name} of {self.name} is damaged, or holds more than tensors by name. Other "
            "objects can run code, so they are never read. Save it again with `save_pretrained`."
        )
        try:
            found = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise any kind
            raise InputError(refusal) from error
        if not isinstance(found, dict) or not all(map(torch.is_tensor, found.values())):
            raise InputError(refusal)
        return {str(name): tensor.detach() for name, tensor in found.items()}


def open_checkpoint(source: str, files: list[str] = HUB_FILES) -> Checkpoint:
    """Opens a folder, or downloads these `files` of a hub id with an optional `@revision`."""
    if Path(source).is_dir():
        return Checkpoint(Path(source).resolve().name, Path(source), None)
    if not HUB_ID.fullmatch(source):
        raise InputError(f"{source} is neither a folder nor a hub id such as owner/name.")
    name, _, revision = source.partition("@")
    folder = download_files(name, revision or None, files)
    return Checkpoint(name, folder, folder.name)


def download_files(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        with disable_progress_bars() if not progress.is_terminal else nullcontext():
            return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UnreachableError(describe_hub_error(name, error)) from error


def describe_hub_error(source: str, error: Exception) -> str:
    """Words a failed download. The client may wrap the hub's answer in an error of its own."""
    errors = [error, error.__cause__]
    if any(isinstance(each, GatedRepoError) for each in errors):
        return (
            f"{source} is gated. Accept its terms on its Hugging Face page, and set HF_TOKEN to "
            "an access token of that account."
        )
    cause = str(error).strip().partition("\n")[0]
    return (
        f"{source} is not a folder, and the Hugging Face hub did not give it ({cause}). Check the "
        "name and the network, or pass a folder. A private or gated model needs HF_TOKEN."
    )


def rename(weights: Weights, rules: Renaming) -> Weights:
    """Applies every pattern to every name, in order. A replacement of None drops the tensor."""
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules.items():
            if replacement is None and re.search(pattern, name):
                break
            name = re.sub(pattern, replacement or "", name)
        else:
            renamed[name] = tensor
    return renamed


def load_weights(
    network: nn.Module, weights: Weights, name: str, fresh: Collection[str] = ()
) -> None:
    """Copies the tensors into the network. Only its `fresh` modules may go without."""
    wanted = {k: each for k, each in network.state_dict().items() if k.split(".")[0] not in fresh}
    if odd := sorted(wanted.keys() ^ weights.keys()):
        kind = "lacks" if odd[0] in wanted else "has unsupported"
        raise InputError(f"{name} {kind} weights for {odd[0]}, so it cannot be imported exactly.")
    for key, place in wanted.items():
        if place.shape != weights[key].shape:
            raise InputError(
                f"{name}: {key} has shape {tuple(weights[key].shape)}, and its config.json implies "
                f"{tuple(place.shape)}."
            )
        place.copy_(weights[key])


SINGLE, MULTIPLE = "single_label_classification", "multi_label_classification"
THRESHOLD = 0.5  # of every label, as a checkpoint states none


def read_labels(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Reads the class names, and numbers any that repeats: ImageNet has two called `crane`."""
    given = checkpoint.config.get("id2label") or {}
    names = [str(given.get(str(index), f"LABEL_{index}")) for index in range(checkpoint.outputs)]
    uses = Counter(names)
    return tuple(f"{name} ({n})" if uses[name] > 1 else name for n, name in enumerate(names))


def read_thresholds(checkpoint: Checkpoint) -> tuple[float, ...]:
    """Gives each label of a multi-label model a threshold, and other models none."""
    multi_label = checkpoint.config.get("problem_type") == MULTIPLE
    return (THRESHOLD,) * checkpoint.outputs if multi_label else ()


def is_regressor(checkpoint: Checkpoint) -> bool:
    checkpoint.config.require("problem_type", None, SINGLE, MULTIPLE, "regression")
    problem, outputs = checkpoint.config.get("problem_type"), checkpoint.outputs
    if problem == "regression" and outputs > 1:
        raise InputError(
            f"{checkpoint.name} has problem_type='regression' with {outputs} outputs. "
            "Only one is supported."
        )
    return outputs == 1 and problem != MULTIPLE
