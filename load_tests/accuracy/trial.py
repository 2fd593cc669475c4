"""Every measurement on one data set. Finished ones are kept in its folder, and not made again."""

import json
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqserve import Model, load
from seqserve.core.arrays import Array
from seqserve.encoder.classify import CLASSIFY
from seqserve.encoder.input import NOVEL_DISTANCE
from seqserve.encoder.series import SeriesInput
from seqserve.evaluate.items import ClassHoldout, respell
from seqserve.evaluate.metrics import score_classifier
from seqserve.io.labelled import read_labelled
from seqserve.io.options import Reading
from seqserve.model_export import train_classifier
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.graph.framing import scale_item
from seqserve.model_export.training.job import Job, read_settings
from seqserve.model_export.training.series.data import ScaledSeries
from seqserve.model_export.training.series.trainer import SeriesTrainer

from ..workers import Ask
from .generated import EVENT_PLACES
from .networks import network_accuracy
from .rocket import save_arrays
from .sets import READING, files

EXPLAINED_ITEMS = 100
EVENT_REACH = 50  # steps from an event's usual place to the middle of a span that points at it


class Trial:
    def __init__(self, name: str, work: Path) -> None:
        self.name, self.folder = name, work / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.train, self.test = files(name, self.folder)
        self.reading: dict[str, Any] = READING.get(name, {})

    def kept(self, key: str, measure: Callable[[], Any]) -> Any:
        path = self.folder / f"{key}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def run(self, seed: int) -> SeriesTrainer:
        reading, settings = Reading(**self.reading), read_settings(seed=seed)
        return SeriesTrainer(Job(self.train, reading, settings))

    @cached_property
    def test_set(self) -> tuple[list[Array], Array]:
        """Each item's values in the user's units, and the classes."""
        contract = self.run(0).contract
        found = read_labelled(
            self.test, Reading(), SeriesInput(contract, CLASSIFY).describe_expected()
        )
        labels = respell(found.labels.tolist(), contract.labels)
        return found.arrays, np.array([*map(contract.labels.index, labels)])

    def ours(self, seed: int) -> dict[str, float]:
        def measure() -> dict[str, float]:
            start, out = time.process_time(), self.folder / f"seed-{seed}"
            bundle = train_classifier(self.train, out, seed=seed, **self.reading)
            seconds = time.process_time() - start
            int8, fp32 = (load(out, device="cpu", precision=each) for each in ("int8", "fp32"))
            holdout = ClassHoldout.read(int8.task, self.test, Reading())
            rows = holdout.predict(int8)
            scores = score_classifier(rows)
            found = {
                "int8": scores["accuracy"],
                **parts_alone(fp32, holdout.items, rows.actual),
                "calibration_error": scores["calibration_error"],
                "seconds": seconds,
                "int8_is_default": bundle.manifest.precision == "int8",
            }
            if self.name == "two-events":
                answers = int8.classify(holdout.spread(EXPLAINED_ITEMS), explain=True)
                found["explained"] = np.mean([*map(points_at_events, answers["predictions"])])
            return found

        return dict(self.kept(f"seqserve-{seed}", measure))

    def network(self, kind: str, seed: int) -> float:
        def measure() -> float:
            (values, targets), run = self.test_set, self.run(seed)
            scaled = [scale_item(each, run.contract) for each in values]
            return network_accuracy(kind, run, ScaledSeries(scaled, targets))

        return float(self.kept(f"{kind}-{seed}", measure))

    def multirocket(self, ask: Ask, seed: int) -> float:
        if not (path := self.folder / "arrays.npz").exists():
            (values, targets), data = self.test_set, self.run(0).data
            values = [*data.sequences.arrays, *values]
            known = data.targets.values
            save_arrays(path, values, np.concatenate([known, targets]), len(known))
        return float(ask("open", path, seed))


def parts_alone(model: Model, items: Sequence[object], truth: Array) -> dict[str, float]:
    """The accuracy of a model and of its two parts, and how many of these items look novel.

    The encoder's logits are the head's on the embedding, and the rest are the filter bank's.
    """
    runs = [model.run_graph(rows.inputs) for rows in model.task.first_rows(items)]
    outputs = {name: np.concatenate([each[name] for each in runs]) for name in runs[0]}
    weights = load_network(model.bundle).state_dict()
    encoder = outputs["embedding"] @ weights["head.weight"].numpy().T + weights["head.bias"].numpy()
    logits = {"fp32": outputs["logits"], "encoder": encoder, "bank": outputs["logits"] - encoder}
    found = {name: float(np.mean(each.argmax(1) == truth)) for name, each in logits.items()}
    if "bank.head.weight" not in weights:
        found["bank"] = np.nan
    found["flagged"] = float(np.mean(outputs["distance"] > NOVEL_DISTANCE))
    found["unusual"] = float(np.mean(outputs["distance"] > model.task.contract.novelty[95]))
    return found


def points_at_events(answer: dict[str, Any]) -> bool:
    """Whether each event has a span that outscores every span away from the events."""
    spans = answer["importance"]
    scores = np.array([span["score"] for span in spans])
    middles = np.array([(span["start"] + span["end"]) / 2 for span in spans])
    near = [np.abs(middles - place * spans[-1]["end"]) <= EVENT_REACH for place in EVENT_PLACES]
    return all(scores[each].max() > scores[~np.any(near, 0)].max() for each in near)
