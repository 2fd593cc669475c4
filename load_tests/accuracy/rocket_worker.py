"""Runs aeon's MultiRocket for `rocket.py`, in aeon's own environment: it needs an older NumPy.

Each line of standard input is a JSON list: a method's name, then its arguments.
"""

import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np


class Worker:
    def open(self, data: str, seed: int) -> float:
        """Fits the model, unless it lies beside the data already, and gives its test accuracy."""
        joblib, stored = import_module("joblib"), Path(data).with_suffix(f".{seed}.joblib")
        with np.load(data) as arrays:
            self.test = arrays["test"]
            if not stored.exists():
                aeon = import_module("aeon.classification.convolution_based")
                model = aeon.MultiRocketClassifier(random_state=seed)
                model.fit(arrays["train"], arrays["train_targets"])
                joblib.dump((model, model.score(self.test, arrays["test_targets"])), stored)
        self.model, accuracy = joblib.load(stored)
        return float(accuracy)

    def predict(self, count: int) -> int:
        return len(self.model.predict(self.test[:count]))


if __name__ == "__main__":
    worker = Worker()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), flush=True)
