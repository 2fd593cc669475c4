import numpy as np

from seqserve.runtime.plan import Plan, Rows, blocks, collate, complete


def rows(count, width, first=0):
    values = np.arange(first, first + count, dtype=float)[:, None] * np.ones(width)
    return Rows({"x": values, "lengths": np.full(count, width)}, count, width)


def plan_of(*each):
    def runs():
        outputs = []
        for block in each:
            outputs += (yield block)["first"].tolist()
        return outputs

    return Plan(runs(), sum(block.tokens for block in each))


def first_values(inputs):
    return {"first": inputs["x"][:, 0]}


def test_collate_pads_on_the_right():
    inputs = collate([rows(2, 1, first=1), rows(1, 3, first=5)])
    assert inputs["x"].tolist() == [[1, 0, 0], [2, 0, 0], [5, 5, 5]]
    assert inputs["lengths"].tolist() == [1, 1, 3]


def test_a_run_keeps_to_its_budget_and_drops_no_row():
    sizes = []

    def run(inputs):
        sizes.append(len(inputs["x"]))
        return first_values(inputs)

    assert complete(run, plan_of(rows(7, 4), rows(1, 50, first=7)), 12) == list(range(8))
    assert sizes == [3, 3, 1, 1]


def test_blocks_count_padding():
    found = [(each.tolist(), width) for each, width in blocks(np.array([50, 2, 3, 3, 9]), 36)]
    assert found == [([0], 50), ([1, 2, 3, 4], 9)]
