"""An expression on a graph's values computes what it does on NumPy's arrays."""

import numpy as np
import pytest

from seqserve.model_export.graph.builder import Builder, Operator

EXPRESSIONS = {
    "new axes": lambda x: x[:, None, :, None],
    "slices": lambda x: x[1:, :-1, 1:3],
    "from the back": lambda x: x[..., None, -2:],
    "an integer": lambda x: x[1, :, None, :2],
    "an array": lambda x: x[:, np.array([[2, 0]]), 1:],
    "numbers": lambda x: (3 - x) * 2 // 1 % 5,
    "an array on the left": lambda x: np.arange(4, dtype=x.dtype) * -x,
    "conditions": lambda x: ~(x < -5) & (x >= -9) | (x > -2),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_values_follow_numpy(name, dtype):
    x, expression = -np.arange(24, dtype=dtype).reshape(2, 3, 4), EXPRESSIONS[name]
    (found,) = Operator("ExampleV1", lambda x: [expression(x)])(x)
    np.testing.assert_array_equal(found, expression(x), strict=True)


def test_a_fraction_beside_whole_numbers_is_refused_and_not_rounded():
    with pytest.raises(TypeError, match="Cannot cast"):
        Builder().input("lengths", np.int32, ["batch"]) * 0.5
