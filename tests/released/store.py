"""Stores a tiny bundle of each task, with its answers: `python -m tests.released.store`.

Run it once for each new bundle format. What an earlier format stored is never changed.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd

import seqserve
from seqserve.model_export import (
    import_model,
    train_classifier,
    train_forecaster,
    train_regressor,
    train_tagger,
)
from seqserve.model_export.training import starters
from seqserve.runtime.bundle import FORMAT_VERSION
from tests import checkpoints, tiny
from tests.classification.test_entities import write_records
from tests.model_export.test_exits import SIZES, TEXTS, make_tickets

ENCODER = "[encoder]\nwidth = 16\nheads = 2\nff_width = 32\nlayers = 1\nmax_tokens = 64\n"
# Like the tagger's training texts. On others a tag may be a near tie, which rounding can flip.
NAMED = ["we saw Grace Hopper near New York today", "Ada then left Oslo with Zoë !", ""]


def ask(model, items):
    return getattr(model, model.task.route)(items)[model.main_route.reply_field]


def make_bundles(work, out):
    def train(trainer, name, table, settings, **flags):
        table.to_csv(file := work / f"{name}.csv", index=False)
        (config := work / f"{name}.toml").write_text(settings)
        trainer(file, out / name, config=config, epochs=4, **flags)

    rng = np.random.default_rng(0)
    waves = pd.DataFrame(
        np.sin(np.outer([1, 2] * 20, range(48)) / 4) + rng.normal(0, 0.3, (40, 48))
    )
    waves = waves.add_prefix("t").assign(label=["slow", "fast"] * 20)
    small = "[model]\nstem_width = 8\nfilters = 16\n"
    train(train_classifier, "series", waves, ENCODER + small)
    train(train_classifier, "text", tiny.reviews(), ENCODER)
    speeds = waves.assign(label=[1.0, 2.0] * 20 + rng.normal(0, 0.1, 40))
    train(train_regressor, "series-regressor", speeds, ENCODER + small, target="label")
    ratings = tiny.reviews().replace({"praise": "4.5", "complaint": "1.5"})
    train(train_regressor, "text-regressor", ratings, ENCODER, target="label")
    sales = tiny.sales().assign(promo=rng.integers(2, size=180))
    settings = ENCODER.replace("max_tokens = 64\n", '[model]\nhead = "decoder"\npatch = 6\n')
    flags = {"horizon": 12, "context": 36, "target": "sales", "future": "promo"}
    train(train_forecaster, "forecaster", sales, settings, **flags)
    sentences = checkpoints.save_sentence_model(work / "sentences", "modernbert", after=["Dense"])
    import_model(sentences, out / "embedder")
    import_model(checkpoints.save_vit(work / "vit"), out / "image")
    for family in ("bolt", "2"):
        name = f"chronos-{family}"
        import_model(checkpoints.save_chronos(work / name, family, layers=1), out / name)
    make_zero_shot(work / "chronos-2", out / "zero-shot")
    make_tagger(work, out / "tagger")
    make_deberta(work, out / "deberta")
    make_exits(out / "exits")
    make_hourly(out / "hourly")


def make_exits(out):
    config = SIZES | {"training": {"learning_rate": 4e-3, "batch_size": 64}}
    train_classifier(make_tickets(2400, seed=0), out, config=config, epochs=2)


def make_hourly(out):
    """Twelve weeks of four series are enough for median profiles and the step network."""
    rng, times = np.random.default_rng(0), pd.date_range("2024-01-01", periods=12 * 168, freq="h")
    loads = rng.uniform(50, 150, (4, 1, 168)) * rng.normal(1, 0.05, (4, 12, 168))
    table = pd.DataFrame(loads.reshape(4, -1).T, times).melt(var_name="id", ignore_index=False)
    encoder = {"width": 16, "heads": 2, "ff_width": 32, "layers": 1}
    train_forecaster(table, out, config={"encoder": encoder}, horizon=6, epochs=1)


def make_deberta(work, out):
    """An embedder has no label to tie, and its last layer computes the first token alone."""
    source = checkpoints.save_sentence_model(
        work / "deberta", "deberta-v2", pooling="cls_token", after=["Normalize"]
    )
    import_model(source, out)


def make_tagger(work, out):
    train_tagger(write_records(work / "marked.jsonl", 400, 0), out, base="scratch", epochs=8)


def make_zero_shot(checkpoint, out):
    """Makes the starter from a tiny Chronos-2, with a few updates of its small network."""
    with patch.object(starters.ShortSeriesObjective, "steps_per_epoch", 1):
        starters.make_zero_shot(str(checkpoint), out)


def store_answers(folder):
    models = {each: seqserve.load(folder, precision=each) for each in ("fp32", "int8")}
    task = models["fp32"].task
    items = {"tagger": NAMED, "exits": TEXTS[1:4]}.get(folder.name) or task.probes()[:3]
    answers = {precision: ask(model, items) for precision, model in models.items()}
    (folder / "answers.json").write_text(json.dumps({"items": items, **answers}) + "\n")


def main():
    out = Path(__file__).with_name(f"format-{FORMAT_VERSION}")
    if out.exists():
        sys.exit(f"{out} is stored already.")
    with TemporaryDirectory() as work:
        make_bundles(Path(work), out)
    for folder in out.iterdir():
        store_answers(folder)


if __name__ == "__main__":
    main()
