"""From a file's bytes to its text."""

import codecs
import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from noria.errors import NoriaError
from noria.sizes import MIB

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"), (codecs.BOM_UTF8, "utf-8-sig"),
)  # fmt: skip
_ESCAPED, _BEYOND_ASCII = (
    re.compile("[\udc80-\udcff]"),
    re.compile("[\x80-\ud7ff\ue000-\U0010ffff]"),
)


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoriaError(f"Cannot read {path}: {error.strerror or error}.") from None
    except UnicodeError as error:
        raise NoriaError(f"{path} is not valid {error.args[0]} text. Save it as UTF-8.") from None


def encoding_of(path: Path) -> str:
    """By its byte-order mark. Without one it is UTF-8, or Windows-1252 if none of it is UTF-8."""
    with explained(path), path.open("rb") as stream:
        start = stream.read(4096)
    if marked := next((name for mark, name in _MARKS if start.startswith(mark)), None):
        return marked
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise NoriaError(f"{path} is a spreadsheet or an archive. Save the table as CSV.")
    if 20 * start.count(0) > len(start) or start.startswith(b"\x1f\x8b"):
        raise NoriaError(
            f"{path} is no text, or UTF-16 without a byte-order mark. Save it as UTF-8."
        )
    line, first_bad, has_utf8 = 1, None, False
    with explained(path), path.open(encoding="utf-8", errors="surrogateescape") as text:
        while chunk := text.read(MIB // 4):
            if not first_bad and (bad := _ESCAPED.search(chunk)):
                first_bad = line + chunk.count("\n", 0, bad.start())
            has_utf8, line = has_utf8 or bool(_BEYOND_ASCII.search(chunk)), line + chunk.count("\n")
    if first_bad and has_utf8:
        raise NoriaError(
            f"{path} mixes UTF-8 with another encoding, first on line {first_bad}. Save it as "
            f"UTF-8."
        )
    if first_bad:
        warnings.warn(f"{path} is not UTF-8, and is read as Windows-1252.", stacklevel=2)
    return "cp1252" if first_bad else "utf-8"


@contextlib.contextmanager
def opened(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line ending comes as a newline, inside quotes too."""
    with explained(path), path.open(encoding=encoding) as stream:
        yield stream


def file_digest(path: Path) -> str:
    with explained(path), path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_text(path: Path) -> str:
    if os.path.exists(path) and not path.is_file():  # finding its encoding would use a pipe up
        raise NoriaError(f"{path} is not a file. Save the text to one, and give that.")
    with opened(path, encoding_of(path)) as stream:
        return stream.read()
