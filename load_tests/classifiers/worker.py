"""Our series classifier, in a process of its own as the peer is.

Each line of standard input is a JSON list: a method of `Worker`, then its arguments.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import seqserve


class Worker:
    def open(self, training: str, folder: str, arrays: str) -> list[str]:
        """Trains with the defaults, unless `folder` has the model. Gives each item's label."""
        if not Path(folder).exists():
            command = [sys.executable, "-m", "seqserve", "train", "classifier", training]
            subprocess.run([*command, "--out", folder], check=True, stdout=sys.stderr)
        self.model = seqserve.load(folder, device="cpu", threads=1)
        with np.load(arrays) as items:
            self.items = list(items.values())
        return [each["label"] for each in self.model.classify(self.items)["predictions"]]

    def predict(self, count: int, size: int) -> None:
        """The first `count` items, with `size` in each call."""
        for start in range(0, count, size):
            self.model.classify(self.items[start : start + size])


if __name__ == "__main__":
    classifier = Worker()
    for method, *arguments in map(json.loads, sys.stdin):
        print(json.dumps(getattr(classifier, method)(*arguments)), flush=True)
