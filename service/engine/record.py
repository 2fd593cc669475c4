"""Writes the record off the requests' path, and keeps the live scores fresh.

A request only leaves its answers in a list. One thread turns them into rows and writes them, twice
a second. While the database is away, the rows wait in memory up to a bound, and then are counted.
A worker that stops meanwhile leaves its rows in files, which any later worker writes.
"""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from seqserve.core.errors import InputError
from seqserve.io.writing import replace_file
from seqserve.live.answers import Served, tabulate_answers
from seqserve.live.pairs import ANSWERS
from seqserve.live.store import RefusedError, Store, UnreachableError
from seqserve.live.tallies import score_versions
from seqserve.task import Scores

from ..settings import HttpSettings
from . import metrics
from .limits import NotReadyError, Outcome
from .loaded import LoadedModel
from .registry import Listing

WRITE_SECONDS = 0.5
SCORE_SECONDS = 2
PRUNE_SECONDS = 60
STOP_SECONDS = 4  # for which a stopping worker tries a database that is away
MAX_QUEUE_BYTES = 128 * 2**20  # of answers that wait to become rows, and again of rows
JOINED_BYTES = 2**20  # waiting rows are joined up to this, except those that were tried
REQUEST_BYTES = 4096  # of the objects around one request's arrays
KEPT_FILES = 16  # that are written at a time, so that new answers have their turn
MAX_VERSIONS = 5  # of a model that have live scores, besides those being served
FEEDBACK_ROWS = 50_000  # in one transaction
PAUSE_SECONDS = 0.11  # between those: SQLite's other writers look for their turn every 0.1 s

T = TypeVar("T")

log = logging.getLogger(__name__)


class RecordWriter:
    def __init__(self, settings: HttpSettings) -> None:
        """Opens the record. A PostgreSQL that is down may come later; any other fault is raised."""
        assert settings.record
        self._settings = settings
        self._store = Store(settings.record.get_secret_value(), create=True)
        self._thread = ThreadPoolExecutor(1, "record")
        self._wake = asyncio.Event()
        self.scores: dict[tuple[str, str], Scores] = {}  # by model and version
        # The event loop's:
        self._queue: list[Served] = []
        self._queue_bytes = 0
        self._overflowed = metrics.RECORD_DROPPED.cells("overflow")
        # The thread's:
        self._backlog: deque[pa.Table] = deque()
        self._stored, self._waiting = metrics.RECORDED.cells(), metrics.RECORD_WAITING.cells()
        self._dropped = metrics.RECORD_DROPPED.cells("database")
        self._failures = metrics.RECORD_FAILURES.cells()
        self._abandoned = metrics.RECORD_DROPPED.cells("stopped")
        home = os.environ.get("HOME", "/")  # Path.home() fails for a container's unnamed user
        state = os.environ.get("XDG_STATE_HOME") or Path(home, ".local/state")
        digest = sha256(self._store.name.encode()).hexdigest()[:16]
        self._folder = Path(state, "seqserve", f"record-{digest}")  # for rows that outlast a worker
        self._is_failing = False
        self._changes, self._score_at, self._prune_at = -1, 0.0, 0.0
        try:
            self._store.check()
        except UnreachableError as error:
            if not self._store.is_remote:
                raise
            self._note_failure(error)
        else:
            self._tend([])

    def describe_live(self, listing: Listing) -> dict[str, Scores]:
        """Gives a model's live scores by version, each with its scores on validation data."""
        loaded = {each.version: each.manifest for each in (listing, listing.canary) if each}
        own = {key[1]: scores for key, scores in self.scores.items() if key[0] == listing.name}
        found = {}
        for version in [*list(own)[-MAX_VERSIONS:], *filter(own.__contains__, loaded)]:
            stored = (version in loaded and loaded[version].validation_scores) or {}
            names = [name for name, value in own[version].items() if isinstance(value, float)]
            if stored.get("scaled"):  # these were in z-scores
                names = [name for name in names if name not in ("mae", "mse")]
            validation = {name: stored[name] for name in names if name in stored}
            found[version] = own[version] | {"validation": validation}
        return found

    def add(self, loaded: LoadedModel, outcome: Outcome, request: str) -> None:
        """Queues the answers of a request whose reply has left."""
        if not outcome.has_actuals:
            return
        share = outcome.part.start, outcome.part.stop, request
        if self._queue and self._queue[-1].answers is outcome.answers[0]:  # the same batch
            self._queue[-1].requests.append(share)
            return
        if self._queue_bytes > MAX_QUEUE_BYTES:
            self._overflowed[0] += outcome.items
            return
        task = loaded.model.task
        source = loaded.name, loaded.version, task.contract, task.season
        size = REQUEST_BYTES + 8 * outcome.numbers
        for inputs, answers in zip(outcome.inputs, outcome.answers, strict=False):  # not the totals
            own = share if outcome.light else (0, len(answers), request)
            self._queue.append(Served(*source, time.time(), inputs, answers, [own]))
            size += 2 * sum(each.count_bytes() for each in inputs.groups)
        self._queue_bytes += size
        if self._queue_bytes > MAX_QUEUE_BYTES // 4:
            self._wake.set()

    async def keep_writing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), WRITE_SECONDS)
            await asyncio.shield(self._flush())

    def _flush(self) -> "asyncio.Future[None]":
        served, self._queue, self._queue_bytes = self._queue, [], 0
        self._wake.clear()
        return asyncio.get_running_loop().run_in_executor(self._thread, self._tend, served)

    async def drain(self) -> None:
        """Writes all that waits, before the worker ends."""
        deadline = time.monotonic() + STOP_SECONDS
        await self._flush()
        while self._backlog and time.monotonic() < deadline:
            await asyncio.sleep(WRITE_SECONDS)
            await self._flush()
        await self._call(self._keep_backlog)
        await self._call(self._store.close)

    async def _call(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except UnreachableError as error:
            log.error("%s", error)
            raise NotReadyError("The record's database is away. Send this again later.") from None

    async def find_channels(self, model: str, id: str) -> dict[str, str]:
        await asyncio.shield(self._flush())
        return await self._call(self._store.read_channels, model, id)

    async def add_actuals(self, actuals: pa.Table) -> int:
        """Stores actuals before it returns, and counts those that have an answer."""
        matched = 0
        for start in range(0, len(actuals), FEEDBACK_ROWS):
            await asyncio.sleep(PAUSE_SECONDS if start else 0)
            if self._queue:
                await asyncio.shield(self._flush())
            matched += await self._call(
                self._store.add_actuals, actuals.slice(start, FEEDBACK_ROWS)
            )
        self._score_at = 0
        self._wake.set()
        return matched

    # The thread

    def _tend(self, served: list[Served]) -> None:
        self._add_rows(served)
        try:
            self._write_backlog()
            self._write_kept()
            self._prune()
            self._update_scores()
        except Exception as error:  # nothing may end the recording
            self._note_failure(error)
        else:
            if self._is_failing:
                log.info("The record is being written again.")
            self._is_failing = False
        self._waiting[0] = sum(map(len, self._backlog))

    def _note_failure(self, error: Exception) -> None:
        self._failures[0] += 1
        if not self._is_failing:
            fault = None if isinstance(error, InputError) else error
            log.error("Answers wait in memory. %s", error, exc_info=fault)
        self._is_failing, self._score_at = True, 0

    def _add_rows(self, served: list[Served]) -> None:
        if not served:
            return
        try:
            rows = tabulate_answers(served, with_inputs=self._settings.record_inputs)
        except Exception:
            log.exception("Some answers cannot be recorded.")
            self._dropped[0] += sum(len(each.answers) for each in served)
            return
        if sum(each.nbytes for each in self._backlog) > MAX_QUEUE_BYTES:
            self._dropped[0] += len(rows)
        elif len(self._backlog) > 1 and self._backlog[-1].nbytes < JOINED_BYTES:
            self._backlog[-1] = pa.concat_tables([self._backlog[-1], rows]).combine_chunks()
        elif len(rows):
            self._backlog.append(rows)

    def _write_rows(self, rows: pa.Table, again: bool) -> None:
        try:
            self._stored[0] += len(rows) * self._store.add_answers(rows, again=again)
        except Exception as error:
            if isinstance(error, InputError) and not isinstance(error, RefusedError):
                raise  # it is away, or is no record of this release, which an operator can mend
            log.exception("%d answer(s) cannot be recorded.", len(rows))
            self._dropped[0] += len(rows)

    def _write_backlog(self) -> None:
        again = self._is_failing  # a commit may have worked, and its reply been lost
        while self._backlog:
            self._write_rows(self._backlog[0], again)
            self._backlog.popleft()
            again = False

    def _keep_backlog(self) -> None:
        """Leaves the rows that the database did not take in files."""
        if not (count := sum(map(len, self._backlog))):
            return
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            while self._backlog:
                path = self._folder / f"{time.time_ns()}-{os.getpid()}.arrow"
                with replace_file(path) as file, pa.ipc.new_file(file, ANSWERS) as writer:
                    writer.write_table(self._backlog[0])
                self._backlog.popleft()
        except OSError as error:
            self._abandoned[0] += (lost := sum(map(len, self._backlog)))
            message = "%d answer(s) are lost: the database is away, and no file can keep them. %s"
            log.error(message, lost, error, extra={"fields": {"lost": lost}})
            self._backlog.clear()
        else:
            log.warning("%d answer(s) wait in %s for the next start.", count, self._folder)

    def _write_kept(self) -> None:
        """Writes a few of the files that stopped workers left. Others may be doing the same."""
        for path in sorted(self._folder.glob("*.arrow"))[:KEPT_FILES]:
            with suppress(FileNotFoundError):
                try:
                    rows = pa.ipc.open_file(path.read_bytes()).read_all()
                except pa.ArrowException as error:
                    log.error("The answers in %s cannot be read: %s", path, error)
                    path.rename(path.with_suffix(".damaged"))
                else:
                    self._write_rows(rows, again=True)
                    path.unlink()

    def _prune(self) -> None:
        if (days := self._settings.record_days) and time.monotonic() >= self._prune_at:
            more = self._store.delete_older(time.time() - days * 86_400)
            self._prune_at = time.monotonic() + (0 if more else min(PRUNE_SECONDS, days * 8640))

    def _update_scores(self) -> None:
        if time.monotonic() >= self._score_at:
            self._score_at = time.monotonic() + SCORE_SECONDS
            if (changes := self._store.count_changes()) != self._changes:
                self.scores = score_versions(self._store.read_tallies())
                self._changes = changes
