"""A trained text classifier with its early exits, without them, and in the peers' INT8.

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

Call = Callable[[Sequence[str]], Any]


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


def open_peers(model: seqserve.Model, training: Sequence[str], folder: Path) -> dict[str, Call]:
    """Converts the weights unless that was done, and gives each peer's fastest form."""
    from .pretrained import text_peers  # it reads the CPU's features at its import

    folder.mkdir(exist_ok=True)
    bundle, task = model.bundle.folder, cast(TextInput, model.task)
    samples = text_peers.samples(bundle, spread(training, CALIBRATION_TEXTS))
    if not (folder / "openvino-INT8.xml").exists():
        text_peers.convert_openvino(text_peers.Trained(bundle).eval(), samples, folder)
    if not (folder / "Attention.onnx").exists():
        with text_peers.quietly():
            text_peers.write_fused_forms(bundle, folder)
    forms: dict[str, list[Call]] = {}
    for peer, _, run in text_peers.recipes(bundle, folder):
        calls = (partial(classify_in_peer, task, run, size) for size in PEER_BATCHES)
        forms.setdefault(peer, []).extend(calls)
    texts = spread(training, TRIED_TEXTS)
    return {
        peer: min(calls, key=lambda call: min(turn(partial(call, texts)) for _ in range(2)))
        for peer, calls in forms.items()
    }


def time_calls(
    ours: dict[str, Call], peers: dict[str, Call], requests: list[list[str]]
) -> dict[str, float]:
    """Gives the µs for a text in each call, and our ratio to the fastest peer."""

    def ask_all(call: Call) -> list[object]:
        return list(map(call, requests))

    jobs = {name: partial(ask_all, call) for name, call in (ours | peers).items()}
    seconds = interleave(jobs, 0)
    count = sum(map(len, requests))
    found = {name: round(1e6 * each / count) for name, each in seconds.items()}
    return found | {"speedup": round(min(seconds[peer] for peer in peers) / seconds["exits"], 2)}


def main(
    name: Annotated[Literal["banking77", "clinc150"], typer.Argument()],
    folder: Annotated[Path, typer.Argument(help="As `load_tests.texts --out` trained it.")],
    data: Annotated[Path, typer.Option(envvar="SEQSERVE_DATA", help="The public data sets.")],
    texts: Annotated[int, typer.Option(help="Of the test split, to time.")] = 800,
    scores: Annotated[bool, typer.Option("--scores", help="Score the split instead.")] = False,
) -> None:
    """Prints lines of JSON. The peers' files are kept beside the model's folder."""
    print(f"{cpu_name()}, kernels on {kernels.active_isa()}; {hold_peers()}.", file=sys.stderr)
    model = seqserve.load(folder, device="cpu", precision="int8", threads=1)
    training, test = (read_split(name, data, split) for split in ("train", "test"))
    peers = open_peers(model, list(training["text"]), folder.with_name(f"{folder.name}-peers"))
    print(json.dumps({"exits": model.task.contract.exits_reason}))
    ours, known = {"exits": model, "whole": skip_exits(model)}, test.query("label != 'oos'")
    if scores:
        print(json.dumps({key: score_answers(each, test) for key, each in ours.items()}))
        for peer, call in peers.items():
            labels = [label for label, _ in call(list(known["text"]))]
            print(json.dumps({peer: f"accuracy {np.mean(known['label'] == labels):.4f}"}))
        return
    calls: dict[str, Call] = {key: each.classify for key, each in ours.items()}
    some = spread(list(known["text"]), texts)
    cases = {"one call": [some], "a call for each": [[text] for text in some[:LONE_TEXTS]]}
    if len(known) < len(test):
        cases["one call, with out-of-scope texts"] = [spread(list(test["text"]), texts)]
    for case, requests in cases.items():
        print(json.dumps({case: time_calls(calls, peers, requests)}), flush=True)


if __name__ == "__main__":
    typer.run(main)
