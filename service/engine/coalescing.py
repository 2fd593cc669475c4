"""Small requests that arrive together are answered as one.

Checking a request takes about a hundred NumPy calls however few its items, which is several times
what a small model's run costs. No item's answer depends on its neighbours, so they can share those.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field

from .outcome import LIGHT_BYTES, LIGHT_ITEMS, Outcome

AnswerAll = Callable[[list[object], int], Awaitable[Outcome | None]]


@dataclass(slots=True)
class Group:
    items: list[object] = field(default_factory=list)
    body_bytes: int = 0
    followers: list[asyncio.Future[Outcome | None]] = field(default_factory=list)


class Coalescer:
    """The first request of a group waits for one turn of the event loop, and then does the work."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Group] = {}
        self.found_company = False  # whether the last group had several requests

    async def answer(
        self, key: Hashable, items: Sequence[object], body_bytes: int, answer_all: AnswerAll
    ) -> Outcome | None:
        """Requests with equal keys have the same options. None means: answer this one alone.

        So it is after any failure, which each request must then meet, or not, by itself.
        """
        group = self._open.get(key)
        if (
            group is None
            or len(group.items) + len(items) > LIGHT_ITEMS
            or group.body_bytes + body_bytes > LIGHT_BYTES
        ):
            group = self._open[key] = Group()
        start = len(group.items)
        group.items += items
        group.body_bytes += body_bytes
        if start:
            group.followers.append(asyncio.get_running_loop().create_future())
            whole = await group.followers[-1]
        else:
            whole = await self._lead(key, group, answer_all)
        return whole and whole.part(start, start + len(items))

    async def _lead(self, key: Hashable, group: Group, answer_all: AnswerAll) -> Outcome | None:
        whole = None
        try:
            try:
                await asyncio.sleep(0)
            finally:
                if self._open.get(key) is group:
                    del self._open[key]
            self.found_company = bool(group.followers)
            if group.followers:
                whole = await answer_all(group.items, 1 + len(group.followers))
        except Exception:
            return None
        finally:
            for follower in group.followers:
                if not follower.cancelled():
                    follower.set_result(whole)
        return whole
