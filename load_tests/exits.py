"""A trained text classifier with its early exits, without them, and in OpenVINO.

Each is timed on one thread over the whole call, from a list of texts to their answers.
"""

import json
import sys
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import typer
from scipy.special import softmax

import seqserve
from seqserve.core.arrays import Array, Tensors
from seqserve.core.panel import offsets_of, pad_rows
from seqserve.encoder.input import NO_EXIT
from seqserve.encoder.text import TextInput
from seqserve.encoder.tokens import join_lists
from seqserve.runtime import kernels

from .hardware import cpu_name, hold_peers
from .texts import read_split, score_answers
from .timing import interleave, turn

PEER_BATCHES = (8, 32, 128)
CALIBRATION_TEXTS, TRIED_TEXTS, LONE_TEXTS = 32, 256, 128

Call = Callable[[Sequence[str]], object]


def skip_exits(model: seqserve.Model) -> seqserve.Model:
    whole = copy(model)
    whole.run_graph = lambda inputs: model.run_graph(
        inputs | {"depth": np.array([NO_EXIT], np.int32)}
    )
    return whole


def classify_in_peer(
    task: TextInput, run: Callable[[Tensors], Array], size: int, texts: Sequence[str]
) -> list[tuple[str, float]]:
    """Gives only each text's label and confidence, from batches of similar lengths."""
    ids = [each.ids for each in task.tokenizer.encode_batch_fast(texts)]
    lengths, tokens = np.fromiter(map(len, ids), np.int32), join_lists(ids)
    firsts, order = offsets_of(lengths), np.argsort(lengths)
    logits = np.empty((len(texts), len(task.contract.labels)), np.float32)
    for rows in np.split(order, range(size, len(order), size)):
        padded = pad_rows(tokens, firsts[rows], lengths[rows[-1]])
        logits[rows] = run({"ids": padded, "lengths": lengths[rows]})
    shares = softmax(logits / task.contract.temperature, axis=1)
    labels = map(task.contract.labels.__getitem__, shares.argmax(1).tolist())
    return list(zip(labels, shares.max(1).tolist(), strict=True))


def spread(texts: Sequence[str], count: int) -> list[str]:
    return [texts[n] for n in np.random.default_rng(0).permutation(len(texts))[:count]]


def open_peer(model: seqserve.Model, training: Sequence[str], folder: Path) -> tuple[str, Any]:
    """Converts the weights unless that was done, and gives OpenVINO's fastest form."""
    from .pretrained import text_peers  # it reads the CPU's features at its import

    if not (folder / "openvino-INT8.xml").exists():
        folder.mkdir(exist_ok=True)
        bundle = model.bundle.folder
        samples = text_peers.samples(bundle, spread(training, CALIBRATION_TEXTS))
        text_peers.convert_openvino(text_peers.Trained(bundle).eval(), samples, folder)
    task, texts = cast(TextInput, model.task), spread(training, TRIED_TEXTS)
    calls = {
        f"{form}, batches of {size}": partial(classify_in_peer, task, run, size)
        for _, form, run in text_peers.openvino_recipes(folder)
        for size in PEER_BATCHES
    }
    jobs = {name: partial(call, texts) for name, call in calls.items()}
    best = min(jobs, key=lambda name: min(turn(jobs[name]) for _ in range(2)))
    return best, calls[best]


def time_calls(calls: dict[str, Call], requests: list[list[str]]) -> dict[str, float]:
    """Gives the µs for a text in each call, and our ratio to OpenVINO."""

    def ask_all(call: Call) -> list[object]:
        return list(map(call, requests))

    seconds = interleave({name: partial(ask_all, call) for name, call in calls.items()}, 0)
    count = sum(map(len, requests))
    found = {name: round(1e6 * each / count) for name, each in seconds.items()}
    return found | {"speedup": round(seconds["OpenVINO"] / seconds["exits"], 2)}


def main(
    name: Annotated[Literal["banking77", "clinc150"], typer.Argument()],
    folder: Annotated[Path, typer.Argument(help="As `load_tests.texts --out` trained it.")],
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    texts: Annotated[int, typer.Option(help="Of the test split, to time.")] = 800,
    scores: Annotated[bool, typer.Option("--scores", help="Score the split instead.")] = False,
) -> None:
    """Prints lines of JSON. OpenVINO's files are kept beside the model's folder."""
    print(f"{cpu_name()}, kernels on {kernels.active_isa()}; {hold_peers()}.", file=sys.stderr)
    model = seqserve.load(folder, device="cpu", precision="int8", threads=1)
    training, test = (read_split(name, data, split) for split in ("train", "test"))
    form, peer = open_peer(model, list(training["text"]), folder.with_name(f"{folder.name}-peers"))
    print(json.dumps({"OpenVINO": form, "exits": model.task.contract.exits_reason}))
    ours, known = {"exits": model, "whole": skip_exits(model)}, test.query("label != 'oos'")
    if scores:
        print(json.dumps({key: score_answers(each, test) for key, each in ours.items()}))
        labels = [label for label, _ in peer(list(known["text"]))]
        print(json.dumps({"OpenVINO": f"accuracy {np.mean(known['label'] == labels):.4f}"}))
        return
    calls = {key: each.classify for key, each in ours.items()} | {"OpenVINO": peer}
    some = spread(list(known["text"]), texts)
    cases = {"one call": [some], "a call for each": [[text] for text in some[:LONE_TEXTS]]}
    if len(known) < len(test):
        cases["one call, with out-of-scope texts"] = [spread(list(test["text"]), texts)]
    for case, requests in cases.items():
        print(json.dumps({case: time_calls(calls, requests)}), flush=True)


if __name__ == "__main__":
    typer.run(main)
