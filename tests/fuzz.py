"""Coverage-guided fuzzing of our parsers. Anything but a refusal is a crash. Needs `atheris`.

python -m tests.fuzz TARGET -max_total_time=60 -rss_limit_mb=2048 -timeout=10
"""

import gc
import json
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType

import atheris

import seqserve
from seqserve.core.console import progress
from seqserve.io.labelled import read_for_training
from seqserve.io.options import Reading
from seqserve.io.series import read_dataset
from seqserve.io.texts import read_labelled_texts
from seqserve.service.http.messages import decode_object
from seqserve.service.protocols.oip import read_request

BUNDLES = Path(__file__).parent.glob("released/format-*/*")
MODELS = [seqserve.load(each, threads=1) for each in BUNDLES]
ROUTES = [(model, route) for model in MODELS for route in model.routes]
ITEM = {
    "values": {"sales": [1.5, None, 3], "promo": [0, 1, 0]},
    "timestamps": ["2024-01-31", "2024-02-29", "2024-03-31T00:00"],
    "future": {"promo": [1, 0]},
}
HOURS = {"values": [[1], [2]], "timestamps": ["2022-10-30T02:00+02:00", "2022-10-30T02:00+01:00"]}
TENSOR = {"name": "a", "shape": [1, 2], "datatype": "BYTES", "parameters": {"binary_data_size": 10}}


def answer(file):
    for item in islice(decode_object(file.read_bytes()).values(), 3):
        for model, route in ROUTES:
            with suppress(seqserve.InputError):
                json.dumps(model.ask(route, [item]), allow_nan=False)


def tensors(file):
    body = file.read_bytes()
    read_request(body, b"%d" % (body.rfind(b"}") + 1))


def sequences(file):
    read_for_training(file, Reading())


# A file suffix, what reads it, and the inputs to start from.
TARGETS = {
    "ts": (
        ".ts",
        sequences,
        ["@timeStamps true\n@classLabel true a b\n@data\n(0,1),(1,?):(0,2):a"],
    ),
    "arff": (
        ".arff",
        sequences,
        [
            "@attribute x numeric\n@attribute c {a,b}\n@data\n1,a\n?,b",
            "@attribute r relational\n@attribute x real\n@end r\n"
            "@attribute c {a}\n@data\n'1\\n2',a",
        ],
    ),
    "labelled": (
        ".csv",
        sequences,
        [
            "id;time;x;label\na;1;2,5;p\na;2;3;p\nb;1;(4);q",
            "1\t.5\t2\n2\t3\tNaN",
            "x1,x2,class\n1,2,a",
        ],
    ),
    "forecast": (
        ".csv",
        lambda file: read_dataset(file, Reading()),
        [
            "Title\n\nunique_id,ds,y,w\na,2024-01-01 08:00,1,sun\na,2024-01-01 10:00,$2,rain",
            "year,month,y\n2020,1,5\n2020,Feb,6",
            "date,y\n13/01/24,1\n14/01/24,2\n16/01/24,",
            "date,y\n45304,1\n45305,2",
            "V1,V2,V3,V4\nH1,1,2,3\nH2,4,5,",
            "id,2020 Q1,2020 Q2,2020 Q3\na,1,2,3",
        ],
    ),
    "texts": (
        ".jsonl",
        lambda file: read_labelled_texts(file, Reading()),
        ['{"text": "a b", "label": 1}\n{"text": "c", "pair": null, "label": "x"}'],
    ),
    "items": (".json", answer, [json.dumps({"a": each}) for each in (ITEM, HOURS, "a text")]),
    "tensors": (".bin", tensors, [json.dumps({"inputs": [TENSOR]}) + "\1\0\0\0a\1\0\0\0b"]),
}


def instrument():
    """`atheris.instrument_imports` misses an editable install, whose import hook comes first."""
    for each in gc.get_objects():
        if type(each) is FunctionType and (each.__module__ or "").startswith("seqserve"):
            atheris.instrument_func(each)


def main():
    instrument()
    progress.quiet = True
    suffix, read, seeds = TARGETS[sys.argv[1]]
    with TemporaryDirectory() as corpus, TemporaryDirectory() as work:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_text(seed)

        def one_input(data):
            (file := Path(work, f"input{suffix}")).write_bytes(data)
            with suppress(seqserve.InputError):
                read(file)

        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
