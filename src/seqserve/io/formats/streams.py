"""The bytes and the text of a file or a body: its format, compression and encoding."""

import bz2
import codecs
import errno
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import chardetng_py
import pyarrow as pa

from ...core.errors import InputError, TooLargeError, quote_value, stop_if_abandoned
from ..options import ARROW, EXCEL, PARQUET, TEXT, Body
from ..table import Remarks, quote_names

# By the first bytes of the packed file.
UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
NOT_DATA = re.compile("(?i)metadata|readme|licen[cs]e")
BODY_SUFFIXES = {PARQUET: ".parquet", ARROW: ".arrow", EXCEL: ".xlsx", TEXT: ".txt"}
BINARY_FORMATS = {
    rb"PAR1\x15": ".parquet",
    rb"ARROW1\0\0|\xff\xff\xff\xff": ".arrow",
    rb"PK\x03\x04": ".xlsx",
}
FOREIGN_FORMATS = {
    rb"%PDF-": "a PDF",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0\0\0": "a picture",
    rb"RIFF....WEBP|\0...ftyp(hei|avi|mif)": "a picture",
    rb"RIFF....WAVE|ID3[\2-\4]|OggS\0|fLaC\0|\0...ftyp": "a sound or a video",
    rb"\xd0\xcf\x11\xe0": "an old Excel file (.xls), or a workbook with a password",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|table)\b": "a web page",
    rb"(\xef\xbb\xbf)?<\?xml": "an XML file",
    rb"\{\\rtf": "an RTF document",
    rb"SQLite format 3\0|.{8}DUCK@": "a database",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7-Zip or RAR archive",
    rb"\x89HDF|CDF[\1\2]": "an HDF5 or NetCDF file",
    rb"Obj\x01": "an Avro file",
}
ENCODING_SAMPLE = 1 << 22  # bytes
WORD_BREAKS = bytes.maketrans(bytes(range(0x40)), b" " * 0x40)  # no part of a two-byte letter
SAMPLED_WORDS = 5000
# Python's names for the Windows code pages that browsers mean by these.
CODECS = {
    "GBK": "gb18030",
    "Big5": "cp950",
    "Shift_JIS": "cp932",
    "EUC-KR": "cp949",
    "windows-874": "cp874",
}
# Spellings that no Western word has, as Windows-1252 shows them: Wroc³aw, £ódŸ, Sprzeda¿, Gdañsk.
NOT_WESTERN = re.compile(
    rb"[a-ln-z][\xb3\xb9\xbe][a-z]|\xa3[aeou\xf3]|[a-z]\xbf|[a-z]\xf1[ cks]|[CScs]z\xea"
)
# A few accents prove nothing, since Liège could be Ličge. Another script or many accents may.
TELLING = re.compile(
    rb"[\x80-\xff]{3}|[\x8a\x8c\x8d\x8f\x9a\x9c-\x9f\xdd\xf0\xfd\xfe]|(?:[\xc0-\xff][\0-\xbf]*+){6}"
)


@contextmanager
def explain_damage(
    source: Path | Body, fault: str, fix: str, kinds: tuple[type[Exception], ...] = (Exception,)
) -> Iterator[None]:
    """Turns what a library raises for a damaged file into a message. Other causes keep theirs."""
    try:
        yield
    except (InputError, ImportError):
        raise
    except MemoryError:
        advice = f"Split it. If it is small, it is damaged. {fix}"
        raise TooLargeError(f"{source} needs more memory than is free. {advice}") from None
    except kinds as error:
        # A damaged index makes a reader seek before the file's start, which gives EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            error.filename = error.filename or str(source)
            raise
        raise InputError(f"{source} {fault} ({str(error)[:200]}). {fix}") from None


def explain_bad_archive(path: Path) -> AbstractContextManager[None]:
    """Explains only an unpacker's errors, since the file is parsed while it is unpacked."""
    kinds = (EOFError, OSError, RuntimeError, UnicodeError, zlib.error, lzma.LZMAError, BadZipFile)
    return explain_damage(path, "cannot be unpacked", "Compress it again.", kinds)


def check_size(source: Path | Body, size: int) -> None:
    """Refuses a request's body that unpacks to more than its limit."""
    if isinstance(source, Body) and size > source.limit:
        raise TooLargeError(
            f"The table unpacks to over {source.limit:,} bytes. Send it in several parts."
        )


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Lists the paths in `folder`, sorted, without hidden ones. A class's folder may be a link."""
    files = (
        path.relative_to(folder)
        for top in sorted(folder.iterdir())
        for path in (sorted(top.rglob("*")) if top.is_dir() else [top])
        if path.suffix.lower() in suffixes
    )
    return [file for file in files if not any(part.startswith(".") for part in file.parts)]


def format_suffix(source: Path | Body) -> str:
    """Gives the format that the name or the media type states: `.csv` for `sales.csv.gz`."""
    if isinstance(source, Body):
        return BODY_SUFFIXES.get(source.media_type, ".csv")
    if source.suffix.lower() == ".zip":
        with open_member(source) as member:
            return PurePath(member.name).suffix.lower()
    inner = source.with_suffix("") if source.suffix.lower() in COMPRESSED else source
    return inner.suffix.lower()


def find_format(source: Path | Body) -> str:
    """Finds the format, as a suffix. The first bytes count before the name, which may be wrong."""
    with open_bytes(source) as file:
        start = file.read(64)
    for magic, kind in FOREIGN_FORMATS.items():
        if re.match(magic, start, re.DOTALL):
            raise InputError(f"{source} is {kind}. Save its table as CSV or .xlsx.")
    found = (suffix for magic, suffix in BINARY_FORMATS.items() if re.match(magic, start))
    return next(found, None) or format_suffix(source)


@contextmanager
def open_member(path: Path) -> Iterator[IO[bytes]]:
    """Opens the one data file in a zip archive. Publishers pack notes and metadata beside it."""
    with explain_bad_archive(path), ZipFile(path) as archive:
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
        names = [name for name in names if not PurePath(name).name.startswith(".")]
        data = [name for name in names if not NOT_DATA.search(name)] or names
        if len(data) != 1:
            found = quote_names(names) or "no file"
            raise InputError(f"{path} holds {found}. Unpack it, and give one.")
        with archive.open(data[0]) as member:
            yield member


def find_unpacker(start: bytes) -> Callable[[IO[bytes]], Any] | None:
    return next((unpack for magic, unpack in UNPACKERS.items() if re.match(magic, start)), None)


class BodyStream(io.BytesIO):
    """A request's bytes. Any parser of them stops at its next read once the client has left."""

    def read(self, size: int | None = -1) -> bytes:
        stop_if_abandoned()
        return super().read(size)

    def read1(self, size: int | None = -1) -> bytes:
        return self.read(size)


@contextmanager
def open_bytes(source: Path | Body) -> Iterator[IO[bytes]]:
    """Opens a file, unpacked. A body has been unpacked by the service, within its limits."""
    if isinstance(source, Body):
        if find_unpacker(source.data):
            raise InputError(
                "The table is compressed. Say so with `Content-Encoding`, or unpack it."
            )
        yield BodyStream(source.data)
        return
    with source.open("rb") as file:
        if unpack := find_unpacker(file.peek(16)):
            with explain_bad_archive(source), unpack(file) as unpacked:
                yield unpacked
        elif source.suffix.lower() == ".zip":
            with open_member(source) as member:
                yield member
        else:
            yield file


@contextmanager
def open_seekable(source: Path | Body) -> Iterator[IO[bytes]]:
    """Opens a file whose index is at its end. A compressed one is unpacked into memory."""
    with open_bytes(source) as file:
        yield file if type(file) in (io.BufferedReader, BodyStream) else io.BytesIO(file.read())


def detect_encoding(source: Path | Body) -> str:
    """Finds a Unicode encoding, or else has Firefox's detector guess from the distinct words.

    The detector takes a site's domain as a hint. With little to go by, it is given a Western one.
    """
    with open_bytes(source) as file:
        start = file.read(ENCODING_SAMPLE)
    if len(start) == ENCODING_SAMPLE:  # it may end within a letter
        start = start.rpartition(b"\n")[0] or start.rpartition(b" ")[0] or start
    if (marked := json.detect_encoding(start)) != "utf-8":  # by a byte order mark, or by zeros
        return marked
    with suppress(UnicodeError):
        start.decode()
        return "utf-8"
    distinct = dict.fromkeys(start.translate(WORD_BREAKS).split())
    accented = (word for word in distinct if not word.isascii())
    words = b" ".join(islice(accented, SAMPLED_WORDS)) + b" "
    foreign = NOT_WESTERN.search(words)
    found = chardetng_py.detect(words, tld=None if foreign or TELLING.search(words) else b"fr")
    # No spreadsheet saves ISO 8859, so that is likely a wrong guess.
    if found.startswith("ISO-8859") or (foreign and found == "windows-1252"):
        raise InputError(
            f"{source} is not UTF-8 text, and its encoding cannot be told. Save it as "
            "CSV UTF-8, or name its encoding with --encoding."
        )
    return CODECS.get(found, found)


@contextmanager
def open_text(
    source: Path | Body, encoding: str | None = None, remarks: Remarks | None = None
) -> Iterator[IO[str]]:
    """Opens a file as text whose lines end in a line feed. `remarks` get a guessed encoding."""
    stated = encoding or getattr(source, "charset", None)
    encoding = (stated or detect_encoding(source)).lower()
    if remarks and not stated and not encoding.startswith("utf"):
        remarks.choices["encoding"] = encoding
        if encoding != "windows-1252":
            advice = "If letters look wrong, name its encoding with --encoding."
            remarks.warn("encoding", f"The file was read as {encoding}. {advice}")
    with open_bytes(source) as raw:
        try:
            is_utf8 = codecs.lookup(encoding).name == "utf-8"
            text = io.TextIOWrapper(raw, "utf-8-sig" if is_utf8 else encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"There is no encoding {quote_value(encoding)}. Try utf-8, windows-1252 or utf-16."
            ) from None
        try:
            with text:
                yield text
        except UnicodeError:
            raise InputError(
                f"{source} is not {encoding.upper()} text. Save it as CSV UTF-8, or "
                "name its encoding with --encoding."
            ) from None
