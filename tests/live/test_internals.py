"""What a server cannot show in a test's time: ten thousand keys, and the passing of a week."""

from contextlib import closing

import pyarrow as pa

from seqserve.live.pairs import ACTUALS, ANSWERS
from seqserve.live.store import Store
from seqserve.live.tallies import score_versions
from seqserve.runtime.bundle import Canary
from seqserve.served import goes_to_canary


def test_a_canary_gets_its_share_of_keys_and_keeps_them_as_it_grows():
    def chosen(version, share):
        canary = Canary(version=version, share=share)
        return {key for key in range(10_000) if goes_to_canary(canary, b"shop-%d" % key)}

    assert 900 < len(chosen("2", 0.1)) < 1100
    assert chosen("2", 0.1) < chosen("2", 0.5)
    assert len(chosen("2", 0.1) & chosen("3", 0.1)) < 200


def test_live_scores_forget_what_is_a_week_older_than_the_newest(tmp_path):
    store = Store(tmp_path / "record.db", create=True)

    def add(id, day, actual):
        key = {"model": "m", "id": id, "channel": "", "clock": "", "version": "1", "label": "a"}
        blank = {f.name: 0 if pa.types.is_floating(f.type) else "" for f in (*ANSWERS, *ACTUALS)}
        row = blank | key | dict.fromkeys(("answered", "received"), day * 86_400)
        if actual != "corrected":
            store.add_answers(pa.Table.from_pylist([row], ANSWERS))
        store.add_actuals(pa.Table.from_pylist([row | {"label": actual}], ACTUALS))
        live = score_versions(store.read_tallies())["m", "1"]
        return live["pairs"], live["accuracy"]

    with closing(store):
        assert add("old", 100, "a") == (1, 1)
        assert add("newer", 106, "b") == (2, 0.5)
        assert add("newest", 107, "b") == (2, 0)
        assert add("old", 108, "corrected") == (2, 0)
