"""Times five text models and both Chronos models on one thread, beside their peers."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from seqserve.core.arrays import Array
from seqserve.io.entities import read_marked_texts
from seqserve.io.options import Reading
from seqserve.runtime import kernels
from seqserve.runtime.bundle import holds_bundle

from ..hardware import cpu_name, hold_peers


class Name(StrEnum):
    SENTIMENT = "sentiment"
    MINILM = "minilm"
    MPNET = "mpnet"
    NLI = "nli"
    NER = "ner"
    BOLT = "bolt"
    CHRONOS_2 = "chronos-2"


SOURCES = {
    Name.SENTIMENT: "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    Name.MINILM: "sentence-transformers/all-MiniLM-L6-v2",
    Name.MPNET: "sentence-transformers/all-mpnet-base-v2",
    Name.NLI: "cross-encoder/nli-deberta-v3-xsmall",
    Name.NER: "dslim/bert-base-NER",
    Name.BOLT: "amazon/chronos-bolt-small",
    Name.CHRONOS_2: "amazon/chronos-2",
}
LONG_SERIES = {Name.BOLT: 16, Name.CHRONOS_2: 4}
TUNING_SENTENCES = 300  # MiniLM has no head of its own, and gets one from a short fine-tuning


def read_texts(name: Name, data: Path) -> tuple[list[Any], Array | None]:
    """Reads real inputs for a text model, and for a sentiment model their classes."""
    if name is Name.NER:
        return list(read_marked_texts(data / "text/wnut17/test.conll.gz", Reading())), None
    if name in (Name.MPNET, Name.NLI):
        pairs = pd.read_csv(data / "text/stsb/test.csv.gz", names=["text", "pair", "score"])
        return pairs[["text", "pair"] if name is Name.NLI else ["text"]].to_dict("records"), None
    table = pd.read_csv(data / "text/sst2/dev.tsv", sep="\t", quoting=3)
    return [{"text": text} for text in table["sentence"]], table["label"].to_numpy()


def prepare_files(name: Name, data: Path, bundle: Path, peers: Path) -> None:
    """Makes the bundle and the peers' files, unless they are there."""
    from seqserve.model_export import import_model, train_classifier

    from . import text_peers

    if name is Name.MINILM and not holds_bundle(bundle):
        table = pd.read_csv(data / "text/sst2/train.tsv", sep="\t", quoting=3)
        some = table.sample(TUNING_SENTENCES, random_state=0)
        train_classifier(some, bundle, base=SOURCES[name], epochs=1)
    elif not holds_bundle(bundle):
        import_model(SOURCES[name], bundle)
    if name in LONG_SERIES or (peers / "openvino-INT8.xml").exists():
        return
    peers.mkdir(exist_ok=True)
    sentences = text_peers.samples(bundle, read_texts(name, data)[0])
    if name is Name.MINILM:
        text_peers.convert_openvino(text_peers.Trained(bundle).eval(), sentences, peers)
    else:
        text_peers.convert(SOURCES[name], bundle, sentences, peers)


def main(
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    names: Annotated[list[Name] | None, typer.Argument(help="By default, all.")] = None,
    files: Annotated[Path, typer.Option(help="Keeps the models.")] = Path("build/pretrained"),
    prepare: Annotated[bool, typer.Option("--prepare", help="Only fill --files.")] = False,
    fidelity: Annotated[
        int, typer.Option(help="Time nothing, and compare INT8 with fp32 on this many texts.")
    ] = 0,
    full: Annotated[bool, typer.Option("--full", help="Add texts' accuracy and memory.")] = False,
    batches: Annotated[int, typer.Option(min=1, help="Of 32 texts, for each text figure.")] = 3,
    seconds: Annotated[float, typer.Option(help="Of timing, for each Chronos figure.")] = 1,
) -> None:
    """Prints a line of JSON for each model. Each `speedup` is our ratio to the fastest peer."""
    print(f"{cpu_name()}, kernels on {kernels.active_isa()}; {hold_peers()}.", file=sys.stderr)
    from . import chronos, text_peers, texts  # a peer reads the CPU's features at its import

    for name in names or Name:
        bundle, peers = files / name, files / f"{name}-peers"
        prepare_files(name, data, bundle, peers)
        if prepare:
            continue
        if name in LONG_SERIES:
            found = chronos.compare(SOURCES[name], bundle, data, LONG_SERIES[name], seconds)
        else:
            (items, truth), recipes = read_texts(name, data), text_peers.recipes(bundle, peers)
            if fidelity:
                some = items[:: max(1, len(items) // fidelity)][:fidelity]
                found = texts.measure_fidelity(SOURCES[name], bundle, some, recipes)
            else:
                found = texts.compare(bundle, items, recipes, truth if full else None, batches)
        print(json.dumps({name: found}), flush=True)


if __name__ == "__main__":
    typer.run(main)
