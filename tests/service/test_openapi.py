import json
import os
import subprocess
import sys
from pathlib import Path

from tests.service.calls import answer

STORED = Path(__file__).with_name("openapi.json")


def examples(document, route):
    return document["paths"][route]["post"]["requestBody"]["content"]["application/json"]


def test_the_document_matches_the_stored_copy(client):
    """After a change that breaks no client, run this with UPDATE_STORED=1."""
    document = answer(client.get("/openapi.json"))
    del document["info"]["version"]
    for route in ("/classify", "/forecast", "/embed"):
        del examples(document, route)["examples"]  # they come from the loaded models
    if os.environ.get("UPDATE_STORED"):
        STORED.write_text(json.dumps(document, indent=1) + "\n")
    assert document == json.loads(STORED.read_text())


def test_every_example_is_answered(client):
    document, asked = answer(client.get("/openapi.json")), []
    for route in ("/classify", "/forecast"):
        for name, example in examples(document, route)["examples"].items():
            assert example["value"] == client.get(f"/models/{name}").json()["example"]
            asked.append(answer(client.post(route, json=example["value"]))["model"])
    assert len(set(asked)) == 6


def test_schemathesis_finds_no_500_and_no_reply_outside_the_schema(server, tmp_path):
    """FUZZ_EXAMPLES sets how long it looks."""
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "waves"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,"
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
        *("--checks", checks + "response_schema_conformance", "--phases", "examples,fuzzing"),
        *("--max-examples", os.environ.get("FUZZ_EXAMPLES", "15"), "--seed", "1"),
        *("--suppress-health-check", "all", "--request-timeout", "600"),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
