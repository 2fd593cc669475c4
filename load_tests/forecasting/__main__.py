"""Scores the served graph on public sets, with no training and trained with default settings.

SEQSERVE_DATA=... python -m load_tests.forecasting [CASE...] [--only zero-shot|trained] [--earlier]

A CASE is a set, a rolling task such as epf_de-24, or `rolling` for all of those tasks.
"""

import argparse
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from typing import cast

import pandas as pd

from seqserve import Model, load
from seqserve.evaluate.backtest import Backtest
from seqserve.evaluate.scoring import read_holdout
from seqserve.forecaster.spec import Backtesting
from seqserve.io.options import Reading
from seqserve.model_export import train_forecaster
from seqserve.model_export.demo import PRETRAINED
from seqserve.model_export.export.bundle import load_network
from seqserve.model_export.export.verify import TorchModel
from seqserve.model_export.models.forecaster import Forecaster
from seqserve.model_export.training.starters import make_zero_shot
from seqserve.runtime.bundle import holds_bundle
from seqserve.task import Scores

from . import rolling
from .cases import CASES, HEADLINE, USUAL, Case
from .peers import CHECKED, PEERS, report_mlforecast, score_peer

ANCHORS = ("auto_theta", "auto_ets", "tirex", "chronos_bolt_small")
SCORES = ("mase", "wql", "coverage", "mean_bias", "mse", "mae")
HEADER = ("case", "model", "MASE / seasonal naive's", *SCORES, "notes")


def backtest_of(
    model: Model, case: Case, history: Path, test: Path | None, stride: int
) -> Backtest:
    flags = dict(case.flags)
    own = {name: flags.pop(name) for name in flags.keys() & Backtesting.model_fields.keys()}
    asked = Backtesting(horizon=case.horizon, test=test, season=case.season, **own)
    return cast(Backtest, read_holdout(model.task, history, Reading(stride=stride, **flags), asked))


def drop_transformer(model: Model) -> TorchModel:
    """Gives the same model with none of the Transformer's correction to the median."""
    network = cast(Forecaster, load_network(model.bundle))
    network.head.readout.scale_correction(0)
    return TorchModel(network, model.task)


def measure(name: str, data: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, Scores]]:
    case, folder = CASES[name], arguments.out / (f"{name}-earlier" if arguments.earlier else name)
    folder.mkdir(parents=True, exist_ok=True)
    history, test = case.files(data, folder, arguments.earlier)
    for kind in arguments.kinds:
        if kind == "zero-shot":
            path, stride, note = arguments.zero_shot, case.stride, ""
        else:
            path, stride, start = folder / "model", 1, time.process_time()
            options = {"config": {"model": case.model}, "seed": arguments.seed, **case.flags}
            path = train_forecaster(history, path, horizon=case.horizon, **options).folder
            note = f", trained in {time.process_time() - start:.0f} s"
        model = load(path, device="cpu", precision=arguments.precision, threads=1)
        backtest = backtest_of(model, case, history, test, stride)
        note = f"{model.session.precision}, {len(backtest.windows):,} windows{note}"
        yield kind, backtest.score(model) | {"notes": note}
        if kind == "trained" and arguments.ablation:
            scores = backtest.score(drop_transformer(model))
            yield "without the Transformer", scores | {"notes": "fp32"}
    if arguments.statsforecast and arguments.kinds and name in CHECKED:
        for peer in PEERS:
            scores = score_peer(arguments.statsforecast, peer, history, backtest)
            yield f"{peer} (run)", scores | {"notes": "StatsForecast, scored here"}


def published(name: str, data: Path) -> Iterator[tuple[str, Scores]]:
    table = pd.read_csv(data / "published.csv").rename(columns=str.lower)
    rows = {row["model"]: row for row in table[table["set"] == name].to_dict("records")}
    for model in filter(rows.__contains__, ANCHORS):
        baselines = {"seasonal_naive": rows["seasonal_naive"]}
        yield model, {**cast(Scores, rows[model]), "baselines": baselines, "notes": "published"}


def cell(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}" if value < 100 else f"{value:,.0f}"


def report(data: Path, names: list[str], arguments: argparse.Namespace) -> None:
    print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    headline: dict[str, list[float]] = defaultdict(list)
    for name in names:
        anchors = () if arguments.earlier else published(name, data)
        for model, scores in (*measure(name, data, arguments), *anchors):
            ratio = scores["mase"] / scores["baselines"]["seasonal_naive"]["mase"]
            cells = map(cell, [ratio, *map(scores.get, SCORES)])
            print(f"| {name} | {model} | {' | '.join(cells)} | {scores['notes']} |", flush=True)
            if name in HEADLINE:
                headline[model].append(ratio)
    print()
    for model, ratios in headline.items():
        if len(ratios) == len(HEADLINE):
            print(f"{model}: {geometric_mean(ratios):.4f} over {', '.join(HEADLINE)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--only", choices=["zero-shot", "trained", "mlforecast"])
    parser.add_argument("--earlier", action="store_true", help="scores the windows before the test")
    parser.add_argument("--sample", type=int, metavar="N", help="forecasts of each rolling task")
    parser.add_argument("--ablation", action="store_true", help="scores it with no Transformer too")
    parser.add_argument("--zero-shot", type=Path, help="a bundle to use, instead of importing one")
    parser.add_argument("--statsforecast", type=Path, metavar="PYTHON", help="one that has it")
    parser.add_argument("--mlforecast", type=Path, metavar="PYTHON", help="one that has it")
    parser.add_argument("--precision", choices=["int8", "fp32", "auto"], default="int8")
    parser.add_argument("--out", type=Path, help="keeps the models and the peers' forecasts")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not os.environ.get("SEQSERVE_DATA"):
        parser.error("set SEQSERVE_DATA to the folder of public data sets")
    data = Path(os.environ["SEQSERVE_DATA"], "forecasting")
    asked, tasks = arguments.cases or [*USUAL, "rolling"], rolling.read_tasks(data)
    if unknown := set(asked) - {*CASES, *tasks, "rolling"}:
        parser.error(f"there is no case {unknown.pop()}. The rolling tasks: {', '.join(tasks)}")
    cases = [name for name in asked if name in CASES]
    if arguments.earlier and not all(CASES[name].season for name in cases):
        parser.error("--earlier takes only panels and rolling tasks, as in m3_monthly rolling")
    arguments.kinds = [kind for kind in ("zero-shot", "trained") if arguments.only in (None, kind)]
    with TemporaryDirectory() as scratch:
        arguments.out = arguments.out or Path(scratch)
        arguments.zero_shot = arguments.zero_shot or arguments.out / "zero-shot"
        if "zero-shot" in arguments.kinds and not holds_bundle(arguments.zero_shot):
            make_zero_shot(PRETRAINED["zero-shot"], arguments.zero_shot)
        if cases:
            report(data, cases, arguments)
        if names := [name for name in tasks if name in asked or "rolling" in asked]:
            for kind in arguments.kinds:
                rolling.report(data, names, kind, arguments)
            if arguments.mlforecast:
                report_mlforecast(data, names, arguments)


if __name__ == "__main__":
    main()
