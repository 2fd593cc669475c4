"""A text model on real sentences: its speed from token ids to outputs, and its fidelity."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

import seqserve
from seqserve.core.arrays import Array, Tensors
from seqserve.encoder.entities import EntityOptions, find_words, join_entities
from seqserve.runtime.bundle import Precision

from ..operators import open_model, profile
from ..serving import processes
from ..timing import interleave, turn
from .text_peers import Reference, Run, padded, read_sentences

OURS = "seqserve"
BATCH = 32
PRECISIONS: tuple[Precision, ...] = ("fp32", "int8")
CHECKED_TEXTS = 10
PEER_BATCHES = (1, 8, 32)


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


def serving_memory(bundle: Path, texts: Sequence[object]) -> dict[str, float]:
    """The MB of a default `seqserve serve`, once it has answered the texts in batches."""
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


def best_recipes(
    recipes: Iterable[tuple[str, str, Run]], sentences: Sequence[Array], middle: Array
) -> dict[str, tuple[Run, int]]:
    """Each peer's fastest form and batch size, by one short timing on sentences of usual length."""
    best: dict[str, tuple[float, str, Run, int]] = {}
    for peer, name, run in recipes:
        for size in PEER_BATCHES:
            sample = job(run, sentences, middle, size)
            run(sample.batches[0])
            seconds = turn(sample)
            if peer not in best or seconds < best[peer][0]:
                best[peer] = seconds, f"{peer}: {name}, batches of {size}", run, size
    return {name: (run, size) for _, name, run, size in best.values()}


def run_graph(model: seqserve.Model) -> Run:
    """Gives our graph the form of a peer: ids and lengths in, and one array out."""
    output = "embedding" if model.task.serves == "embedder" else "logits"
    return lambda batch: model.session.run(add_types(model, batch))[output]


def add_types(model: seqserve.Model, batch: Tensors) -> Tensors:
    return batch | ({"types": 0 * batch["ids"]} if model.task.contract.types else {})


def measure_fidelity(
    source: str, bundle: Path, texts: Sequence[Any], recipes: Iterable[tuple[str, str, Run]]
) -> dict[str, Any]:
    """Compares our fp32 with `transformers` on a few texts, and everyone's INT8 with it on all.

    Each text runs alone, since ONNX Runtime rounds a whole batch to one scale.
    """
    exact, fast = (seqserve.load(bundle, precision=each, threads=1) for each in PRECISIONS)
    alone = [padded(rows.inputs["ids"]) for rows in exact.task.first_rows(texts)]
    expected = [run_graph(exact)(each)[0] for each in alone]
    reference, tokenizer = Reference(source, bundle).eval(), AutoTokenizer.from_pretrained(source)
    errors = []
    for at in range(0, len(texts), max(1, len(texts) // CHECKED_TEXTS)):
        ids = tokenizer(texts[at]["text"], texts[at].get("pair"), return_tensors="pt").input_ids
        theirs = reference(ids, torch.tensor(ids.shape[1:])).detach().numpy()[0]
        errors.append(np.abs(expected[at] - theirs).max())
    found: dict[str, Any] = {"off_transformers": float(max(errors)), "texts": len(texts)}
    for peer, name, run in [(OURS, "INT8", run_graph(fast)), *recipes]:
        actual = [run(each)[0].copy() for each in alone]
        found[f"{peer}: {name}"] = measure_agreement(exact.task, texts, expected, actual)
    return found


def measure_agreement(
    task: Any, texts: Sequence[Any], expected: Sequence[Array], actual: Sequence[Array]
) -> dict[str, float]:
    """Compares each text's vector, label or entities, given its two outputs."""
    if task.serves == "embedder":
        cosines = np.sum(np.multiply(expected, actual), 1)
        found = {"mean_cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}
        return found | {"cosine_above_0.99": float(np.mean(cosines > 0.99))}
    found = {"logit_error": float(np.abs(np.vstack(expected) - np.vstack(actual)).mean())}
    if task.serves == "classifier":
        return found | {"same_answer": np.mean(np.argmax(expected, 1) == np.argmax(actual, 1))}
    words = find_words(*task.encode_all(task.parse(texts), EntityOptions()))
    one, other = (
        set(map(tuple, join_entities(words, np.vstack(x)[words.tokens], task.contract)[0]))
        for x in (expected, actual)
    )
    return found | {"same_answer": 1 - len({span[0] for span in one ^ other}) / len(texts)}


def compare(
    bundle: Path,
    texts: Sequence[object],
    recipes: Iterable[tuple[str, str, Run]],
    truth: Array | None,
    batches: int,
) -> dict[str, Any]:
    """Times a few batches, spread over the texts by length. `truth` adds each peer's accuracy."""
    model = open_model(bundle)
    items = read_sentences(bundle, texts)
    sentences = [rows.inputs["ids"][0] for rows in items]
    by_length = np.argsort([len(each) for each in sentences], kind="stable")
    middles = (np.arange(batches) + 0.5) * len(sentences) // batches
    timed = by_length[middles.astype(int)[:, None] + np.arange(BATCH) - BATCH // 2]

    forms = best_recipes(recipes, sentences, timed[batches // 2])
    forms[OURS] = run_graph(model), BATCH
    jobs = {name: job(run, sentences, timed.ravel(), size) for name, (run, size) in forms.items()}
    for each in jobs.values():  # a peer prepares for each new shape
        each()
    rates = {name: timed.size / seconds for name, seconds in interleave(jobs, 0).items()}
    found: dict[str, Any] = {
        "speedup": round(rates[OURS] / max(rates[name] for name in rates.keys() - {OURS}), 2),
        "sentences_a_second": {name: round(rate, 1) for name, rate in rates.items()},
    }
    runs = [add_types(model, batch) for batch in jobs[OURS].batches]
    found |= profile(model, runs, [items[at] for at in timed.ravel()])
    if truth is not None:
        whole = {name: job(run, sentences, by_length, size) for name, (run, size) in forms.items()}
        found["accuracy"] = {name: (each.labels() == truth).mean() for name, each in whole.items()}
        found["serving_mb"] = serving_memory(bundle, texts)
    return found
