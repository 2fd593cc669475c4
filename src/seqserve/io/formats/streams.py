"""The bytes and the text of a file or a body, unpacked and decoded."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import IO
from zipfile import BadZipFile, ZipFile

import pyarrow as pa
from charset_normalizer import from_bytes

from ...core.errors import InputError, brief
from ..options import ARROW, EXCEL, PARQUET, Body
from ..table import listed

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAGIC = {b"\x1f\x8b\x08": ".gz", b"\xfd7zXZ\0": ".xz", b"\x28\xb5\x2f\xfd": ".zst"}
BODY_SUFFIXES = {PARQUET: ".parquet", ARROW: ".arrow", EXCEL: ".xlsx"}
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what spreadsheets save
ENCODING_SAMPLE = 1 << 22  # bytes


def source_name(source: Path | Body) -> str:
    return str(source) if isinstance(source, Path) else "The table"


def format_suffix(source: Path | Body) -> str:
    """The suffix that tells the format: `.csv` for `sales.csv.gz`."""
    if isinstance(source, Body):
        return BODY_SUFFIXES.get(source.media_type, ".csv")
    if source.suffix.lower() == ".zip":
        with unpacking(source), ZipFile(source) as archive:
            return PurePath(only_member(archive, source)).suffix.lower()
    inner = source.with_suffix("") if source.suffix.lower() in COMPRESSED else source
    return inner.suffix.lower()


def only_member(archive: ZipFile, path: Path) -> str:
    names = [each.filename for each in archive.infolist() if not each.is_dir()]
    names = [name for name in names if not PurePath(name).name.startswith(".")]
    if len(names) != 1:
        raise InputError(f"{path} holds {listed(names) or 'no file'}. Unpack it, and give one.")
    return names[0]


@contextmanager
def unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, zlib.error, lzma.LZMAError, BadZipFile, RuntimeError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the file's
            raise
        raise InputError(f"{path} cannot be unpacked ({error}). Compress it again.") from None


def compression(start: bytes) -> str | None:
    return next((suffix for magic, suffix in MAGIC.items() if start.startswith(magic)), None)


@contextmanager
def open_bytes(source: Path | Body) -> Iterator[IO[bytes]]:
    if isinstance(source, Body):
        if compression(source.data):
            raise InputError(
                "The table is compressed. Say so with `Content-Encoding`, or unpack it."
            )
        yield io.BytesIO(source.data)
        return
    with ExitStack() as stack:
        file = stack.enter_context(source.open("rb"))
        suffix = source.suffix.lower()
        packed = compression(file.peek(8)) or (suffix if suffix in (".bz2", ".zip") else None)
        if not packed:
            yield file
            return
        stack.enter_context(unpacking(source))
        if packed == ".zip":
            archive = stack.enter_context(ZipFile(file))
            stream = archive.open(only_member(archive, source))
        elif packed == ".zst":
            stream = pa.CompressedInputStream(file, "zstd")
        else:
            stream = {".gz": gzip, ".bz2": bz2, ".xz": lzma}[packed].open(file)
        yield stack.enter_context(stream)


@contextmanager
def open_seekable(source: Path | Body) -> Iterator[IO[bytes]]:
    """For formats whose index is at their end."""
    with open_bytes(source) as file:
        yield file if type(file) in (io.BufferedReader, io.BytesIO) else io.BytesIO(file.read())


def find_encoding(source: Path | Body) -> str:
    with open_bytes(source) as file:
        start = file.read(ENCODING_SAMPLE)
    if len(start) == ENCODING_SAMPLE:  # end on a whole character
        start = start[: next((n for n in range(len(start) - 2, 0, -2) if start[n] < 0x40), 0)]
    # A table is no prose: scoring how a chunk of it reads would take some UTF-8 for Windows-1252.
    found = from_bytes(
        start, steps=1, chunk_size=0, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    return found.encoding if found else "utf_8"


@contextmanager
def open_text(source: Path | Body, encoding: str | None = None) -> Iterator[IO[str]]:
    """Lines end in a line feed, whatever the file had."""
    encoding = encoding or getattr(source, "charset", None) or find_encoding(source)
    with open_bytes(source) as raw:
        try:
            codec = "utf-8-sig" if encoding.lower() in ("utf_8", "utf-8", "utf8") else encoding
            text = io.TextIOWrapper(raw, codec)
        except (LookupError, ValueError):
            raise InputError(
                f"There is no encoding {brief(encoding)}. Try utf-8, windows-1252 or utf-16."
            ) from None
        try:
            with text:
                yield text
        except UnicodeError:
            raise InputError(
                f"{source_name(source)} is not {encoding.replace('_', '-').upper()} text. Save it "
                "as CSV UTF-8, or name its encoding with --encoding."
            ) from None


def list_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Sorted paths within `folder`, without hidden ones. A class's folder may be a link."""
    files = (
        path.relative_to(folder)
        for top in sorted(folder.iterdir())
        for path in (sorted(top.rglob("*")) if top.is_dir() else [top])
        if path.suffix.lower() in suffixes
    )
    return [file for file in files if not any(part.startswith(".") for part in file.parts)]
