"""LitServe, with its ZeroMQ queue."""

from typing import Any

import litserve

from .stock import Setup, StockModel


class Api(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.model = StockModel(Setup.from_environment())

    def decode_request(self, request: dict[str, Any]) -> Any:
        return request["sequences"]

    def predict(self, x: Any) -> Any:
        return self.model.answer(x) if self.max_batch_size > 1 else self.model.answer([x])[0]


if __name__ == "__main__":
    setup = Setup.from_environment()
    wait = 0.001 if setup.batch > 1 else 0
    api = Api(max_batch_size=setup.batch, batch_timeout=wait, api_path=setup.route)
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=setup.workers, fast_queue=True
    )
    server.run(
        host="127.0.0.1",
        port=setup.port,
        num_api_servers=setup.fronts,
        log_level="error",
        generate_client_file=False,
        access_log=False,
    )
