import numpy as np

from seqserve.model import batches
from seqserve.runtime.plan import Rows, collate


def rows(count, width, groups=None, key=None):
    groups = np.array(groups or [0] * count, np.int32)
    return Rows({"x": np.ones((count, width, 2), np.float32), "groups": groups}, count, width, key)


def test_collate_pads_on_the_right_and_keeps_series_apart():
    first = rows(4, 1, [0, 0, 1, 1])
    inputs = collate([first, rows(1, 3), rows(2, 2)])
    assert inputs["x"].sum((1, 2)).tolist() == [2, 2, 2, 2, 6, 4, 4]
    assert inputs["x"][0, :, 0].tolist() == [1, 0, 0]
    assert np.unique(inputs["groups"], return_inverse=True)[1].tolist() == [0, 0, 1, 1, 2, 3, 3]
    assert first.inputs["groups"].tolist() == [0, 0, 1, 1]


def test_batches_count_padding_and_never_mix_keys():
    waiting = enumerate([rows(1, 50), rows(1, 2), rows(1, 3, key="other"), rows(2, 3), rows(1, 9)])
    assert list(batches(list(waiting), 36)) == [[1, 3, 4], [0], [2]]
