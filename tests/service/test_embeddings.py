"""`/embed`, and `/v1/embeddings` through OpenAI's own client."""

import json
import shutil

import numpy as np
import openai
import pytest

import seqserve
from seqserve import InputError
from tests import tiny
from tests.service.calls import answer

TEXTS = ["The film was superb.", "The app was clumsy, and slow too."]


def vectors(reply):
    return np.array([each["vector"] for each in reply["embeddings"]])


@pytest.fixture
def create(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.embeddings.create


def test_a_classifier_embeds_alike_over_http_alone_and_in_a_batch(client, models):
    for name, field, items in [
        ("reviews", "texts", TEXTS),
        ("waves", "sequences", [[1, 2] * 30, [0.5] * 9]),
    ]:
        together = vectors(answer(client.post("/embed", json={"model": name, field: items})))
        model = seqserve.load(models / name)
        assert np.array_equal(together, [vectors(model.embed([item]))[0] for item in items])
        assert together.shape[1] == model.task.contract.embedding_width
        assert not np.allclose(*together)


def test_a_forecaster_does_not_embed(client):
    reply = client.post("/embed", json={"model": "sales", "sequences": [[1, 2, 3]]})
    assert reply.status_code == 422 and "/forecast" in reply.json()["detail"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])  # its default is base64
def test_the_openai_client_gets_the_same_vectors(create, client, options):
    expected = vectors(answer(client.post("/embed", json={"model": "reviews", "texts": TEXTS})))
    reply = create(model="reviews", input=TEXTS, user="someone", **options)
    assert np.array_equal([each.embedding for each in reply.data], expected)
    assert [each.index for each in reply.data] == [0, 1] and reply.model == "reviews"
    alone = create(model="reviews", input=TEXTS[1], dimensions=expected.shape[1], **options)
    assert alone.data[0].embedding == reply.data[1].embedding
    assert 8 <= alone.usage.prompt_tokens < reply.usage.total_tokens
    warning = create(model="reviews", input="film " * 300).data[0].warnings[0]
    assert "truncated" in warning
    assert "`window`" not in warning  # which this protocol refuses


@pytest.mark.parametrize(
    ("options", "status", "named"),
    [
        ({"dimensions": 3}, 422, "dimensions"),
        ({"input": [[5, 6]]}, 422, "Token ids"),
        ({"input": []}, 422, "one or more"),
        ({"extra_body": {"normalize": True}}, 422, "normalize"),
        ({"model": "text-embedding-3-small"}, 404, "reviews"),
    ],
)
def test_what_openai_has_and_we_lack_is_refused_by_name(create, options, status, named):
    with pytest.raises(openai.APIStatusError, match=named) as refusal:
        create(**{"model": "reviews", "input": TEXTS} | options)
    assert refusal.value.status_code == status


def test_an_imported_embedder(tmp_path, text_bundle):
    from tests.checkpoints import save_sentence_model
    from tests.servers import serve

    source = save_sentence_model(tmp_path / "source", after=["Dense", "Normalize"])
    (file := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    tiny.command("import", source, "--out", out := tmp_path / "models/vectors", "--data", file)
    expected = vectors(seqserve.load(out).embed(TEXTS))
    assert np.linalg.norm(expected, axis=1) == pytest.approx(1, abs=1e-5)
    assert np.array_equal(vectors(json.loads(predicted(out, file))), expected)
    assert tiny.command("predict", out, file).startswith("id,vector_0,vector_1,")
    with pytest.raises(InputError, match="no right answers"):
        tiny.command("evaluate", out, file)
    with pytest.raises(InputError, match="Call `embed`"):
        seqserve.load(out).classify(TEXTS)

    shutil.copytree(text_bundle, tmp_path / "models/sentiment")  # the default for texts
    with serve(tmp_path / "models") as server:  # it goes before a classifier, which embeds too
        assert answer(server.client.post("/embed", json={"texts": TEXTS}))["model"] == "vectors"


def predicted(model, file):
    tiny.command("predict", model, file, "--output", output := file.with_suffix(".json"))
    return output.read_text()
