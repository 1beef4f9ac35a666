"""Prints results as Markdown, and each round's raw figures on stderr."""

import json
import statistics
import sys
from collections.abc import Iterable, Sequence

GIB = 2**30


def log(label: str, figures: object) -> None:
    print(label, json.dumps(figures), file=sys.stderr, flush=True)


def summary(values: Iterable[float], form: str = ".2f") -> str:
    """The median, with the range of the rounds."""
    values = sorted(values)
    low, middle, high = (f"{v:{form}}" for v in (values[0], statistics.median(values), values[-1]))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
