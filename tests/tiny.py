"""Small generated data files, and the models that the command line makes from them in seconds."""

from functools import cache

import numpy as np
import pandas as pd
from filelock import FileLock
from typer.testing import CliRunner

from seqserve.cli.main import build_app

make_app = cache(build_app)

SMALL = "[encoder]\nwidth = 32\nheads = 2\nff_width = 64\nlayers = 1\n"
PRAISE = ["charming", "superb", "warm", "clever", "a delight"]
COMPLAINTS = ["dull", "late", "broken", "clumsy", "a mess"]
THINGS = ["film", "parcel", "meal", "hotel room", "app", "second half"]


def run(*arguments, piped=None):
    """Runs `seqserve` in this process, and gives its `stdout` and `stderr`. Errors are raised."""
    arguments = [str(each) for each in arguments]
    result = CliRunner().invoke(make_app(arguments[0]), arguments, piped, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def command(*arguments):
    return run(*arguments).stdout


def once(folder, make, *arguments, **keywords):
    """`make(folder, ...)`, unless another of pytest's workers has made it."""
    made = folder.with_suffix(".made")
    with FileLock(folder.with_suffix(".lock")):
        if not made.exists():
            make(folder, *arguments, **keywords)
            made.touch()
    return folder


def train(task, table, out, *flags):
    table.to_csv(file := out.with_suffix(".csv"), index=False)
    (config := out.with_suffix(".toml")).write_text(SMALL)
    command("train", task, file, "--out", out, "--config", config, *flags)
    return out


def series_classifier(out, channels=("value",)):
    rng, steps, tables = np.random.default_rng(0), np.arange(64), []
    for index, label in enumerate(["sine", "square"] * 20):
        wave = np.sin(2 * np.pi * (steps / 16 + rng.random()))
        wave = wave if label == "sine" else np.sign(wave)
        values = {name: (wave + rng.normal(0, 0.1, 64)).round(3) for name in channels}
        tables.append(pd.DataFrame({"id": index, **values, "label": label}))
    return train("classifier", pd.concat(tables), out, "--epochs", 10)


def sales(months=180):
    steps = np.arange(months)
    noise = np.random.default_rng(0).normal(0, 1, months)
    values = 100 + steps / 4 + 20 * np.sin(2 * np.pi * steps / 12) + noise
    dates = pd.date_range("2010-01-01", periods=months, freq="MS")
    return pd.DataFrame({"date": dates, "sales": values.round(2)})


def forecaster(out):
    return train("forecaster", sales(), out, "--horizon", 12, "--context", 48, "--epochs", 2)


def reviews():
    rows = [
        (f"{opening} {thing} was {word}.", label)
        for label, words in {"praise": PRAISE, "complaint": COMPLAINTS}.items()
        for word in words
        for thing in THINGS
        for opening in ("The", "I found that this", "Honestly, your")
    ]
    return pd.DataFrame(rows, columns=["text", "label"])


def text_classifier(out):
    return train("classifier", reviews(), out, "--epochs", 12)


def imported(source, out, *flags):
    command("import", source, "--out", out, *flags)
    return out
