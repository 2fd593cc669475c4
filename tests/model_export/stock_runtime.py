"""Runs graphs as a program without seqserve would. Standard input and output are JSON lists."""

import json
import sys

import numpy as np
import onnxruntime


def run(path, series):
    """`series` are [steps, channels] each, with null for a missing value."""
    session = onnxruntime.InferenceSession(path)
    lengths = np.array([len(each) for each in series], np.int32)
    values = np.zeros((len(series), lengths.max(), len(series[0][0])))
    for row, each in zip(values, series, strict=True):
        row[: len(each)] = np.array(each, float)
    metadata = session.get_modelmeta().custom_metadata_map
    output, key = ("probabilities", "labels") if "labels" in metadata else ("quantiles", "levels")
    (answers,) = session.run([output], {"values": values, "lengths": lengths})
    return {key: json.loads(metadata[key]), output: answers.tolist()}


if __name__ == "__main__":
    json.dump([run(*job) for job in json.load(sys.stdin)], sys.stdout)
    assert "seqserve" not in sys.modules
