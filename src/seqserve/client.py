"""`connect`: a served model with the methods of a loaded one. Tables travel as Arrow."""

import io
import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urlencode

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import urllib3
from PIL import Image

from .core.arrays import Array
from .core.errors import InputError, TooLargeError, quote_value
from .core.panel import Columns, offsets_of
from .core.record import Record, validate_record
from .encoder.image import image_from_array
from .io.answers import WarningSummary
from .io.arguments import Data, as_source, split_keywords
from .io.cells import encode_ids, row_codes
from .io.formats.reading import read_table
from .io.layout import open_series
from .io.options import ARROW, Expected, Reading, Source, is_table
from .io.roles import Names, find_list_roles, find_sequence_roles, find_text_roles, role_columns
from .io.sequences import parse_values
from .io.series import read_future_names
from .io.table import Table, restore_type
from .io.writing import write_arrow
from .kinds import ROUTES
from .live.actuals import Contract, find_step_keys
from .model import Answering
from .task import Route

JSON = "application/json"
FIRST_ITEMS = 1000  # in the first request, whose time sets the size of the others
REQUEST_SECONDS = 5
REQUEST_BYTES = 16 * 2**20
FEEDBACK_ROWS = 250_000
REQUESTS_AT_ONCE = 3
RETRIES = 30
TOTALS_ADVICE = (
    "`totals` needs all series in one request, and the service did not take so many. Raise its "
    "--max-items, --max-body-bytes or --timeout, or use `seqserve.load`."
)
INFINITE = re.compile(r"[\[ ]-?Infinity[,\]]")
NUMBERED = re.compile(
    r"\b(Rows? |[Ii]tem |Series |Text |(?:sequences|texts|images)\[)(\d+)(?![\d/])"
)


class ServiceError(OSError):
    """The service cannot be reached, stays busy, or has a fault. The input may be fine."""


class DeadlineError(ServiceError):
    """The service gave up on a request that took too long."""


ERRORS = {413: TooLargeError, 429: ServiceError, 504: DeadlineError}

Fields = dict[str, Any]  # of a request, besides its items
Parcel = tuple[bytes, str, Fields]  # a body, its media type, and the query
Roles = tuple[dict[str, Names], bool]  # columns by their flags, and whether an item is several rows
Replies = list[tuple[range, Any]]  # each part of the items, and its reply as JSON or in Arrow


@dataclass(frozen=True)
class Load:
    """Items that may be sent in several requests."""

    sizes: Array  # [items]: about how many bytes each takes
    encode: Callable[[range, Fields], Parcel]
    rows_of: Callable[[range], Array] | None = None  # the caller's numbers of a request's rows
    has_ids: bool = False

    def renumber(self, message: str, part: range) -> str:
        """Counts the rows and items that a message names as the caller does, not the request."""

        def respell(found: re.Match[str]) -> str:
            word, number = found[1], int(found[2])
            if word.startswith("Row"):
                rows = self.rows_of(part) if self.rows_of else ()
                return f"{word}{rows[number - 1] if 0 < number <= len(rows) else number}"
            return f"{word}{number + (0 if self.has_ids else part.start)}"

        return NUMBERED.sub(respell, message)


class RemoteModel(Answering):
    """One model of a running service. Safe to call from several threads."""

    def __init__(
        self, url: str, name: str, api_key: str | None, version: str | None, timeout: float
    ) -> None:
        self._arguments = url, name, api_key, version, timeout
        self.url, self.name, self.version = url.rstrip("/"), name, version
        if not re.match("https?://", url):
            raise InputError(
                f"The URL is {quote_value(url)}. Give one such as http://localhost:8000."
            )
        # A request that may have been answered is not repeated, since it would be recorded twice.
        retries = urllib3.Retry(
            *(None, 3, 0, 0, RETRIES, 0),
            allowed_methods=None,
            status_forcelist=(429, 503),
            backoff_factor=0.1,
            backoff_max=5,
            raise_on_status=False,
        )
        self._key = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._pool = urllib3.PoolManager(maxsize=16, retries=retries, timeout=timeout)
        query = f"?{urlencode({'version': version})}" if version else ""
        self.details = self._request("GET", f"/models/{quote(name, safe='')}{query}").json()
        self.routes = [route.removeprefix("/") for route in self.details["routes"]]
        self._packing = PACKINGS[
            "histories" if "forecast" in self.routes else self.details["field"]
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the arguments, the API key among them, so that a copy connects anew."""
        return RemoteModel, self._arguments

    def __repr__(self) -> str:
        return f"<{self.details['task']} {self.name} at {self.url}>"

    def _request(
        self, method: str, path: str, body: bytes | None = None, **headers: str
    ) -> urllib3.BaseHTTPResponse:
        headers = {name.replace("_", "-"): value for name, value in headers.items()} | self._key
        try:
            reply = self._pool.request(method, self.url + path, body, None, headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise ServiceError(f"{self.url} did not answer: {cause}") from None
        if reply.status == 200:
            return reply
        is_problem = "problem+json" in reply.headers.get("content-type", "")
        detail = reply.json()["detail"] if is_problem else f"{self.url} gave HTTP {reply.status}."
        usual = InputError if 400 <= reply.status < 500 else ServiceError
        raise ERRORS.get(reply.status, usual)(detail)

    def _find_route(self, name: str | None, totals: bool) -> Route:
        main = self.details["route"].removeprefix("/")
        if (name := name or main) not in self.routes:
            raise InputError(f"{self.name} is a {self.details['task']}. Call `{main}` instead.")
        if totals and not ROUTES[name].add_totals:
            raise InputError(f"Only forecasts add up. Leave out --totals for `{name}`.")
        return ROUTES[name]

    def _send(self, path: str, load: Load, fields: Fields, accept: str, part: range) -> Replies:
        """Sends these items, in halves if the service finds them too many.

        The first reply's version is added to `fields`, so that a canary takes all parts or none.
        """
        body, media_type, query = load.encode(part, fields)
        try:
            limit = self.details["limits"]["table_bytes" if media_type == ARROW else "json_bytes"]
            if len(body) > limit:
                what = "One item takes" if len(part) == 1 else "The items take"
                raise TooLargeError(f"{what} {len(body):,} bytes, over the service's limit.")
            target = f"{path}?{urlencode(query, doseq=True)}"
            reply = self._request("POST", target, body, content_type=media_type, accept=accept)
        except (TooLargeError, DeadlineError) as error:
            if fields.get("totals"):
                raise type(error)(f"{TOTALS_ADVICE} It said: {error}") from None
            if len(part) < 2:
                raise
            send = partial(self._send, path, load, fields, accept)
            return send(part[: len(part) // 2]) + send(part[len(part) // 2 :])
        except InputError as error:
            raise InputError(load.renumber(str(error), part)) from None
        if accept == ARROW:
            fields.setdefault("version", reply.headers.get("seqserve-version"))
            return [(part, pa.ipc.open_stream(reply.data).read_all())]
        fields.setdefault("version", (found := orjson.loads(reply.data)).get("version"))
        return [(part, found)]

    def _send_all(self, route: Route, load: Load, fields: Fields, accept: str) -> Replies:
        """Sends the items in parts that fit the service's limits."""
        limits, ends = self.details["limits"], offsets_of(load.sizes)
        most_bytes = min(REQUEST_BYTES, 0.8 * limits["json_bytes"])

        def cut_parts(start: int, most: int) -> Iterator[range]:
            while start < len(load.sizes):
                stop = int(ends.searchsorted(ends[start] + most_bytes, "right")) - 1
                yield (part := range(start, max(start + 1, min(stop, start + most))))
                start = part.stop

        fields = fields | {"model": self.name} | ({"version": self.version} if self.version else {})
        send, started = partial(self._send, f"/{route.name}", load, fields, accept), perf_counter()
        if fields.get("totals"):
            return send(range(len(load.sizes)))
        replies = send(next(cut_parts(0, min(FIRST_ITEMS, limits["items"]))))
        done, sizes = replies[-1][0].stop, [len(part) for part, _ in replies]
        most = max(sizes) if len(sizes) > 1 else limits["items"]
        most = min(most, int(done * REQUEST_SECONDS / (perf_counter() - started)))
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:  # an error cancels those that wait
            return list(chain(replies, *threads.map(send, cut_parts(done, most))))

    def ask(
        self, name: str, items: Iterable[Any], *, totals: bool = False, **given: Any
    ) -> dict[str, Any]:
        route, field = self._find_route(name, totals), self.details["field"]
        options = list_given(validate_record(route.options, given), totals)
        if is_table(items):
            options |= self._packing.list_flags
            load = self._load_table(cast(Source, items), Reading(), options)
        elif isinstance(items, str | bytes | Mapping):
            raise InputError(f"Expected a list of {field}. Put this one in a list.")
        else:
            load = load_list(field, map(self._packing.pack_item, items))
        reply = {"model": self.name, "version": self.details["version"]}
        records: list[Any] = []
        replies = self._send_all(route, load, options, JSON) if len(load.sizes) else []
        for part, reply in replies:
            for record in (own := reply[route.reply_field]):
                if "error" in record:
                    record["error"] = load.renumber(record["error"], part)
            records += own
        return reply | {route.reply_field: records}

    def _answer_frame(
        self, table: Source, name: str | None, keywords: dict[str, Any], totals: bool
    ) -> tuple[list[pa.Table], WarningSummary]:
        route = self._find_route(name, totals)
        options, reading = split_keywords(keywords, route.options)
        future = reading.future_file if route.reads_future else None
        if future and not reading.future and not read_trained_columns(self.details["contract"]):
            reading = reading.model_copy(update={"future": read_future_names(future, reading)})
        reading = reading.model_copy(update={"future_file": None})
        fields = list_given(options, totals) | list_given(reading)
        later = read_table(future, reading) if future else None
        load = self._load_table(table, reading, fields, later)
        summary, tables = WarningSummary(), []
        for part, answers in self._send_all(route, load, fields, ARROW):
            if state := (answers.schema.metadata or {}).get(WarningSummary.KEY):
                summary.merge(state, partial(load.renumber, part=part))
            answers = answers.replace_schema_metadata()
            if not load.has_ids and part.start and pa.types.is_integer(answers["id"].type):
                answers = answers.set_column(0, "id", pc.add(answers["id"], part.start))
            tables.append(answers)
        return tables, summary

    def _load_table(
        self, source: Source, reading: Reading, fields: Fields, future: Table | None = None
    ) -> Load:
        """Finds a table's items as the service would, so as to cut it only between them."""
        rows = to_arrow(table := read_table(source, reading))
        if not (find_roles := self._packing.find_roles):
            raise InputError(f"{self.name} takes a list of {self.details['field']}, not a table.")
        steps = {name: fields.get(name) for name in ("frequency", "aggregate", "fill")}
        roles, stepwise = find_roles(
            table, reading.model_copy(update=steps), self.details["contract"]
        )
        kept = {name for flag in reading.keep for name in role_columns(table, flag)}
        ignored = set(roles.pop("ignored", ())) - kept
        order, offsets = None, np.arange(len(table) + 1)
        if stepwise:
            codes = row_codes(table, roles["id"])
            offsets = offsets_of(np.bincount(codes))
            order = None if (codes[1:] >= codes[:-1]).all() else np.argsort(codes, kind="stable")
        # A part of the table may not show what its columns are for, as the whole of it does.
        flags: dict[str, Any] = {role: ",".join(names) for role, names in roles.items() if names}
        flags |= {"target": roles["target"]} if "target" in flags else {}

        def rows_of(part: range) -> Array:
            places = np.arange(offsets[part.start], offsets[part.stop])
            return places if order is None or len(places) == len(table) else order[places]

        def encode(part: range, fields: Fields) -> Parcel:
            start, stop = offsets[part.start], offsets[part.stop]
            own, is_whole = rows, stop - start == len(table)
            if not is_whole:
                own = rows.slice(start, stop - start) if order is None else rows.take(rows_of(part))
                own, fields = own.drop_columns(list(ignored)), fields | flags
            later = b""
            if future:
                ids = table.select(roles["id"]).take(rows_of(part))
                later = encode_table(to_arrow(future if is_whole else choose_series(future, ids)))
                fields = state_decimal(future) | fields | {"future_bytes": len(later)}
            return encode_table(own) + later, ARROW, spell_query(fields)

        sizes = np.diff(offsets) * -(-rows.nbytes // len(table))
        return Load(sizes, encode, lambda part: table.rows[rows_of(part)], bool(roles["id"]))

    def feedback(self, table: Data | list[dict[str, Any]], **flags: Any) -> dict[str, Any]:
        """Sends actuals to the service's record: ids with labels, or with times and values.

        They may be a table, a file or a list of rows. The keywords name columns, as `id`, `time`,
        `target` and `label` do. Returns how many were `stored`, how many of those `matched` a
        recorded answer, and how many cells were `empty`.
        """
        source = pd.DataFrame(table, dtype=object) if isinstance(table, list) else as_source(table)
        found = read_table(source, reading := validate_record(Reading, flags))
        rows, flags = pa.table(found.columns), state_decimal(found) | flags
        if find_keys := self._packing.find_actual_keys:  # a part may not show the id's columns
            ids = find_keys(found, reading, self.details["contract"])[0]
            flags["id"] = ",".join(ids) or None

        def encode(part: range, fields: Fields) -> Parcel:
            return encode_table(rows.slice(part.start, len(part))), ARROW, spell_query(fields)

        load = Load(np.zeros(0), encode, lambda part: found.rows[part.start : part.stop], True)
        every = range(len(rows))
        send = partial(self._send, "/feedback", load, flags | {"model": self.name}, JSON)
        parts = (every[start:][:FEEDBACK_ROWS] for start in every[::FEEDBACK_ROWS])
        replies = [reply for part in parts for _, reply in send(part)]
        counts = {name: sum(x[name] for x in replies) for name in ("stored", "matched", "empty")}
        return {"model": self.name} | counts


def list_given(record: Record, totals: bool = False) -> Fields:
    given = record.model_dump(exclude_defaults=True, exclude_none=True)
    return given | {"totals": True} if totals else given


def spell_query(fields: Fields) -> Fields:
    return {
        name: json.dumps(value) if isinstance(value, bool) else "[]" if value == [] else value
        for name, value in fields.items()
        if value is not None
    }


def to_arrow(table: Table) -> pa.Table:
    return pa.table({n: restore_type(table[n], table.stored_types.get(n)) for n in table.names})


def state_decimal(table: Table) -> dict[str, Any]:
    """Gives the decimal mark that a file showed as a flag, since its cells travel as text."""
    return {"decimal": table.decimal or ("," if table.continental else None)}


def choose_series(table: Table, ids: Table) -> Table:
    """Keeps the rows that have one of these ids, or all if they cannot be told apart."""
    names = [name for name in map(table.match, ids.names) if name]
    if not names or len(names) < len(ids.names):
        return table
    wanted, (codes, own) = set(map(str, encode_ids(ids, ids.names)[1])), encode_ids(table, names)
    rows = np.flatnonzero(np.array([str(id) in wanted for id in own])[codes])
    return table.take(rows) if len(rows) else table


def encode_table(rows: pa.Table) -> bytes:
    write_arrow(sink := pa.BufferOutputStream(), [rows])
    return bytes(sink.getvalue())


def load_list(field: str, items: Iterable[Any]) -> Load:
    encoded = [encode_item(pack_id(x), f"{field}[{place}]") for place, x in enumerate(items)]

    def encode(part: range, fields: Fields) -> Parcel:
        listed = orjson.Fragment(b"[%b]" % b",".join(encoded[part.start : part.stop]))
        return orjson.dumps(fields | {field: listed}), JSON, {}

    return Load(np.array(list(map(len, encoded)), np.int64) + 1, encode)


def pack_image(item: object) -> object:
    """Saves pixels as a PNG file, which loses nothing. Any other item stays as it is."""
    if isinstance(item, Mapping):
        return {key: pack_image(value) for key, value in item.items()}
    image = image_from_array(item) if isinstance(item, np.ndarray) else item
    if not isinstance(image, Image.Image):
        return item
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def pack_sequence(item: object) -> object:
    """Takes the channels and the times out of pandas' objects, as a loaded model does."""
    fields = item if isinstance(item, Mapping) else {"values": item}
    if not hasattr(values := fields.get("values"), "iloc"):
        return item
    try:
        series = parse_values(values)
    except InputError:  # the service says why, and may skip the item
        return {**fields}
    values = series.values[:, 0]
    if series.names is not None:
        values = dict(zip(series.names, series.values.T, strict=True)) | series.categories
    return {"timestamps": series.timestamps, **fields, "values": values}


def find_text_columns(table: Table, reading: Reading, contract: Contract) -> Roles:
    roles = find_text_roles(table, reading)
    return {"id": roles.id, "text": roles.text, "pair": roles.pair}, False


def find_sequence_columns(table: Table, reading: Reading, contract: Contract) -> Roles:
    expected = Expected(
        labelled=False,
        channels=tuple(contract["channels"]),
        labels=tuple(contract["labels"]),
        steps=contract["max_steps"] if contract["min_steps"] == contract["max_steps"] else None,
        columns=contract.get("columns", {}),
        window=contract.get("window"),
    )
    if listed := find_list_roles(table, reading, expected):
        return {"id": listed.id}, False
    roles, stepwise = find_sequence_roles(table, reading, expected)
    return {"id": roles.id}, stepwise


def find_history_columns(table: Table, reading: Reading, contract: Contract) -> Roles:
    """Finds the columns of a forecaster's table. Those that it does not read are `ignored`."""
    layout, _ = open_series(table, reading, trained := read_trained_columns(contract))
    if layout.steps:
        return {"id": layout.row_id}, False
    targets = () if trained or reading.aggregate == "count" else layout.own.targets
    found = {"id": layout.own.id, "time": layout.own.time, "target": targets}
    return found | {"ignored": layout.ignored}, True


def read_trained_columns(contract: Contract) -> Columns | None:
    stored = (contract.get("tuning") or contract).get("columns")
    return Columns.model_validate(stored, strict=False) if stored else None


class Packing(NamedTuple):
    """How one kind of item is sent. No task can say, as the service shows part of a contract."""

    pack_item: Callable[[object], object]
    find_roles: Callable[[Table, Reading, Contract], Roles] | None  # None if it takes no table
    list_flags: Mapping[str, Any] = {}  # with which a table stands for a list of items
    find_actual_keys: Callable[..., tuple[Any, ...]] | None = None  # the id's columns come first


PACKINGS = {
    "texts": Packing(lambda text: text, find_text_columns),
    "images": Packing(pack_image, None),
    "sequences": Packing(pack_sequence, find_sequence_columns, {"segments": True}),
    "histories": Packing(pack_sequence, find_history_columns, find_actual_keys=find_step_keys),
}


def pack_id(item: object) -> object:
    """Spells an id that is a decimal, or a number too long for orjson."""
    if isinstance(item, Mapping) and type(id := item.get("id")) in (int, Decimal):
        return {**item, "id": orjson.Fragment(json.dumps(id, default=str))}
    return item


def encode_item(item: object, name: str) -> bytes:
    """Writes an item as JSON, with null for NaN. Infinity would be null too, and is refused."""
    try:
        encoded = orjson.dumps(item, to_plain, orjson.OPT_NON_STR_KEYS)
        if b"null" in encoded and INFINITE.search(json.dumps(item, default=to_plain)):
            raise TypeError("it holds an infinite value")
    except TypeError as error:
        raise InputError(f"{name}: {error.__cause__ or error}.") from None
    return encoded


def to_plain(value: Any) -> object:
    """Turns arrays, data frames, times and images into what JSON has."""
    if isinstance(value, bytes | Path):
        return b64encode(value if isinstance(value, bytes) else value.read_bytes()).decode()
    if isinstance(value, Decimal):
        return float(value)
    if value is pd.NA or isinstance(value, orjson.Fragment):  # `json` meets `pack_id`'s
        return None
    if isinstance(value, pd.Period):
        return value.to_timestamp()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if hasattr(value, "columns"):
        return {str(name): value[name] for name in getattr(value, "column_names", value.columns)}
    if isinstance(value, np.ndarray | np.generic):
        return (value.astype(str) if value.dtype.kind == "M" else value).tolist()
    for method in ("to_list", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"{quote_value(value)} cannot be sent as JSON")


def connect(
    url: str,
    name: str,
    api_key: str | None = None,
    *,
    version: str | int | None = None,
    timeout: float = 120,
) -> RemoteModel:
    """Connects to the model `name` of the service at `url`, such as http://localhost:8000.

    By default, each call is answered by the version that the service chooses. `timeout` is the
    seconds to wait for one reply.
    """
    return RemoteModel(url, name, api_key, None if version is None else str(version), timeout)
