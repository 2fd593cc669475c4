import json
import shutil
import struct
from fnmatch import fnmatch
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model
from seqserve.model_export.export.verify import run_torch
from seqserve.model_export.pretrained import checkpoint, read_pretrained
from seqserve.model_export.pretrained.checkpoint import open_checkpoint
from tests.checkpoints import CORPUS, LABELS, save_sentence_model, save_text_model

PAIR = {"text": "Would you buy it again?", "pair": "The box was crushed."}
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def outputs(source, items, kind=transformers.AutoModelForSequenceClassification, limit=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = kind.from_pretrained(source).requires_grad_(False)
    limit = limit or (
        min(64, tokenizer.model_max_length) if model.config.hidden_size == 32 else 512
    )
    for item in items:
        texts = [item] if isinstance(item, str) else item.values()
        yield model(**tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt"))[0][
            0
        ]


def reference(source, items):
    labels = transformers.AutoConfig.from_pretrained(source).id2label.values()
    for logits in outputs(source, items):
        yield dict(zip(labels, logits.softmax(0).tolist(), strict=True))


def changed(source, folder, files):
    """A copy, with these JSON files added or updated."""
    shutil.copytree(source, folder)
    for name, content in files.items():
        old = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(
            json.dumps(old | content if isinstance(content, dict) else content)
        )
    return folder


def assert_same_logits(source, items):
    """Without an export, which takes far longer than the rest."""
    network, task = read_pretrained(open_checkpoint(str(source)))
    for rows, expected in zip(task.first_rows(items), outputs(source, items), strict=True):
        assert run_torch(network, rows.inputs)["logits"][0] == pytest.approx(expected, abs=1e-4)


def assert_agrees(source, out, items):
    answers = seqserve.load(out, precision="fp32").classify(items, window=False)["predictions"]
    for answer, expected in zip(answers, reference(source, items), strict=True):
        assert answer["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "mpnet", "deberta-v2"]
)
def test_fp32_agrees_with_transformers(family, tmp_path):
    source = save_text_model(tmp_path / "source", family)
    import_model(source, tmp_path / "model")
    assert_agrees(source, tmp_path / "model", [*CORPUS, PAIR])


@pytest.mark.hub
def test_distilbert_from_the_hub(tmp_path, data):
    bundle = import_model(DISTILBERT, tmp_path / "sentiment")
    assert len(bundle.manifest.source["revision"]) == 40
    assert (bundle.manifest.precision, bundle.manifest.checked_on) == ("int8", "probes")
    assert_agrees(DISTILBERT, tmp_path / "sentiment", CORPUS)

    model = seqserve.load(tmp_path / "sentiment")
    rows = model.backtest(data / "text/sst2/dev.tsv")
    assert rows.correct.mean() >= 0.907
    together = model.classify(rows.text[:32].tolist())["predictions"]
    assert together == [
        model.classify([item])["predictions"][0] for item in rows.text[:32].tolist()
    ]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"problem_type": "regression"}, "problem_type='regression' with 3 outputs"),
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class='BertJapaneseTokenizer'"),
        ({"is_decoder": True}, "is_decoder"),
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, not a sequence classifier"),
        ({"architectures": ["GPT2Model"], "model_type": "gpt2"}, "GPT2Model"),
        ({"num_hidden_layers": 1}, "unsupported weights for encoder.layers.1"),
        ({"intermediate_size": 64}, "config.json implies"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(bert, tmp_path, change, named):
    source = changed(bert, tmp_path / "source", {"config.json": change})
    with pytest.raises(InputError, match=named):
        import_model(source, tmp_path / "model")
    assert not (tmp_path / "model").exists()


class Toucher:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickled_weights_are_read_as_plain_tensors(bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "source")
    weights, pickled = load_file(source / "model.safetensors"), source / "pytorch_model.bin"
    (source / "model.safetensors").unlink()
    torch.save(weights, pickled)
    assert_same_logits(source, CORPUS[:3])
    for content in (weights | {"extra": Toucher(tmp_path / "ran")}, list(weights.values())):
        torch.save(content, pickled)
        with pytest.raises(InputError, match="holds more than tensors"):
            import_model(source, tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    pickled.write_bytes(pickled.read_bytes()[:100])
    with pytest.raises(InputError, match="is damaged"):
        import_model(source, tmp_path / "model")


def test_numbered_labels_in_a_file_follow_the_checkpoints_order(bert, tmp_path):
    texts = CORPUS[3:9]
    best = [int(np.argmax(list(each.values()))) for each in reference(bert, texts)]
    rows = "".join(f"{text}\t{label}\n" for text, label in zip(texts, best, strict=True))
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\n" + rows)
    manifest = import_model(bert, tmp_path / "model", data=tmp_path / "dev.tsv").manifest
    assert manifest.checked_on == "data"
    assert manifest.graphs[0].scores["accuracy"] == 1


ODD_TEXTS = [
    "The BOX was Crushed at the Café",
    "my zorblat <E1> [MASK] 很好 <mask> ",
    CORPUS[-1] * 9,
    PAIR,
]


@pytest.mark.parametrize("whole", [False, True], ids=["vocab.txt", "tokenizer.json"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_lower_case": False},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"model_max_length": 12},
        {"model_input_names": ["input_ids", "attention_mask"]},
        {"additional_special_tokens": ["<E1>"]},
    ],
)
def test_the_tokenizers_options_are_followed(bert, tmp_path, whole, options):
    source = shutil.copytree(bert, tmp_path / "saved")
    if whole:
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    assert_same_logits(
        changed(source, tmp_path / "s", {"tokenizer_config.json": options}), ODD_TEXTS
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_added_tokens_are_followed_or_refused(tmp_path, family):
    source = save_text_model(tmp_path / "source", family)
    size = len(transformers.AutoTokenizer.from_pretrained(source))
    files = {
        "added_tokens.json": {"zorblat": size, "<E1>": size + 1},
        "special_tokens_map.json": {"additional_special_tokens": ["<E1>"]},
        "tokenizer_config.json": {"add_prefix_space": True},
    }
    assert_same_logits(changed(source, tmp_path / "good", files), ODD_TEXTS)
    gap = changed(source, tmp_path / "gap", {"added_tokens.json": {"zorblat": size + 3}})
    with pytest.raises(InputError, match="'zorblat' has the id"):
        import_model(gap, tmp_path / "model")


def test_only_the_shards_that_the_index_names_are_read(bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert)
    (source / "model.safetensors").unlink()
    model.save_pretrained(source, max_shard_size="40KB")
    save_file({name: -each for name, each in weights.items()}, source / "model_old.safetensors")
    assert_same_logits(source, CORPUS[:3])
    next(source.glob("model-00001-*")).unlink()
    with pytest.raises(InputError, match="lacks the file 'model-00001"):
        import_model(source, tmp_path / "model")


def test_modernbert_with_its_other_options(tmp_path):
    options = {
        "classifier_pooling": "mean",
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
    }
    options |= dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias", "classifier_bias"], True)
    assert_same_logits(save_text_model(tmp_path / "source", "modernbert", **options), ODD_TEXTS)


@pytest.mark.parametrize(
    "options",
    [
        {"conv_kernel_size": 3, "conv_act": "gelu", "type_vocab_size": 2},
        {"conv_kernel_size": 3, "num_hidden_layers": 1, "share_att_key": False},
        {"position_buckets": -1, "max_relative_positions": 9, "pos_att_type": "c2p"},
        {"relative_attention": False, "position_biased_input": True, "norm_rel_ebd": "none"},
    ],
)
def test_deberta_with_its_other_options(tmp_path, options):
    source = save_text_model(tmp_path / "source", "deberta-v2", **options)
    import_model(source, tmp_path / "model")
    assert_agrees(source, tmp_path / "model", ODD_TEXTS)


def test_deberta_reads_a_sentencepiece_model(tmp_path):
    source = save_text_model(tmp_path / "source", "deberta-v2")
    expected = transformers.AutoTokenizer.from_pretrained(source)(CORPUS).input_ids
    with (source / "spm.model").open("wb") as file:
        for piece, score in json.loads((source / "tokenizer.json").read_text())["model"]["vocab"]:
            text = piece.encode()  # each piece is a protobuf message: its text, then its score
            file.write(
                bytes([10, len(text) + 7, 10, len(text), *text, 21]) + struct.pack("<f", score)
            )
    (source / "tokenizer.json").unlink()
    tokenizer = read_pretrained(open_checkpoint(str(source)))[1].tokenizer
    assert [each.ids for each in tokenizer.encode_batch(CORPUS)] == expected


def test_a_cross_encoder_is_a_regressor(tmp_path):
    source = save_text_model(tmp_path / "source", "bert", id2label={0: "LABEL_0"})
    import_model(source, tmp_path / "model")
    (answer,) = seqserve.load(tmp_path / "model", precision="fp32").regress([PAIR])["predictions"]
    (expected,) = outputs(source, [PAIR])
    assert answer == {"value": pytest.approx(expected.item(), abs=1e-4), "interval": None}


def test_a_multi_label_checkpoint_gives_sigmoids(bert, tmp_path):
    files = {"config.json": {"problem_type": "multi_label_classification"}}
    import_model(source := changed(bert, tmp_path / "source", files), tmp_path / "model")
    texts = [text for text in CORPUS if text.strip()]
    answers = seqserve.load(tmp_path / "model", precision="fp32").classify(texts)["predictions"]
    for answer, logits in zip(answers, outputs(source, texts), strict=True):
        expected = dict(zip(LABELS, logits.sigmoid().tolist(), strict=True))
        assert answer["probabilities"] == pytest.approx(expected, abs=1e-4)
        assert set(answer["labels"]) == {label for label in LABELS if expected[label] >= 0.5}


@pytest.mark.parametrize(
    ("family", "pooling", "after"),
    [
        ("bert", "mean_tokens", ["Dense", "Normalize"]),
        ("modernbert", "cls_token", []),
        ("roberta", "max_tokens", ["Normalize"]),
    ],
)
def test_a_sentence_model_keeps_its_own_pooling(tmp_path, family, pooling, after):
    source = save_sentence_model(tmp_path / "source", family, pooling=pooling, after=after)
    network, task = read_pretrained(open_checkpoint(str(source)))
    dense = load_file(source / "2_Dense/model.safetensors")
    states = outputs(source, CORPUS, transformers.AutoModel, limit=24)
    for rows, x in zip(task.first_rows(CORPUS), states, strict=True):
        x = {"mean_tokens": x.mean(0), "cls_token": x[0], "max_tokens": x.amax(0)}[pooling]
        x = (dense["linear.weight"] @ x + dense["linear.bias"]).tanh() if "Dense" in after else x
        x = x / x.norm() if "Normalize" in after else x
        assert run_torch(network, rows.inputs)["embedding"][0] == pytest.approx(x, abs=1e-4)


def test_the_vector_of_several_windows_is_still_a_unit_vector(tmp_path):
    source = save_sentence_model(tmp_path / "source", "bert", after=["Normalize"])
    model = seqserve.load(import_model(source, tmp_path / "model").folder)
    (answer,) = model.embed([" ".join(CORPUS)], window=True)["embeddings"]
    assert sum(each**2 for each in answer["vector"]) == pytest.approx(1, abs=1e-4)
    assert "warnings" not in answer


def test_a_sentence_model_with_other_steps_is_refused_by_name(tmp_path):
    source = save_sentence_model(tmp_path / "source")
    prompted = {"default_prompt_name": "query", "prompts": {"query": "query: "}}
    cases = {
        "mean and lasttoken": {"1_Pooling/config.json": {"pooling_mode_lasttoken": True}},
        "include_prompt": {
            "config_sentence_transformers.json": prompted,
            "1_Pooling/config.json": {"include_prompt": False},
        },
        "my.Router": {"modules.json": [{"path": "", "type": "my.Router"}]},
    }
    for number, (named, files) in enumerate(cases.items()):
        with pytest.raises(InputError, match=named):
            import_model(changed(source, tmp_path / str(number), files), tmp_path / "model")


def test_an_embedder_keeps_its_prompts(tmp_path):
    prompts = {"query": "where can i: ", "passage": "the box: "}
    files = {
        "config_sentence_transformers.json": {"prompts": prompts, "default_prompt_name": "passage"}
    }
    source = changed(save_sentence_model(tmp_path / "saved"), tmp_path / "source", files)
    bundle = import_model(source, tmp_path / "model")
    assert "mean cosine of" in bundle.manifest.precision_reason
    model, texts = seqserve.load(bundle.folder, precision="fp32"), [CORPUS[1], CORPUS[-1]]

    def embed(texts, **options):
        return np.array([each["vector"] for each in model.embed(texts, **options)["embeddings"]])

    for name, prompt in {None: prompts["passage"], "query": prompts["query"], "": ""}.items():
        states = outputs(source, [prompt + text for text in texts], transformers.AutoModel, 24)
        assert embed(texts, prompt=name) == pytest.approx(
            np.array([x.mean(0) for x in states]), abs=1e-4
        )
    # Each window of a repeated word is the same, if each starts with the prompt.
    long = ["film " * 100]
    assert embed(long, window=True) == pytest.approx(embed(long), abs=1e-5)
    with pytest.raises(InputError, match="prompts are: query, passage"):
        model.embed(texts, prompt="question")


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The files that were downloaded. The hub's repository `owner/NAME` is `tmp_path / NAME`."""
    names = []

    def download(repository, revision, allow_patterns):
        source, cached = tmp_path / repository.split("/")[1], tmp_path / "cache" / repository
        cached.mkdir(parents=True, exist_ok=True)
        for file in source.iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                names.append(shutil.copy(file, cached / file.name).name)
        return cached

    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    return names


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"architectures": ["GPT2Model"], "model_type": "gpt2"}},
        {"config.json": {"architectures": ["BertForMaskedLM"]}},
        {"config.json": {"hidden_act": "mish"}},
        {"config.json": {"problem_type": "regression"}},
        {"config.json": {"vocab_size": 10}},
        {"tokenizer_config.json": {"truncation_side": "left"}},
        {"adapter_config.json": {}},
    ],
)
def test_a_refusal_comes_before_the_weights(bert, tmp_path, fetched, files):
    changed(bert, tmp_path / "odd", files)
    with pytest.raises(InputError):
        import_model("owner/odd", tmp_path / "model")
    assert "config.json" in fetched and "model.safetensors" not in fetched


def test_a_pickle_is_downloaded_only_where_there_are_no_safetensors(bert, tmp_path, fetched):
    source = shutil.copytree(bert, tmp_path / "both")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    read_pretrained(open_checkpoint("owner/both"))
    assert "pytorch_model.bin" not in fetched
    (shutil.copytree(source, tmp_path / "old") / "model.safetensors").unlink()
    read_pretrained(open_checkpoint("owner/old"))
    assert "pytorch_model.bin" in fetched


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()


def test_a_gated_repository_names_the_token(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        local = {
            "endpoint": f"http://127.0.0.1:{hub.server_port}",
            "cache_dir": tmp_path,
            "token": False,
        }
        monkeypatch.setattr(checkpoint, "snapshot_download", partial(snapshot_download, **local))
        with pytest.raises(InputError, match=r"is gated.*HF_TOKEN"):
            import_model("owner/model", tmp_path / "model")
        hub.shutdown()
