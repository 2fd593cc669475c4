"""Load for your own deployment: each user sends the models' own examples.

    locust -f load_tests/locustfile.py --host http://127.0.0.1:8000

Set SEQSERVE_API_KEY if the service has a key, and LOAD_MODELS to some names, separated by commas,
to leave the other models alone. Locust is a closed loop: each user waits for its answer.
"""

import os
import random
import time

from locust import FastHttpUser, constant_throughput, task

KEY = os.environ.get("SEQSERVE_API_KEY")
NAMES = os.environ.get("LOAD_MODELS", "").replace(",", " ").split()


class Caller(FastHttpUser):
    wait_time = constant_throughput(10)
    default_headers = {"authorization": f"Bearer {KEY}"} if KEY else None

    def on_start(self) -> None:
        names = NAMES or [model["name"] for model in self.client.get("/models").json()["models"]]
        self.models = [self.client.get(f"/models/{name}").json() for name in names]

    @task
    def ask(self) -> None:
        model = random.choice(self.models)
        reply = self.client.post(model["route"], json=model["example"], name=model["name"])
        if reply.status_code == 429:
            time.sleep(float(reply.headers["retry-after"]))
