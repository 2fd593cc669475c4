"""The models that `seqserve train` makes with no settings, and the same models for the peers."""

import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from onnx import inliner
from onnxruntime.quantization import QuantType, quantize_dynamic

import seqserve
from seqserve.core.arrays import Floats
from seqserve.forecaster.task import ForecastTask
from seqserve.runtime.session import kernel_library

from ..timing import Job, interleave
from . import subjects
from .peers.stock import Reply, Setup, StockModel

MONTHS, HORIZON = 96, 18
DATES = pd.date_range("2016-01-01", periods=MONTHS, freq="MS").strftime("%Y-%m-%d").tolist()


def monthly(count: int) -> Floats:
    """[count, MONTHS]: a level, a trend, a yearly cycle and noise, with two decimals."""
    rng, steps = np.random.default_rng(count), np.arange(MONTHS)
    trend, swing, phase = rng.uniform(0, 1, (3, count, 1))
    shape = 1 + trend * steps / MONTHS + swing * np.sin(2 * np.pi * (steps / 12 + phase)) / 4
    return np.asarray((1000 * (shape + rng.normal(0, 0.03, shape.shape))).round(2))


def dated_body(items: int) -> bytes:
    series = enumerate(monthly(items).tolist())
    sequences = [{"id": f"s{n}", "values": values, "timestamps": DATES} for n, values in series]
    return json.dumps({"sequences": sequences}).encode()


def monthly_table(count: int = 200) -> pd.DataFrame:
    ids = np.arange(count).repeat(MONTHS)
    return pd.DataFrame({"id": ids, "date": DATES * count, "value": monthly(count).ravel()})


def waves_table(count: int = 100) -> pd.DataFrame:
    waves = np.array(json.loads(subjects.body(count))["sequences"])
    waves[1::2] = np.sign(waves[1::2])
    labels = np.resize(subjects.LABELS, count).repeat(subjects.STEPS)
    ids = np.arange(count).repeat(subjects.STEPS)
    return pd.DataFrame({"id": ids, "value": waves.ravel(), "label": labels})


@dataclass(frozen=True)
class Subject:
    name: str  # as `seqserve train` spells it
    route: str
    body: Callable[[int], bytes]  # a request with this many items
    table: Callable[[], pd.DataFrame]  # to train on
    flags: tuple[str, ...] = ()

    def trained(self, models: Path, epochs: int | None) -> Path:
        """The model's folder. It is trained only if it is not there."""
        if not (out := models / self.name).exists():
            models.mkdir(parents=True, exist_ok=True)
            self.table().to_csv(file := out.with_suffix(".csv"), index=False)
            command = [sys.executable, "-P", "-m", "seqserve", "train", self.name]
            flags = [*self.flags, *(["--epochs", str(epochs)] if epochs else [])]
            subprocess.run([*command, file, "--out", out, *flags], stdout=sys.stderr, check=True)
        return out


CLASSIFIER = Subject("classifier", "/classify", subjects.body, waves_table)
FORECASTER = Subject(
    "forecaster", "/forecast", dated_body, monthly_table, (f"--horizon={HORIZON}",)
)


def graph_forms(version: Path, folder: Path) -> list[Path]:
    """The bundle's two graphs, and what ONNX Runtime's own quantizer makes of the fp32 one."""
    fp32, dynamic = version / "cpu-fp32.onnx", folder / f"{version.parent.name}-dynamic-int8.onnx"
    plain = inliner.inline_local_functions(onnx.load(fp32))
    quantize_dynamic(plain, dynamic, ["MatMul"], per_channel=True, weight_type=QuantType.QInt8)
    return [fp32, version / "cpu-int8.onnx", dynamic]


def fastest_setup(subject: Subject, path: Path, folder: Path, lend_kernels: bool) -> Setup:
    """The form of the graph, and the batch size, that are fastest on this machine."""
    model, items = seqserve.load(path, threads=1), json.loads(subject.body(32))["sequences"]
    task, (row,) = model.task, model.task.first_rows(items[:1])
    names = map(str, task.spec.levels) if isinstance(task, ForecastTask) else task.contract.labels
    constants = {name: (str(each.dtype), each[0].tolist()) for name, each in row.inputs.items()}
    del constants["values"]
    kernels = str(kernel_library()) if lend_kernels else None
    setup = partial(Setup, subject.route, constants=constants, names=list(names), kernels=kernels)
    graphs = graph_forms(model.bundle.folder, folder)
    setups = [setup(graph=str(graph), piece=piece) for graph in graphs for piece in (4, 32)]
    jobs: dict[str, Job] = {
        repr(each): partial(StockModel(each).answer, [items]) for each in setups
    }
    seconds = interleave(jobs, 2)
    return min(setups, key=lambda each: seconds[repr(each)])


def same_answers(ours: Reply, theirs: Reply) -> bool:
    """The same labels, or the same dates and a forecast within what INT8 changes."""
    if "predictions" in ours:
        pairs = zip(ours["predictions"], theirs["predictions"], strict=True)
        return all(a["label"] == b["label"] or abs(a["confidence"] - 0.5) < 0.05 for a, b in pairs)
    return all(
        a["timestamps"] == b["timestamps"] and np.allclose(a["point"], b["point"], rtol=0.02)
        for a, b in zip(ours["forecasts"], theirs["forecasts"], strict=True)
    )
