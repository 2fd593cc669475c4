"""DistilBERT on SST-2's validation sentences, from token ids to class scores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import seqserve
from seqserve.data.arrays import Array, Tensors
from seqserve.tables.options import Reading
from seqserve.tables.texts import read_labelled_texts

from ..serving import processes
from ..timing import interleave, turn
from .sentiment_peers import USUAL_RECIPE, Run, padded, read_sentences, recipes

BATCH = 32
PEER_BATCHES = (1, 8, 32)  # after sorting the whole file by length
SCREENED = slice(400, 464)  # of the sorted sentences: each recipe's first, short timing


@dataclass(frozen=True)
class Job:
    """The sentences at `order`, in batches. Padding them is not timed."""

    run: Run
    order: Array
    batches: list[Tensors]

    def __call__(self) -> list[Array]:
        return [self.run(batch) for batch in self.batches]

    def labels(self) -> Array:
        found = np.concatenate([logits.argmax(1) for logits in self()])
        return np.asarray(found[np.argsort(self.order)])


def job(run: Run, sentences: Sequence[Array], order: Array, size: int) -> Job:
    groups = np.split(order, range(size, len(order), size))
    return Job(run, order, [padded([sentences[at] for at in group]) for group in groups])


def serving_memory(bundle: Path, file: Path) -> dict[str, float]:
    """The MB of a default `seqserve serve`, once it has answered the file in batches."""
    texts = [item["text"] for item in read_labelled_texts(file, Reading()).items]
    requests = [
        json.dumps({"texts": texts[start : start + BATCH]}).encode()
        for start in range(0, len(texts), BATCH)
    ]
    with processes.seqserve(bundle, first=requests[0]) as server:
        if not all(map(server.ask, requests)):
            raise RuntimeError("The service refused a request.")
        used = [process.memory_full_info() for process in server.family()]
    return {
        "all_processes": sum(each.pss for each in used) / 1e6,  # shared pages count once
        "largest_process": max(each.rss for each in used) / 1e6,
    }


def compare(bundle: Path, data: Path, peers: Path) -> dict[str, Any]:
    model = seqserve.load(bundle, device="cpu", precision="int8", threads=1)
    sentences, truth = read_sentences(bundle, data / "text/sst2/dev.tsv")
    in_order, by_length = np.arange(len(truth)), np.argsort([len(each) for each in sentences])

    def ours(batch: Tensors) -> Array:
        return model.session.run(batch)["logits"]

    jobs = {"seqserve": job(ours, sentences, in_order, BATCH)}
    best: dict[str, tuple[float, str, Job]] = {}
    for peer, name, run in recipes(bundle, peers):
        if name == USUAL_RECIPE:
            jobs["usual recipe"] = job(run, sentences, in_order, BATCH)
        for size in PEER_BATCHES:
            sample = job(run, sentences, by_length[SCREENED], size)
            run(sample.batches[0])
            seconds = turn(sample)
            if peer not in best or seconds < best[peer][0]:
                whole = job(run, sentences, by_length, size)
                best[peer] = seconds, f"{peer}: {name}, sorted batches of {size}", whole
    jobs |= {name: whole for _, name, whole in best.values()}

    labels = {name: each.labels() for name, each in jobs.items()}  # this also warms them up
    times = interleave(jobs, 0)
    found = {
        name: {"per_second": len(truth) / times[name], "accuracy": (labels[name] == truth).mean()}
        for name in jobs
    }
    for name in ("seqserve", "usual recipe"):
        alone = job(jobs[name].run, sentences, in_order, 1).labels()
        found[name]["labels_changed_by_batch"] = int((alone != labels[name]).sum())
    return {
        "speedup": min(times[name] for _, name, _ in best.values()) / times["seqserve"],
        "speedup_over_usual_recipe": times["usual recipe"] / times["seqserve"],
        "runs": found,
        "serving_mb": serving_memory(bundle, data / "text/sst2/dev.tsv"),
    }
