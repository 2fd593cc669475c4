"""The headers that say what a body is: Content-Type, Content-Encoding and Accept."""

from email.message import Message
from functools import lru_cache

from seqserve.core.errors import brief
from seqserve.io.options import TABLE_TYPES

from .problems import HttpError

JSON = "application/json"
CODECS = {b"gzip": "gzip", b"x-gzip": "gzip", b"zstd": "zstd", b"identity": None}
UNPACKED_CHUNK = 2**20


def parameterised(header: str) -> tuple[str, Message]:
    """A media type in lower case, and a message that has its parameters."""
    message = Message()
    message["content-type"] = header
    return header.partition(";")[0].strip().lower(), message


@lru_cache(maxsize=64)
def content_type(header: bytes) -> tuple[str, str | None]:
    """The media type and the charset."""
    media_type, message = parameterised(header[:256].decode("latin-1"))
    return media_type, message.get_content_charset()


@lru_cache(maxsize=64)
def accepted_table(header: bytes) -> str | None:
    """The media type of a table, if Accept prefers one to JSON. Of equals, the first listed."""
    weights: dict[str, float] = {}
    for choice in header[:2048].decode("latin-1").split(","):
        media_type, message = parameterised(choice)
        weight = str(message.get_param("q", "1"))
        weights[media_type] = float(weight) if weight.replace(".", "", 1).isdecimal() else 0
    weights.setdefault(JSON, weights.get("application/*", weights.get("*/*", 0)))
    if weights.keys().isdisjoint(TABLE_TYPES):
        return None
    from seqserve.io.writing import BY_MEDIA_TYPE

    offered = (each for each in weights if each == JSON or each in BY_MEDIA_TYPE)
    best = max(offered, key=weights.__getitem__)
    return best if best != JSON and weights[best] else None


def codec_of(header: bytes) -> str | None:
    if (name := header.strip().lower()) not in CODECS:
        shown = brief(header.decode("latin-1"))
        raise HttpError(415, f"Content-Encoding is {shown}. Send gzip or zstd, or leave it out.")
    return CODECS[name]


def unpack(packed: bytes, codec: str, limit: int) -> bytes:
    """Stops as soon as the limit is passed. This blocks."""
    import pyarrow as pa

    chunks, size = [], 0
    try:
        with pa.input_stream(pa.py_buffer(packed), compression=codec) as stream:
            while chunk := stream.read(UNPACKED_CHUNK):
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise too_large(limit, "Unpacked, the body")
    except OSError as error:
        raise HttpError(400, f"The body is not valid {codec} ({error}).") from None
    return b"".join(chunks)


def too_large(limit: int, what: str = "The body") -> HttpError:
    return HttpError(413, f"{what} is over the limit of {limit:,} bytes. Split the request.")
