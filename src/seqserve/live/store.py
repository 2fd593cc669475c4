"""The record's database, in SQLite or PostgreSQL. docs/live.md describes its tables.

Each write joins its new rows to those of the other side, and adds the pairs to running tallies in
the same transaction. So it does not matter whether an answer or its actual comes first, and reading
the live scores takes no longer as the record grows. Writers take turns, by one lock.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import adbc_driver_postgresql.dbapi
import adbc_driver_sqlite.dbapi
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from adbc_driver_manager import DataError, Error, IntegrityError

from ..core.errors import InputError
from .pairs import ACTUALS, ANSWERS, SERIES, ActualIndex, join_actuals
from .tallies import AMOUNTS, DAY_SECONDS, TALLIES, merge_tallies, tally_pairs

SCHEMA_VERSION = 1
PAGE_ROWS = 16_384  # of answers that are read, or deleted, at once
LOCK_SECONDS = 20
LIVE_DAYS = 7  # live scores cover these, up to the last day on which a version was scored
URL = re.compile(r"postgres(ql)?://")
PASSWORD = re.compile(r"(?<=://)[^/:]*:(.*)@|password=([^&]*)")
SQLITE_MAGIC = b"SQLite format 3\0"

TABLES = (
    """seqserve_answers (
        number {key}, answered DOUBLE PRECISION NOT NULL, request TEXT NOT NULL,
        model TEXT NOT NULL, version TEXT NOT NULL,
        id TEXT NOT NULL, channel TEXT NOT NULL, clock TEXT NOT NULL, target TEXT NOT NULL,
        first_time DOUBLE PRECISION NOT NULL, last_time DOUBLE PRECISION NOT NULL,
        label TEXT NOT NULL, confidence DOUBLE PRECISION NOT NULL,
        scale DOUBLE PRECISION NOT NULL, levels TEXT NOT NULL, steps {bytes},
        input TEXT NOT NULL)""",
    """seqserve_actuals (
        model TEXT, id TEXT, channel TEXT, clock TEXT, time DOUBLE PRECISION,
        value DOUBLE PRECISION NOT NULL, label TEXT NOT NULL, received DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (id, model, channel, clock, time)) {clustered}""",
    """seqserve_sums (
        model TEXT, version TEXT, day BIGINT, forecaster TEXT, score TEXT, step BIGINT,
        magnitude BIGINT, pairs BIGINT NOT NULL,
        numerator DOUBLE PRECISION NOT NULL, denominator DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (model, version, day, forecaster, score, step, magnitude)) {clustered}""",
    """seqserve_counts (
        model TEXT, version TEXT, day BIGINT, actual TEXT, label TEXT, pairs BIGINT NOT NULL,
        PRIMARY KEY (model, version, day, actual, label)) {clustered}""",
)
INDEXES = (
    "seqserve_answers_by_id ON seqserve_answers (id, model, last_time)",
    "seqserve_actuals_by_age ON seqserve_actuals (received)",
)
SAME_SERIES = " AND ".join(f"a.{name} = t.{name}" for name in SERIES)
ANSWER_COLUMNS = ", ".join(f"a.{name}" for name in ANSWERS.names)
WITHOUT_INPUT = ANSWER_COLUMNS.replace("a.input", "CAST('' AS TEXT)")
ANSWER_SPANS = (
    f"(SELECT {', '.join(SERIES)}, MIN(first_time) AS first_time, MAX(last_time) AS last_time "
    f"FROM seqserve_answers WHERE number BETWEEN $1 AND $2 GROUP BY {', '.join(SERIES)})"
)
COUNT_CHANGE = "UPDATE seqserve_schema SET changes = changes + 1"

SQLITE = {"key": "INTEGER PRIMARY KEY", "bytes": "BLOB", "clustered": "WITHOUT ROWID"}
SQLITE_SETTINGS = (
    f"PRAGMA busy_timeout = {LOCK_SECONDS * 1000}",
    "PRAGMA synchronous = NORMAL",
    "PRAGMA temp_store = MEMORY",
    "PRAGMA cache_size = -32768",
    "PRAGMA journal_size_limit = 67108864",
)
POSTGRES = {"key": "BIGINT PRIMARY KEY", "bytes": "BYTEA", "clustered": ""}
POSTGRES_SETTINGS = (
    f"SET lock_timeout = '{LOCK_SECONDS}s'",
    "SET idle_in_transaction_session_timeout = '60s'",  # a frozen replica gives up the lock
    "SET client_min_messages = error",
    # Every join looks a few rows up in an index. Statistics lag, and would choose whole scans.
    *(f"SET enable_{plan} = off" for plan in ("seqscan", "hashjoin", "mergejoin", "material")),
    "SET jit = off",
)
POSTGRES_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 30_000, "keepalives_idle": 10}


class UnreachableError(InputError):
    """The database is down, locked or full. The same call may work later."""


class RefusedError(InputError):
    """The database will never take these rows."""


def is_record(source: object) -> bool:
    """Whether this is a PostgreSQL URL or a SQLite file, and so no file of data."""
    if not isinstance(source, str | Path):
        return False
    if URL.match(str(source)):
        return True
    if not Path(source).is_file():
        return False
    with Path(source).open("rb") as file:
        return file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC


def is_blank(path: Path) -> bool:
    """Whether a new record may be made here. Another worker may just have begun to."""
    if not path.parent.is_dir():
        raise InputError(f"The folder {path.parent} does not exist. Make it for the record.")
    return not path.exists() or (path.is_file() and not path.stat().st_size) or is_record(path)


class Store:
    """One connection, for one thread at a time. It connects on first use, and after any error."""

    def __init__(self, address: str | Path, *, create: bool = False) -> None:
        self._address, self._create = str(address), create
        self.is_remote = bool(URL.match(self._address))
        if not self.is_remote and "://" in self._address:
            raise InputError("A record is a SQLite file, or a URL that starts with postgresql://.")
        self._connection: Any = None

    def __str__(self) -> str:
        return self._hide_password(self._address)

    @property
    def name(self) -> str:
        """What tells this record from others, whatever the password or the working folder."""
        return str(self) if self.is_remote else os.path.realpath(self._address)

    def _hide_password(self, text: str) -> str:
        for found in PASSWORD.findall(self._address):
            for password in filter(None, found):
                text = text.replace(password, "***").replace(unquote(password), "***")
        return text

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Error):
                connection.close()

    def check(self) -> None:
        """Connects, and makes or checks the tables."""
        with self._transaction():
            pass

    def _connect(self) -> None:
        if self.is_remote:
            url = self._address
            for name, value in POSTGRES_TIMEOUTS.items():
                url += "" if f"{name}=" in url else f"{'&' if '?' in url else '?'}{name}={value}"
            self._connection = adbc_driver_postgresql.dbapi.connect(url, autocommit=True)
        else:
            path = Path(self._address).absolute()
            if not is_record(path) and not (self._create and is_blank(path)):
                what = "is no SQLite file" if path.exists() else "does not exist"
                raise InputError(f"{path} {what}. Name the file or URL of `serve --record`.")
            self._connection = adbc_driver_sqlite.dbapi.connect(path.as_uri(), autocommit=True)
        for setting in POSTGRES_SETTINGS if self.is_remote else SQLITE_SETTINGS:
            self._run(setting)
        if self._create and not self._has_tables():
            self._create_tables()
        if not self._has_tables():
            raise InputError(f"{self} holds no record. Name the file or URL of `serve --record`.")
        if (version := self._run("SELECT version FROM seqserve_schema")) != SCHEMA_VERSION:
            raise InputError(f"{self} is a record of version {version}. Upgrade seqserve.")
        self._connection.adbc_connection.set_autocommit(False)

    def _has_tables(self) -> bool:
        if self.is_remote:
            return bool(self._run("SELECT to_regclass('seqserve_schema') IS NOT NULL"))
        return bool(self._run("SELECT 1 FROM sqlite_master WHERE name = 'seqserve_schema'"))

    def _create_tables(self) -> None:
        """Makes the tables, while other workers may be doing the same."""
        if self.is_remote:
            self._run("BEGIN")
            self._run("SELECT 1 FROM pg_advisory_xact_lock(hashtext('seqserve'))")
        else:
            self._run("PRAGMA page_size = 16384")  # fewer, fuller pages for rows of a kilobyte
            for _ in range(10 * LOCK_SECONDS):  # this statement does not wait for a lock by itself
                with suppress(Error):
                    self._run("PRAGMA journal_mode = WAL")
                    break
                time.sleep(0.1)
            self._run("BEGIN IMMEDIATE")
        words = POSTGRES if self.is_remote else SQLITE
        for table in (*TABLES, "seqserve_schema (version BIGINT, changes BIGINT)"):
            self._run(f"CREATE TABLE IF NOT EXISTS {table.format(**words)}")
        for index in INDEXES:
            self._run(f"CREATE INDEX IF NOT EXISTS {index}")
        self._run(
            f"INSERT INTO seqserve_schema SELECT {SCHEMA_VERSION}, 0 "
            "WHERE NOT EXISTS (SELECT 1 FROM seqserve_schema)"
        )
        self._run("COMMIT")

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[None]:
        try:
            if self._connection is None:
                self._connect()
            if write:
                self._run("UPDATE seqserve_schema SET version = version")  # takes the lock
            yield
            self._connection.adbc_connection.commit()
        except BaseException as error:
            self.close()
            if not isinstance(error, Error | OSError):
                raise
            cause = self._hide_password(" ".join(str(error).split())[:400])
            kind = (
                RefusedError if isinstance(error, DataError | IntegrityError) else UnreachableError
            )
            raise kind(f"The record {self} cannot be used: {cause}") from None

    def _run(self, sql: str, *values: object) -> Any:
        """Runs a statement, and gives the first cell of its result, or None."""
        with self._connection.cursor() as cursor:
            rows = cursor.execute(sql, values or None).fetchall()
        return rows[0][0] if rows else None

    def _read_batches(self, schema: pa.Schema, sql: str, *values: object) -> Iterator[pa.Table]:
        with self._connection.cursor() as cursor:
            if not self.is_remote:
                cursor.adbc_statement.set_options(**{"adbc.sqlite.query.batch_rows": "4096"})
            for batch in filter(len, cursor.execute(sql, values or None).fetch_record_batch()):
                yield pa.table(batch.columns, schema.names).cast(schema)

    def _read(self, schema: pa.Schema, sql: str, *values: object) -> pa.Table:
        return pa.concat_tables([schema.empty_table(), *self._read_batches(schema, sql, *values)])

    def _stage(self, rows: pa.Table) -> None:
        """Puts rows in the temporary table `staged`."""
        with self._connection.cursor() as cursor:
            cursor.adbc_ingest("staged", rows, "replace", temporary=True)

    def _upsert(self, table: str, rows: pa.Table, key: list[str], changes: list[str]) -> None:
        self._stage(rows)
        self._run(
            f"INSERT INTO {table} SELECT * FROM staged WHERE true "
            f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {', '.join(changes)}"
        )

    def _add_tallies(self, parts: list[pa.Table]) -> None:
        """Adds to the running tallies, and deletes those that no longer count."""
        for table, rows in merge_tallies(parts).items():
            key = [name for name in rows.column_names if name not in AMOUNTS]
            changes = [f"{n} = {table}.{n} + excluded.{n}" for n in rows.column_names[len(key) :]]
            self._upsert(table, rows, key, changes)
            own = f"FROM {table} WHERE model = $1 AND version = $2"
            for each in rows.group_by(["model", "version"]).aggregate([]).to_pylist():
                is_old = f"day + {LIVE_DAYS} <= (SELECT MAX(day) {own})"
                self._run(f"DELETE {own} AND (pairs = 0 OR {is_old})", *each.values())
            self._run(COUNT_CHANGE)

    def _read_actuals(self, spans: str, *values: object) -> ActualIndex:
        """Reads the actuals that lie in a table of series, each with its first and last time."""
        within = f"{SAME_SERIES} AND t.time BETWEEN a.first_time AND a.last_time"
        sql = f"SELECT t.* FROM {spans} a CROSS JOIN seqserve_actuals t WHERE {within}"
        return ActualIndex(self._read(ACTUALS, sql, *values))

    def _read_last_number(self) -> int:
        return int(self._run("SELECT MAX(number) FROM seqserve_answers") or 0)

    def add_answers(self, answers: pa.Table, *, again: bool = False) -> bool:
        """Stores answers. With `again` they may be there already, and it says if they were new."""
        with self._transaction(write=True):
            key = answers.select(["id", "model", "last_time", "answered"]).slice(0, 1).to_pylist()
            same = "id = $1 AND model = $2 AND last_time = $3 AND answered = $4"
            sql = f"SELECT 1 FROM seqserve_answers WHERE {same} LIMIT 1"
            if again and self._run(sql, *key[0].values()):
                return False
            first = self._read_last_number() + 1
            numbers = pa.array(np.arange(first, first + len(answers)))
            with self._connection.cursor() as cursor:
                rows = answers.add_column(0, "number", numbers)
                cursor.adbc_ingest("seqserve_answers", rows, "append")
            if self._run("SELECT MAX(received) FROM seqserve_actuals"):
                known = self._read_actuals(ANSWER_SPANS, first, first + len(answers) - 1)
                self._add_tallies([x for p in join_actuals(answers, known) for x in tally_pairs(p)])
        return True

    def add_actuals(self, actuals: pa.Table) -> int:
        """Stores or corrects actuals, none of them repeated. Counts those that have an answer."""
        spans = actuals.group_by(SERIES, use_threads=False)
        spans = spans.aggregate([("time", "min"), ("time", "max")])
        with self._transaction(write=True):
            self._stage(spans.rename_columns([*SERIES, "first_time", "last_time"]))
            new, old, changed = self._read_actuals("staged").find_corrections(actuals)
            given, replaced = ActualIndex(new), ActualIndex(old)
            parts, matched = list[pa.Table](), np.zeros(len(new), bool)
            for answers in self._read_batches(
                ANSWERS,
                f"SELECT {WITHOUT_INPUT} FROM staged t CROSS JOIN seqserve_answers a "
                f"WHERE {SAME_SERIES} "
                "AND a.last_time >= t.first_time AND a.first_time <= t.last_time",
            ):
                for pairs in join_actuals(answers, given):
                    matched[rows := pairs["actual_row"].to_numpy()] = True
                    if changed[rows].any():
                        parts += tally_pairs(pairs.filter(changed[rows]))
                for pairs in join_actuals(answers, replaced):
                    parts += tally_pairs(pairs, sign=-1)
            self._add_tallies(parts)
            if changed.any():
                changes = ["value = excluded.value", "label = excluded.label"]
                key = ["id", "model", "channel", "clock", "time"]
                self._upsert("seqserve_actuals", new.filter(changed), key, changes)
        return int(matched.sum())

    def delete_older(self, moment: float) -> bool:
        """Deletes a page of what came before this Unix time. Says whether more may be left."""
        with self._transaction(write=True):
            first = self._run("SELECT MIN(number) FROM seqserve_answers") or 0
            self._run(
                "DELETE FROM seqserve_answers WHERE number < $1 AND answered < $2",
                *(first + PAGE_ROWS, moment),
            )
            sql = "SELECT answered FROM seqserve_answers ORDER BY number LIMIT 1"
            if (self._run(sql) or moment) < moment:
                return True
            sql = "SELECT received FROM seqserve_actuals ORDER BY received LIMIT 1 OFFSET $1"
            until = min(self._run(sql, PAGE_ROWS) or moment, moment)
            self._run("DELETE FROM seqserve_actuals WHERE received <= $1", until)
            # A day's tallies go with its last row.
            day = int(moment // DAY_SECONDS)
            for table in TALLIES:
                if self._run(f"SELECT 1 FROM {table} WHERE day < $1 LIMIT 1", day):
                    self._run(f"DELETE FROM {table} WHERE day < $1", day)
                    self._run(COUNT_CHANGE)
        return until < moment

    def count_changes(self) -> int:
        """Counts the changes to the tallies so far."""
        with self._transaction():
            return int(self._run("SELECT changes FROM seqserve_schema"))

    def read_tallies(self) -> list[pa.Table]:
        with self._transaction():
            return [self._read(each, f"SELECT * FROM {table}") for table, each in TALLIES.items()]

    def read_channels(self, model: str, id: str) -> dict[str, str]:
        """Gives the `channel` of each target that was lately forecast for this id."""
        with self._transaction():
            found = self._read(
                pa.schema([ANSWERS.field("target"), ANSWERS.field("channel")]),
                "SELECT target, channel FROM seqserve_answers WHERE id = $1 AND model = $2 "
                "ORDER BY last_time DESC LIMIT 1000",
                *(id, model),
            )
        return dict(reversed([*zip(*found.to_pydict().values(), strict=True)]))

    def read_pages(
        self, model: str, versions: Sequence[str], *, inputs: bool = False
    ) -> Iterator[tuple[pa.Table, ActualIndex]]:
        """Yields the answers of these versions, or of all, a page at a time, with their actuals."""
        sql = (
            f"SELECT {ANSWER_COLUMNS if inputs else WITHOUT_INPUT} FROM seqserve_answers a "
            "WHERE number BETWEEN $1 AND $2 AND model = $3 ORDER BY number"
        )
        with self._transaction():
            start = self._run("SELECT MIN(number) FROM seqserve_answers") or 1
            end, is_found = self._read_last_number(), False
        for first in range(start, end + 1, PAGE_ROWS):
            page = first, min(first + PAGE_ROWS - 1, end)
            with self._transaction():
                answers = self._read(ANSWERS, sql, *page, model)
                if versions:
                    answers = answers.filter(pc.is_in(answers["version"], pa.array(versions)))
                actuals = self._read_actuals(ANSWER_SPANS, *page) if len(answers) else None
            if actuals:
                is_found = True
                yield answers, actuals
        if not is_found:
            named = f", version {' or '.join(versions)}" if versions else ""
            raise InputError(f"{self} has no answers of {model}{named}.")
