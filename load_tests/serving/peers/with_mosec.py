"""mosec: HTTP and batching in Rust, and the model in Python workers, with msgspec for JSON."""

import sys
from typing import Any

import msgspec
from mosec import Server, Worker

from .stock import Setup, StockModel


class Model(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = StockModel(Setup.from_environment())

    def deserialize(self, data: bytes) -> Any:
        return msgspec.json.decode(data)["sequences"]

    def forward(self, data: Any) -> Any:
        return self.model.answer(data) if self.max_batch_size > 1 else self.model.answer([data])[0]

    def serialize(self, data: Any) -> bytes:
        return msgspec.json.encode(data)


if __name__ == "__main__":
    setup = Setup.from_environment()
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", str(setup.port), "--log-level", "error"]
    server = Server()
    server.append_worker(
        Model, setup.workers, max_batch_size=setup.batch, max_wait_time=1, route=setup.route
    )
    server.run()
