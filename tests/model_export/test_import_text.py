import hashlib
import json
import shutil
import struct
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model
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


def assert_agrees(source, items, name=None):
    """Imports `source`, or the same under a hub `name`, and compares it with `transformers`."""
    with TemporaryDirectory() as folder:
        import_model(name or source, f"{folder}/model")
        assert_answers_agree(source, f"{folder}/model", items)


def assert_answers_agree(source, out, items):
    answers = seqserve.load(out, precision="fp32").classify(items, window=False)["predictions"]
    for answer, expected in zip(answers, reference(source, items), strict=True):
        assert answer["probabilities"] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "mpnet", "deberta-v2"]
)
def test_fp32_agrees_with_transformers(family, tmp_path):
    assert_agrees(save_text_model(tmp_path / "source", family), [*CORPUS, PAIR])


@pytest.mark.hub
def test_distilbert_from_the_hub(tmp_path, data):
    bundle = import_model(DISTILBERT, tmp_path / "sentiment")
    assert len(bundle.manifest.source["revision"]) == 40
    assert (bundle.manifest.precision, bundle.manifest.checked_on) == ("int8", "probes")
    assert_answers_agree(DISTILBERT, tmp_path / "sentiment", CORPUS)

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
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"hidden_size": "wide"}, "lacks a valid setting or tensor"),
        ({"id2label": ["bad", "so-so", "good"]}, "lacks a valid setting or tensor"),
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


def test_a_pickle_of_anything_but_tensors_is_refused(bert, tmp_path):
    source = shutil.copytree(bert, tmp_path / "source")
    weights, pickled = load_file(source / "model.safetensors"), source / "pytorch_model.bin"
    (source / "model.safetensors").unlink()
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
        {"do_lower_case": False, "model_input_names": ["input_ids", "attention_mask"]},
        {
            "strip_accents": False,
            "tokenize_chinese_chars": False,
            "additional_special_tokens": ["<E1>"],
        },
        {"model_max_length": 12},
    ],
)
def test_the_tokenizers_options_are_followed(bert, tmp_path, whole, options):
    source = shutil.copytree(bert, tmp_path / "saved")
    if whole:
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    assert_agrees(changed(source, tmp_path / "s", {"tokenizer_config.json": options}), ODD_TEXTS)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_added_tokens_are_followed_or_refused(tmp_path, family):
    source = save_text_model(tmp_path / "source", family)
    size = len(transformers.AutoTokenizer.from_pretrained(source))
    files = {
        "added_tokens.json": {"zorblat": size, "<E1>": size + 1},
        "special_tokens_map.json": {"additional_special_tokens": ["<E1>"]},
        "tokenizer_config.json": {"add_prefix_space": True},
    }
    assert_agrees(changed(source, tmp_path / "good", files), ODD_TEXTS)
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
    assert_agrees(source, CORPUS[:3])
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
    assert_agrees(save_text_model(tmp_path / "source", "modernbert", **options), ODD_TEXTS)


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
    assert_agrees(save_text_model(tmp_path / "source", "deberta-v2", **options), ODD_TEXTS)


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
    bundle = import_model(source, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(bundle.folder / "tokenizer.json"))
    tokenizer.no_truncation()
    assert [each.ids for each in tokenizer.encode_batch(CORPUS)] == expected


def test_labels_without_names_are_numbered(bert, tmp_path):
    files = {"config.json": {"id2label": None, "label2id": None, "num_labels": 3}}
    assert_agrees(changed(bert, tmp_path / "source", files), CORPUS[:2])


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
    model = seqserve.load(import_model(source, tmp_path / "model").folder, precision="fp32")
    dense = load_file(source / "2_Dense/model.safetensors")
    states = outputs(source, CORPUS, transformers.AutoModel, limit=24)
    for answer, x in zip(model.embed(CORPUS)["embeddings"], states, strict=True):
        x = {"mean_tokens": x.mean(0), "cls_token": x[0], "max_tokens": x.amax(0)}[pooling]
        x = (dense["linear.weight"] @ x + dense["linear.bias"]).tanh() if "Dense" in after else x
        x = x / x.norm() if "Normalize" in after else x
        assert answer["vector"] == pytest.approx(x.tolist(), abs=1e-4)
    if "Normalize" in after:  # the vector of several windows is still a unit vector
        (answer,) = model.embed([" ".join(CORPUS)], window=True)["embeddings"]
        assert sum(each**2 for each in answer["vector"]) == pytest.approx(1, abs=1e-4)
        assert "warnings" not in answer


def test_a_sentence_model_with_other_steps_is_refused_by_name(tmp_path):
    source = save_sentence_model(tmp_path / "source", after=["Dense"])
    prompted = {"default_prompt_name": "query", "prompts": {"query": "query: "}}
    cases = {
        "mean and lasttoken": {"1_Pooling/config.json": {"pooling_mode_lasttoken": True}},
        "include_prompt": {
            "config_sentence_transformers.json": prompted,
            "1_Pooling/config.json": {"include_prompt": False},
        },
        "my.Router": {"modules.json": [{"path": "", "type": "my.Router"}]},
        "use_residual=True": {"2_Dense/config.json": {"use_residual": True}},
        "activation_function='Mish'": {"2_Dense/config.json": {"activation_function": "nn.Mish"}},
        "truncate_dim=8": {"config_sentence_transformers.json": {"truncate_dim": 8}},
        "no such prompt": {"config_sentence_transformers.json": {"default_prompt_name": "query"}},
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


class Hub(BaseHTTPRequestHandler):
    """Its repository `owner/NAME` is the server's `folder / NAME`. One with no folder is gated."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, owner, name, action, _, file = [*path.split("/", 5), ""][:6]
        folder, commit = self.server.folder / name, "a" * 40
        if not folder.is_dir():
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif action == "revision":
            self.reply(200, json.dumps({"id": f"{owner}/{name}", "sha": commit}).encode())
        elif action == "tree":
            files = [
                {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": digest(x)}
                for x in folder.iterdir()
            ]
            self.reply(200, json.dumps(files).encode())
        else:
            self.server.fetched.append(file)
            headers = {"X-Repo-Commit": commit, "ETag": digest(folder / file)}
            self.reply(200, (folder / file).read_bytes(), headers)

    do_HEAD = do_GET  # noqa: N815

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """The files that were asked of a local `Hub`, which serves the folders in `tmp_path`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.folder, hub.fetched = tmp_path, []
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": tmp_path / "cache",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub.fetched
        hub.shutdown()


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


def test_a_pickle_is_downloaded_and_read_only_where_there_are_no_safetensors(
    bert, tmp_path, fetched
):
    source = shutil.copytree(bert, tmp_path / "both")
    torch.save(load_file(source / "model.safetensors"), source / "pytorch_model.bin")
    import_model("owner/both", tmp_path / "model")
    assert "pytorch_model.bin" not in fetched
    (shutil.copytree(source, tmp_path / "old") / "model.safetensors").unlink()
    assert_agrees(bert, CORPUS[:3], "owner/old")
    assert "pytorch_model.bin" in fetched


@pytest.mark.usefixtures("fetched")
def test_a_gated_repository_names_the_token(tmp_path):
    with pytest.raises(InputError, match=r"is gated.*HF_TOKEN"):
        import_model("owner/gated", tmp_path / "model")
