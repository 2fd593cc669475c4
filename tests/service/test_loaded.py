import asyncio
from threading import Event

import pytest

from seqserve.kinds import ROUTES
from seqserve.service.engine import loaded as module
from seqserve.service.engine.limits import OverloadedError, Question
from seqserve.service.engine.scheduler import Cores
from seqserve.service.settings import EngineSettings
from tests.servers import PATIENCE


@pytest.fixture
def stuck(text_bundle):
    """A text model whose tokenizer waits at the text "wait", and the event that frees it."""
    settings, free = EngineSettings(models=text_bundle, threads=1), Event()
    served = module.LoadedModel(text_bundle / "1", settings, Cores())
    encode = served.model.task.encode

    def waiting(items, options):
        assert "wait" not in items.texts or free.wait(PATIENCE)
        return encode(items, options)

    served.model.task.encode = waiting
    return served, free


async def ask(served, texts):
    route = ROUTES["classify"]
    outcome = await served.answer_items(Question.of(route, route.options()), texts, 5000, None)
    return outcome.answers[0].records()


def test_tokenizing_long_texts_blocks_neither_the_event_loop_nor_the_next_request(stuck):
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
        with pytest.raises(OverloadedError):
            await ask(served, ["warm"] * 65)
        assert await ask(served, ["warm"])
        free.set()
        await first
        assert len(await ask(served, ["warm"] * 65)) == 65

    asyncio.run(run())
