"""STS-B with all-MiniLM-L6-v2, in INT8 and beside sentence-transformers."""

import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from scipy.stats import spearmanr

import seqserve
from seqserve.core.arrays import Array

from .hardware import cpu_name, hold_peers
from .timing import Job, interleave

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
PEER_BATCHES = (32, 128)  # it sorts the texts by length itself


def correlation(vectors: Array, scores: pd.Series) -> float:
    """`vectors` are of length 1: those of the first sentences, then those of the second."""
    first, second = np.split(vectors, 2)
    return float(spearmanr((first * second).sum(axis=1), scores).statistic)


def our_vectors(model: seqserve.Model, texts: list[str]) -> Array:
    return np.array([each["vector"] for each in model.embed(texts)["embeddings"]], np.float32)


def main(
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    model: Annotated[Path | None, typer.Option(help="An import of it, to save making one.")] = None,
    timed: Annotated[int, typer.Option(help="Sentences, spread over the file.")] = 690,
    seconds: float = 20,
) -> None:
    """Scores all test pairs, and times whole calls on one thread."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print(f"{cpu_name()}; {hold_peers()}")
    import torch
    from sentence_transformers import SentenceTransformer

    from seqserve.model_export import import_model

    torch.set_num_threads(1)
    pairs = pd.read_csv(data / "text/stsb/test.csv.gz", names=["first", "second", "score"])
    texts = [*pairs["first"], *pairs["second"]]
    some = texts[:: max(1, len(texts) // timed)]
    with tempfile.TemporaryDirectory() as folder:
        model = model or import_model(MINI_LM, Path(folder, "vectors")).folder
        ours = seqserve.load(model, device="cpu", precision="int8", threads=1)
        score = correlation(our_vectors(ours, texts), pairs["score"])
        print(f"Spearman in INT8 (the default is {ours.bundle.manifest.precision}): {score:.4f}")

        peers = {"fp32": SentenceTransformer(MINI_LM, device="cpu")}
        cosines = (our_vectors(ours, some[:64]) * peers["fp32"].encode(some[:64])).sum(axis=1)
        print(f"Least cosine to the peer's vectors: {cosines.min():.4f}")
        if torch.cpu.get_capabilities().get("avx512_bf16"):
            peers["bfloat16"] = SentenceTransformer(MINI_LM, device="cpu").to(torch.bfloat16)
        jobs: dict[str, Job] = {"seqserve": partial(our_vectors, ours, some)}
        for kind, peer in peers.items():
            for size in PEER_BATCHES:
                name = f"sentence-transformers, {kind}, batches of {size}"
                jobs[name] = partial(peer.encode, some, batch_size=size)
        times = interleave(jobs, seconds)
    for name, taken in times.items():
        print(f"{name}: {len(some) / taken:,.0f} sentences/s")
    print(f"Speed-up on the peer's best: {1 / times.pop('seqserve') * min(times.values()):.2f}")


if __name__ == "__main__":
    typer.run(main)
