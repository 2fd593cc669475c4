"""Text models through the clients that people have, and labels with no training."""

import json
import shutil
import subprocess
import sys
import zlib

import numpy as np
import openai
import pandas as pd
import pytest
import tiktoken
import torch
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from langchain_openai import OpenAIEmbeddings
from tritonclient import grpc, http
from tritonclient.utils import InferenceServerException

import seqserve
from seqserve import InputError
from seqserve.model_export import import_model
from tests import tiny
from tests.checkpoints import save_sentence_model, save_text_model
from tests.servers import serve, wait_until
from tests.service.calls import answer, problem

TEXTS = ["A charming film.", "My card was charged twice", "The parcel arrived late, and crushed."]
LABELS = ["film", "card charged", "late parcel", "bank"]
NLI = {"id2label": {0: "contradiction", 1: "entailment", 2: "neutral"}}
NLI["label2id"] = {label: number for number, label in NLI["id2label"].items()}
TAGS = {"id2label": {0: "O", 1: "B-city", 2: "I-city", 3: "B-person"}}


def make_models(folder):
    (sources := folder / "sources").mkdir(parents=True)
    save_sentence_model(sources / "vectors", after=["Dense", "Normalize"])
    prompts = {"prompts": {"query": "the bank said ", "document": "the test "}}
    (sources / "vectors/config_sentence_transformers.json").write_text(json.dumps(prompts))
    save_text_model(sources / "nli", "bert", **NLI)
    save_text_model(sources / "nli-roberta", "roberta", **NLI)
    save_text_model(sources / "ranker", "bert", id2label={0: "LABEL_0"})
    save_text_model(sources / "sentiment", "distilbert")
    save_text_model(
        sources / "tagger", "bert", transformers.AutoModelForTokenClassification, **TAGS
    )
    for source in sources.iterdir():
        import_model(source, folder / "models" / source.name)
    shutil.move(folder / "models/nli-roberta", folder)


@pytest.fixture(scope="module")
def folder(tiny_folder):
    return tiny.once(tiny_folder / "text-models", make_models)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder / "models", "--precision", "fp32", "--grpc-port", 0) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def hub(server):
    return lambda path: InferenceClient(server.url + path, token="unused")


def embed(client, texts, **options):
    reply = answer(client.post("/embed", json={"texts": texts, **options}))
    return np.array([each["vector"] for each in reply["embeddings"]])


def shares_of(reply):
    return [each["probabilities"] for each in reply["predictions"]]


def reference_logits(source, *texts):
    tokens = transformers.AutoTokenizer.from_pretrained(source)(*texts, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    with torch.no_grad():
        return model(**tokens).logits[0].numpy()


# Labels with no training


@pytest.mark.parametrize("path", ["models/nli", "nli-roberta"])
def test_an_nli_model_gives_what_transformers_does(folder, path):
    source = folder / "sources" / (folder / path).name
    reference = transformers.pipeline("zero-shot-classification", str(source))
    model = seqserve.load(folder / path, precision="fp32")
    for options in (
        {"candidate_labels": LABELS, "hypothesis_template": "the {} test"},
        {"candidate_labels": LABELS, "multi_label": True},
        {"candidate_labels": ["film"]},
    ):
        found = shares_of(model.classify(TEXTS[:2], **options))
        for shares, expected in zip(found, reference(TEXTS[:2], **options), strict=True):
            scores = dict(zip(expected["labels"], expected["scores"], strict=True))
            assert shares == pytest.approx(scores, abs=1e-4)


def test_an_embedder_chooses_the_nearest_label(folder):
    model = seqserve.load(folder / "models/vectors")
    named = [label.replace(" ", "_") for label in LABELS]
    reply = model.classify(LABELS, candidate_labels=np.array(named), hypothesis_template="{}")
    assert [each["label"] for each in reply["predictions"]] == named


def test_an_embedder_reads_the_labels_once(folder):
    model, rows = seqserve.load(folder / "models/vectors"), []
    run = model.run_graph
    model.run_graph = lambda inputs: rows.append(len(inputs["ids"])) or run(inputs)
    for _ in range(2):
        model.classify(TEXTS * 10, candidate_labels=LABELS, hypothesis_template="{}")
    assert sum(rows) == 2 * 30 + len(LABELS)


@pytest.mark.parametrize("name", ["nli", "vectors"])
def test_labels_are_the_same_alone_in_a_batch_and_from_the_command(folder, tmp_path, name):
    model, texts = seqserve.load(folder / "models" / name), [*TEXTS, "", "film " * 200]
    options = {"candidate_labels": LABELS, "explain": True}
    together = model.classify(texts, **options)["predictions"]
    assert together == [model.classify([text], **options)["predictions"][0] for text in texts]
    assert together[0]["importance"] and together[3]["label"] is None
    assert together[4]["segments"][-1]["end"] == 1000

    (table := pd.DataFrame({"text": TEXTS})).to_csv(file := tmp_path / "texts.csv", index=False)
    expected = [each["label"] for each in together[:3]]
    assert model.predict(table, candidate_labels=LABELS)["label"].tolist() == expected
    flags = ["--candidate-labels", ", ".join(LABELS)]
    printed = tiny.command("predict", folder / "models" / name, file, *flags)
    assert [line.split(",")[1].strip('"') for line in printed.splitlines()[1:]] == expected


def test_a_request_with_no_model_name_goes_to_the_one_that_suits_it(client, folder, tmp_path):
    def answerer(client, route, **body):
        return answer(client.post(route, json={"texts": TEXTS, **body}))["model"]

    assert answerer(client, "/classify") == "sentiment"
    assert answerer(client, "/classify", candidate_labels=LABELS) == "nli"
    for name in ("sentiment", "vectors"):  # as the starters are
        shutil.copytree(folder / "models" / name, tmp_path / name)
    with serve(tmp_path) as server:
        assert answerer(server.client, "/classify") == "sentiment"
        assert answerer(server.client, "/embed") == "vectors"
        assert answerer(server.client, "/classify", candidate_labels=["secret", "b"]) == "vectors"
        assert "secret" not in server.client.get("/metrics").text
        query, csv = {"candidate_labels": "a,b"}, {"content-type": "text/csv"}
        reply = server.client.post("/classify", params=query, content="text\nfilm", headers=csv)
        assert shares_of(answer(reply))[0].keys() == {"a", "b"}
        reply = server.client.post("/rerank", json={"query": "film", "texts": TEXTS})
        assert reply.headers["seqserve-model"] == "vectors"


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        ({"model": "vectors", "candidate_labels": None}, 422, "give `candidate_labels`"),
        ({"model": "sentiment"}, 422, "NLI model or an embedder"),
        ({"model": "vectors", "multi_label": True}, 422, "use an NLI model"),
        ({"candidate_labels": None, "multi_label": True}, 422, "need `candidate_labels`"),
        ({"candidate_labels": []}, 422, "at least 1"),
        ({"candidate_labels": ["a", "b", "a"]}, 422, "repeated"),
        ({"candidate_labels": ["a", " "]}, 422, "blank"),
        ({"candidate_labels": [1, 2]}, 422, "string"),
        ({"candidate_labels": ["a", "film " * 40]}, 422, "half of what"),
        ({"candidate_labels": list(map(str, range(1001)))}, 422, "at most 1000"),
        ({"candidate_labels": list(map(str, range(999))), "texts": ["a"] * 201}, 413, "pairs"),
        ({"hypothesis_template": "about {label}"}, 422, "needs {}"),
        ({"texts": [{"text": "a", "pair": "b"}]}, 422, "`pair`"),
    ],
)
def test_labels_that_cannot_be_scored_are_refused(client, body, status, said):
    reply = client.post("/classify", json={"texts": TEXTS, "candidate_labels": LABELS} | body)
    assert said in problem(reply, status)


def test_a_series_classifier_takes_no_candidate_labels(series_bundle):
    with pytest.raises(InputError, match="labels of its own"):
        seqserve.load(series_bundle).classify([[1, 2, 3]], candidate_labels=LABELS)


# text-embeddings-inference


def test_tei_embeds(client):
    assert np.array_equal(
        answer(client.post("/embed", json={"inputs": TEXTS})), embed(client, TEXTS)
    )
    body = {"inputs": TEXTS[0], "prompt_name": "query", "truncate": True, "normalize": True}
    expected = embed(client, TEXTS[:1], prompt="query")
    assert np.array_equal(answer(client.post("/embed", json=body)), expected)
    raw = embed(client, TEXTS, model="sentiment")
    for normalize, expected in ((False, raw), (None, raw / np.linalg.norm(raw, axis=1)[:, None])):
        reply = client.post(
            "/models/sentiment/embed", json={"inputs": TEXTS, "normalize": normalize}
        )
        np.testing.assert_allclose(answer(reply), expected, atol=1e-6)
    long = client.post("/embed", json={"inputs": ["a", "film " * 99]})
    assert "inputs[1]: The text was truncated" in long.headers["seqserve-warnings"]
    assert "`window`" not in long.headers["seqserve-warnings"]  # which this protocol refuses
    assert len(embed(client, ["inputs", {"text": "a", "id": "inputs"}])) == 2


def test_tei_predicts_a_text_a_pair_or_a_batch(client, folder):
    def predict(inputs, **options):
        return answer(client.post("/models/nli/predict", json={"inputs": inputs, **options}))

    logits = reference_logits(folder / "sources/nli", *TEXTS[:2])
    raw = predict(TEXTS[:2], raw_scores=True)
    assert [each["label"] for each in raw] == [NLI["id2label"][n] for n in np.argsort(-logits)]
    assert [each["score"] for each in raw] == pytest.approx(sorted(logits)[::-1], abs=1e-4)
    assert sum(each["score"] for each in predict(TEXTS[0])) == pytest.approx(1)
    assert predict([TEXTS[:1], TEXTS[:2]]) == [predict(TEXTS[0]), predict(TEXTS[:2])]
    assert client.post("/predict", json={"inputs": "a"}).headers["seqserve-model"] == "sentiment"


def test_tei_reranks_with_a_cross_encoder_before_an_embedder(client, folder):
    body = {"query": "late parcel", "texts": TEXTS}
    logits = np.array(
        [reference_logits(folder / "sources/ranker", "late parcel", t)[0] for t in TEXTS]
    )
    cosines = (
        embed(client, TEXTS, prompt="document") @ embed(client, ["late parcel"], prompt="query")[0]
    )
    for options, scores in (
        ({}, 1 / (1 + np.exp(-logits))),
        ({"raw_scores": True}, logits),
        ({"model": "vectors"}, cosines),
    ):
        expected = [
            {"index": n, "score": pytest.approx(scores[n], abs=1e-4)} for n in np.argsort(-scores)
        ]
        assert answer(client.post("/rerank", json=body | options)) == expected
    ranks = answer(client.post("/rerank", json=body | {"return_text": True}))
    assert [each["text"] for each in ranks] == [TEXTS[each["index"]] for each in ranks]


def test_tei_info_and_health(server):
    def hub(path):  # the client asks for these only of this provider
        return InferenceClient(server.url + path, token="unused", provider="hf-inference")

    assert hub("").health_check() and hub("/models/nli").health_check()
    assert not hub("/models/other").health_check()
    info = hub("").get_endpoint_info()
    assert (info["model_id"], info["max_input_length"]) == ("vectors", 24)
    assert info["model_type"] == {"embedding": {"pooling": "mean"}}
    assert "reranker" in hub("/models/ranker").get_endpoint_info()["model_type"]


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/embed", {"inputs": "a", "truncation_direction": "Left"}, 422, "truncation_direction"),
        ("/embed", {"inputs": "a", "normalize": False}, 422, "normalize"),
        ("/embed", {"inputs": "a", "dimensions": 4}, 422, "dimensions"),
        ("/embed", {"inputs": "a", "prompt_name": "other"}, 422, "prompt_name"),
        ("/embed", {"inputs": [[1, 2]]}, 422, "Token ids"),
        ("/embed", {"inputs": []}, 422, "one or more"),
        ("/embed", {"inputs": "film " * 99, "truncate": False}, 422, "inputs[0]: the text is long"),
        ("/predict", {"inputs": TEXTS}, 422, '[["a"], ["b", "c"]]'),
        ("/predict", {"inputs": [["a", 1]]}, 422, "inputs[0]"),
        ("/rerank", {"query": "a", "texts": []}, 422, "texts"),
        ("/rerank", {"query": "a", "texts": ["a"], "top_n": 1}, 422, "top_n"),
        ("/rerank", {"query": "a" * 10**5, "texts": ["a"] * 1000}, 413, "each text"),
        ("/rerank", {"query": "a", "texts": ["a"], "model": "sentiment"}, 422, "cannot answer"),
        ("/models/other", {"inputs": "a"}, 404, "known models"),
        ("/models/sentiment", {"inputs": []}, 422, "inputs"),
        ("/models/sentiment", {"inputs": "a", "parameters": {"padding": True}}, 422, "padding"),
    ],
)
def test_what_hugging_face_has_and_we_lack_is_refused_by_name(client, path, body, status, said):
    reply = client.post(path, json=body)
    assert said in problem(reply, status) == reply.json()["error"]
    assert reply.json()["error_type"] == "Validation"


# InferenceClient


def test_the_inference_client_classifies(hub, client, folder):
    (expected,) = shares_of(answer(client.post("/classify", json={"texts": TEXTS[:1]})))
    for path in ("/models/sentiment", ""):
        found = hub(path).text_classification(TEXTS[0])
        assert [(each.label, each.score) for each in found] == list(expected.items())
    (best,) = hub("").text_classification(TEXTS[0], top_k=1, function_to_apply="none")
    logits = reference_logits(folder / "sources/sentiment", TEXTS[0])
    assert best.score == pytest.approx(logits.max(), abs=1e-4)


@pytest.mark.parametrize("name", ["nli", "vectors"])
def test_the_inference_client_gives_labels(hub, client, name):
    body = {"model": name, "texts": TEXTS[:1], "candidate_labels": LABELS}
    (expected,) = shares_of(answer(client.post("/classify", json=body)))
    found = hub(f"/models/{name}").zero_shot_classification(TEXTS[0], LABELS)
    assert [(each.label, each.score) for each in found] == list(expected.items())


def test_the_inference_client_finds_entities(hub, client):
    text, find = " ".join(TEXTS), hub("/models/tagger").token_classification
    (expected,) = answer(client.post("/entities", json={"texts": [text]}))["entities"]
    found = find(text, aggregation_strategy="simple")
    assert found and expected == [
        {
            "start": e.start,
            "end": e.end,
            "text": e.word,
            "label": e.entity_group,
            "confidence": e.score,
        }
        for e in found
    ]
    label = found[0].entity_group
    kept = find(text, ignore_labels=["O", label], stride=8)
    assert kept == [each for each in found if each.entity_group != label]
    with pytest.raises(HfHubHTTPError, match="aggregation_strategy"):
        find(text, aggregation_strategy="none")


@pytest.mark.parametrize("path", ["", "/embed", "/models/vectors"])
def test_the_inference_client_extracts_features(hub, client, path):
    assert np.array_equal(hub(path).feature_extraction(TEXTS), embed(client, TEXTS))
    found = hub(path).feature_extraction(TEXTS[0], normalize=True, prompt_name="query")
    assert np.array_equal(found, embed(client, TEXTS[:1], prompt="query"))


def test_the_inference_client_compares_sentences(hub, client):
    vectors = embed(client, TEXTS)
    found = hub("").sentence_similarity(TEXTS[0], TEXTS[1:])
    assert found == pytest.approx(vectors[1:] @ vectors[0], abs=1e-6)


def test_their_requests_take_canaries_and_are_recorded(folder, tmp_path):
    for name in ("sentiment", "vectors"):
        shutil.copytree(folder / "models" / name, tmp_path / name)
    shutil.copytree(tmp_path / "sentiment/1", tmp_path / "sentiment/2")
    tiny.command("promote", tmp_path / "sentiment", 1)
    tiny.command("promote", tmp_path / "sentiment", 2, "--canary", 0.5)
    with serve(tmp_path, "--record", tmp_path / "record.db") as server:
        for path in ("/predict", "/models/sentiment"):
            keys = ({"x-request-key": str(key)} for key in range(12))
            replies = [server.client.post(path, json={"inputs": "a"}, headers=h) for h in keys]
            assert {reply.headers["seqserve-version"] for reply in replies} == {"1", "2"}
        table = pd.DataFrame({"text": TEXTS})
        found = seqserve.connect(server.url, "vectors").predict(table, candidate_labels=LABELS)
        assert set(found["label"]) <= set(LABELS)
        wait_until(lambda: server.metric("seqserve_recorded_answers_total") == 24 + 3, "the record")


# OpenAI's clients, and Triton's


def test_openai_lists_models_and_reads_errors(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        listed = client.models.list().data
        assert [each.id for each in listed] == ["vectors", "nli", "ranker", "sentiment"]
        assert client.models.retrieve("vectors") == listed[0]
        with pytest.raises(openai.NotFoundError) as refusal:
            client.embeddings.create(model="other", input="a")
    error = refusal.value
    assert (error.type, error.param, error.code) == (
        "invalid_request_error",
        "model",
        "model_not_found",
    )


def test_langchain_is_told_how_to_send_texts(server, client, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}  # tiktoken would download its own
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    settings = {"model": "vectors", "base_url": f"{server.url}/v1", "api_key": "unused"}
    with openai.DefaultHttpxClient() as settings["http_client"]:
        with pytest.raises(openai.APIStatusError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**settings).embed_documents(TEXTS)
        found = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_documents(
            TEXTS
        )
    assert np.array_equal(found, embed(client, TEXTS))


@pytest.mark.parametrize("triton", [http, grpc])
def test_triton_gets_vectors_and_a_config(server, client, triton):
    texts = triton.InferInput("texts", [3], "BYTES").set_data_from_numpy(np.array(TEXTS, object))
    port, packing = server.port, {"request_compression_algorithm": "deflate"}
    if triton is grpc:
        port, packing = server.grpc_port, {"compression_algorithm": "deflate"}
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as oip:
        found = oip.infer("vectors", [texts], parameters={"prompt": "query"}, **packing)
        assert found.as_numpy("embedding").dtype == np.float32
        assert np.array_equal(found.as_numpy("embedding"), embed(client, TEXTS, prompt="query"))
        found = oip.infer("nli", [texts], outputs=[triton.InferRequestedOutput("embedding")])
        assert np.array_equal(found.as_numpy("embedding"), embed(client, TEXTS, model="nli"))
        found = oip.infer("vectors", [texts], parameters={"candidate_labels": "a,b"})
        assert found.as_numpy("probabilities").shape == (3, 2)

        config = oip.get_model_config(
            "vectors", "1", **({"as_json": True} if triton is grpc else {})
        )
        (given,), (output,) = (config.get("config", config)[side] for side in ("input", "output"))
        assert (given["data_type"], list(map(int, given["dims"]))) == ("TYPE_STRING", [-1])
        assert (output["data_type"], list(map(int, output["dims"]))) == ("TYPE_FP32", [-1, 20])

        for options, named in (
            ({"parameters": {"promt": "a"}}, "promt"),
            ({"priority": 1}, "priority"),
        ):
            with pytest.raises(InferenceServerException, match=named):
                oip.infer("vectors", [texts], **options)
        with pytest.raises(InferenceServerException, match="shared_memory"):
            shared = triton.InferRequestedOutput("embedding")
            shared.set_shared_memory("region", 8)
            oip.infer("vectors", [texts], outputs=[shared])


def test_a_damaged_deflate_body_is_refused(client):
    headers = {"content-encoding": "deflate", "content-type": "application/json"}
    body = zlib.compress(json.dumps({"inputs": TEXTS}).encode())
    assert len(answer(client.post("/embed", content=body, headers=headers))) == 3
    assert "not valid deflate" in problem(
        client.post("/embed", content=body[:-9], headers=headers), 400
    )


# One command


def test_a_hub_id_is_imported_once_and_served(folder, tmp_path):
    repository, commit = tmp_path / "hub/models--owner--tiny", "a" * 40
    shutil.copytree(folder / "sources/vectors", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    env = {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "XDG_CACHE_HOME": str(tmp_path),
    }
    for _ in range(2):
        with serve("owner/tiny", env=env) as server:
            assert embed(server.client, TEXTS, model="owner/tiny").shape == (3, 20)
            assert (
                len(answer(server.client.post("/models/owner/tiny", json={"inputs": TEXTS}))) == 3
            )
            assert answer(server.client.get("/info"))["model_sha"] == commit
        shutil.rmtree(repository, ignore_errors=True)


@pytest.mark.parametrize("typo", ["modles", "models/wavse"])
def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path, monkeypatch, typo):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "models").mkdir()
    command = [sys.executable, "-m", "seqserve", "serve", typo, "--port", "0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode and f"{typo} is not a folder. Make models" in done.stderr
