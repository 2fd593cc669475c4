"""FastAPI with a pydantic body. The model runs in the handler, or in a batcher with no timer."""

import asyncio
import multiprocessing
import socket

import msgspec
import uvicorn
from fastapi import FastAPI, Response
from pydantic import BaseModel

from .stock import Reply, Sequences, Setup, StockModel


class Request(BaseModel):
    sequences: Sequences


def work(setup: Setup) -> None:
    model = StockModel(setup)
    app = FastAPI(telemetry={"tracing": False, "metrics": False, "logs": False})
    waiting: list[tuple[Sequences, asyncio.Future[Reply]]] = []

    def run_waiting() -> None:
        while batch := waiting[: setup.batch]:
            del waiting[: setup.batch]
            replies = model.answer([items for items, _ in batch])
            for (_, future), reply in zip(batch, replies, strict=True):
                future.set_result(reply)

    @app.post(setup.route)
    async def answer(request: Request) -> Response:
        if setup.batch == 1:
            (reply,) = model.answer([request.sequences])
        else:
            loop = asyncio.get_running_loop()
            if not waiting:
                loop.call_soon(run_waiting)
            waiting.append((request.sequences, future := loop.create_future()))
            reply = await future
        return Response(msgspec.json.encode(reply), media_type="application/json")

    config = uvicorn.Config(
        app,
        loop="uvloop",
        http="httptools",
        log_level="error",
        access_log=False,
        proxy_headers=False,
    )
    # A socket each spreads connections evenly, which uvicorn's own `--workers` does not.
    listener = socket.create_server(("127.0.0.1", setup.port), reuse_port=True)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    setup = Setup.from_environment()
    for _ in range(setup.workers - 1):
        multiprocessing.get_context("fork").Process(target=work, args=(setup,)).start()
    work(setup)
