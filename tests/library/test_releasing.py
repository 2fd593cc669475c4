import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import seqserve
from seqserve import InputError
from tests import tiny
from tests.versions import MEDIOCRE, STORED, WORSE, add_version, read_manifest, write_new_waves


@pytest.fixture
def model(series_bundle, tmp_path):
    """Three versions that take the same requests."""
    for version in (1, 2, 3):
        add_version(tmp_path / "waves", version, series_bundle)
    return tmp_path / "waves"


def describe(model):
    return json.loads(tiny.command("info", model, "--json"))


def served(model):
    return describe(model)["served"]


def held(model):
    return {each["version"]: each["reason"] for each in describe(model)["held"]}


def change_columns(**roles):
    columns = read_manifest(STORED / "forecaster")["contract"]["columns"]
    return "forecaster", {"columns": columns | roles}


SALES, ANY = ("forecaster", {}), ("chronos-bolt", {})  # the first knows `promo` in advance
LONE = change_columns(future=[], channels=["sales"])
PAST = change_columns(future=[], past=["promo"])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (SALES, SALES, None),
        (SALES, ("forecaster", {"frequency": None}), None),
        (LONE, change_columns(future=[], targets=["units"], channels=["units"]), None),
        (LONE, ANY, None),
        (ANY, LONE, "not any channels"),
        (LONE, ("series", {}), "on /classify, not sequences on /forecast"),
        (("series", {}), ("text", {}), "takes texts"),
        (SALES, change_columns(channels=["promo", "sales"]), "promo, sales, not sales, promo"),
        (PAST, ANY, "past covariates are none, not promo"),
        (SALES, change_columns(future=["offer"]), "known in advance are offer"),
        (SALES, ("forecaster", {"frequency": "1h"}), "steps are 1h, not 1M"),
    ],
)
def test_what_counts_as_a_change_of_the_inputs(old, new, said, tmp_path):
    for version, (source, change) in enumerate((old, new), 1):
        add_version(tmp_path / "model", version, STORED / source, **change)
    found = held(tmp_path / "model")
    assert found == {} if said is None else said in found["2"]


def test_only_versions_that_take_the_same_requests_go_live_by_themselves(
    model, series_bundle, channels_bundle
):
    add_version(model, 4, channels_bundle)
    add_version(model, 5, channels_bundle)
    assert served(model) == "3"
    assert "the channels x, y, z, not value" in held(model)["5"]
    assert "held back: it takes the channels" in tiny.command("info", model)
    assert seqserve.load(model).bundle.version == "3"
    add_version(model, 6, series_bundle)
    assert (served(model), held(model)) == ("6", {})

    with pytest.raises(InputError, match="cannot share the requests"):
        seqserve.promote(model, 5, canary=0.1)
    assert "Its clients must change" in seqserve.promote(model, 5)
    assert served(model) == "5"


def test_python_the_commands_and_info_follow_a_promotion(model, series_bundle):
    assert tiny.command("promote", model, 2) == "Version 2 of waves is served.\n"
    add_version(model, 4, series_bundle)
    assert served(model) == seqserve.load(model).bundle.version == "2"
    assert seqserve.load(model, version=4).bundle.version == "4"
    tiny.command("promote", model, 4, "--canary", "25%")
    assert "version 4, for 25% of requests" in tiny.command("info", model)
    found = describe(model)
    assert (found["version"], found["served"], found["chosen"]) == ("2", "2", "promoted")
    assert found["held"] == [{"version": "3", "reason": "it is not promoted"}]


def test_rollback_ends_a_canary_and_then_retraces_what_was_served(model):
    seqserve.promote(model, 1)
    seqserve.promote(model, 2, canary=0.5)
    assert "canary of version 2 has ended" in tiny.command("rollback", model)
    assert (served(model), describe(model)["canary"]) == ("1", None)
    (model / "2/cpu-fp32.onnx").write_bytes(b"damaged")
    for expected in "31":
        seqserve.rollback(model)
        assert served(model) == expected
    with pytest.raises(InputError, match="No earlier version"):
        seqserve.rollback(model)


def test_a_version_that_went_live_by_itself_is_set_against_the_one_before(model):
    assert "version 2 the rest" in seqserve.promote(model, 3, canary=0.1)
    assert (served(model), describe(model)["canary"]["version"]) == ("2", "3")


def test_only_a_win_promotes(series_bundle, tmp_path):
    model, file = tmp_path / "waves", write_new_waves(tmp_path)
    for version, change in enumerate([MEDIOCRE, MEDIOCRE, WORSE], 1):
        add_version(model, version, series_bundle, **change)
    with pytest.raises(InputError, match=r"loses to waves/2.*now version 2 answers"):
        seqserve.promote(model, 3, if_better=file)
    assert (served(model), describe(model)["chosen"]) == ("2", "newest")
    seqserve.promote(model, 3, canary=0.5)
    with pytest.raises(InputError, match="now version 2 answers"):
        seqserve.promote(model, 3, if_better=file)
    assert describe(model)["canary"] is None
    with pytest.raises(InputError, match="cannot be told from"):
        seqserve.promote(model, 1, if_better=file)

    add_version(model, 4, series_bundle)
    with pytest.raises(InputError, match="trained on these rows, so they prove nothing"):
        seqserve.promote(model, 4, if_better=series_bundle.with_suffix(".csv"))
    with pytest.raises(InputError, match="changed meanwhile"):
        seqserve.promote(model, 4, if_better=file, show=lambda _: seqserve.rollback(model))
    assert "waves/4 beats waves/1" in tiny.command(
        "promote", model, 4, "--if-better", file, "--label", "label"
    )
    assert served(model) == "4"


def test_a_folder_with_a_pin_serves_nothing_until_a_promotion(model):
    (model / "PINNED").write_text("1\r\n", "utf-8-sig")
    for call in (seqserve.load, seqserve.rollback, lambda model: tiny.command("info", model)):
        with pytest.raises(InputError, match=r"Run `seqserve promote \S+waves 1`"):
            call(model)
    seqserve.promote(model, 1)
    assert seqserve.load(model).bundle.version == "1"


def test_load_passes_over_a_damaged_version_as_the_service_does(model):
    (model / "3/weights.safetensors").write_bytes(b"")
    (model / "4").mkdir()  # a copy that has just begun
    assert seqserve.load(model).bundle.version == "2"


def test_with_follow_later_versions_go_live_and_earlier_ones_do_not(model, series_bundle):
    tiny.command("promote", model, 1, "--follow")
    assert (served(model), list(held(model))) == ("1", ["2", "3"])
    add_version(model, 4, series_bundle)
    assert (served(model), held(model)) == ("4", {})
    assert "Version 1 of waves is served" in seqserve.rollback(model)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((7,), "It has 1, 2, 3"),
        (("../2",), "has no version"),
        ((1,), "does not match its checksum"),
        ((2, "--canary", "10"), "between 0 and 1"),
        ((2, "--canary", "nan"), "between 0 and 1"),
        ((2, "--canary", "some"), "Give a share"),
        ((2, "--canary", "0.1", "--follow"), "Leave out --follow"),
        ((2, "--horizon", 3), "only apply with --if-better"),
    ],
)
def test_a_mistake_changes_nothing(model, arguments, said):
    (model / "1/cpu-fp32.onnx").write_bytes(b"damaged")
    with pytest.raises(InputError, match=said):
        tiny.command("promote", model, *arguments)
    assert not (model / "release.json").exists()


def test_a_lost_state_is_an_error_and_never_means_the_newest(model):
    (model / "release.json").write_text('{"promoted": ["9"]}')
    with pytest.raises(InputError, match="was promoted, and is not there"):
        seqserve.load(model)
    seqserve.promote(model, 1)
    assert served(model) == "1"
    (model / "release.json").write_text('{"promoted": ["../other/1"]}')
    with pytest.raises(InputError, match="Delete it"):
        seqserve.load(model)


def test_a_deleted_version_falls_back_and_its_number_is_not_reused(model):
    seqserve.promote(model, 3)
    shutil.rmtree(model / "3")
    tiny.command("export", model)
    assert list(held(model)) == ["4"]
    assert served(model) == "2"


def test_writers_at_once_lose_no_move(model):
    def read_promoted():
        return json.loads((model / "release.json").read_text())["promoted"]

    (model / "release.json").write_text(json.dumps({"promoted": ["1", "2", "3"] * 11}))
    with ThreadPoolExecutor(8) as threads:
        moves = [threads.submit(seqserve.rollback, model) for _ in range(32)]
        while not moves[-1].done():
            assert read_promoted()  # never half written
    assert all(each.result() for each in moves)
    assert read_promoted() == ["1"]
