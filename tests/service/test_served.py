import asyncio
from threading import Event

import pytest

from seqserve.routes.task import Options
from seqserve.service.engine import served as module
from seqserve.service.engine.scheduler import QueueFullError
from seqserve.service.engine.served import Served
from seqserve.service.process.settings import Settings
from tests.servers import PATIENCE


@pytest.fixture
def stuck(text_bundle):
    """A text model whose tokenizer waits at the text "wait", and the event that frees it."""
    served, free = Served(text_bundle / "1", Settings(models=text_bundle, threads=1)), Event()
    prepare = served.model.task.prepare

    def waiting(item, options):
        assert item != "wait" or free.wait(PATIENCE)
        return prepare(item, options)

    served.model.task.prepare = waiting
    return served, free


async def ask(served, texts):
    answers, _ = await served.answer(texts, Options(), plain=True)
    return answers


def test_tokenizing_blocks_neither_the_event_loop_nor_the_next_request(stuck):
    served, free = stuck

    async def run():
        first = asyncio.create_task(ask(served, ["wait"]))
        await asyncio.sleep(0)
        assert await ask(served, ["warm"])
        assert not first.done()
        free.set()
        assert await first

    asyncio.run(run())


def test_with_many_items_held_only_small_requests_are_taken(stuck, monkeypatch):
    monkeypatch.setattr(module, "MAX_HELD_ITEMS", 100)
    served, free = stuck

    async def run():
        first = asyncio.create_task(ask(served, ["wait"] * 101))
        await asyncio.sleep(0)
        with pytest.raises(QueueFullError):
            await ask(served, ["warm"] * 65)
        assert await ask(served, ["warm"])
        free.set()
        await first
        assert len(await ask(served, ["warm"] * 65)) == 65

    asyncio.run(run())
