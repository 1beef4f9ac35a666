"""Sizes as people type and read them."""

import math
import re
from collections.abc import Callable

from noria.errors import NoriaError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:(%)|([kmgt])(i?b?)|b|bytes)?", re.IGNORECASE | re.ASCII)


def parse_size(size: object, option: str, whole: Callable[[], int] | None = None) -> int:
    """Bytes from an int, "6GiB", "6GB", "6g" (binary, as in Docker), or "50%" of `whole()`."""
    value = 0.0
    if isinstance(size, int | float) and not isinstance(size, bool):
        value = size
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, percent, prefix, suffix = match.groups()
        value = float(number)
        if percent:
            value = value * whole() / 100 if whole and value <= 100 else 0
        elif prefix:
            value *= (1000 if suffix.lower() == "b" else 1024) ** ("kmgt".index(prefix.lower()) + 1)
    if not 1 <= value < 2**63:
        share = ", a share up to '100%'" if whole else ""
        raise NoriaError(
            f"{option} cannot be {size!r}. Give a size such as '6GiB', '1.5GB' or '512m'{share}, "
            "or a positive number of bytes."
        )
    return int(value)


def format_size(nbytes: float) -> str:
    """Three or four digits, in binary units."""
    power = min(4, max(0, int(nbytes).bit_length() - 1) // 10)
    nbytes, unit = nbytes / 1024**power, ("B", "KiB", "MiB", "GiB", "TiB")[power]
    digits = 0 if unit == "B" or nbytes >= 100 else 1 if nbytes >= 10 else 2
    return f"{nbytes:.{digits}f} {unit}"


def format_budget(nbytes: int) -> str:
    """A size to paste into `--memory`, never below `nbytes`."""
    return f"{math.ceil(nbytes / MIB)}MiB"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step
