"""CSV and TSV, with any usual delimiter, and whatever stands above the header."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from noria.errors import NoriaError
from noria.records.row import Row, folded
from noria.records.text import opened

_HEADER_WITHIN = 30  # rows
_LONGEST_CELL = 2**28


class Delimited:
    """The header is the first row that has the `wanted` columns."""

    def __init__(
        self, path: Path, encoding: str, wanted: Sequence[str], alternatives: Sequence[str]
    ) -> None:
        """With no column wanted, any of the `alternatives` marks the header, or it comes first."""
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        self._path, self._encoding = path, encoding
        self._is_tsv = path.suffix.lower() in (".tsv", ".tab")
        self._quoting: Any = csv.QUOTE_MINIMAL
        starts = {mark: self._start(mark) for mark in ("\t,;|" if self._is_tsv else ",;\t|")}
        tests = [lambda names: {*map(folded, wanted)} <= names] if wanted else [
            lambda names: bool(names & {*alternatives}), lambda names: bool(names),
        ]  # fmt: skip
        for is_header in tests:
            found = [
                (sum(map(bool, cells)), -number, mark, cells)
                for mark, rows in starts.items()
                for number, cells in itertools.islice(
                    ((n, c) for n, c in enumerate(rows) if is_header({*map(folded, c)} - {""})),
                    2 if wanted else 1,
                )
            ]
            if found:
                break
        else:
            widest = max((row for rows in starts.values() for row in rows[:5]), key=len, default=[])
            if not widest:
                raise NoriaError(f"{path} has no rows.")
            lacking = [name for name in wanted if folded(name) not in map(folded, widest)]
            raise NoriaError(
                f"{path} has no column {', '.join(map(repr, lacking))}, which the prompt names. "
                f"Its columns are {', '.join(name[:40] for name in widest[:30])}."
            )
        # A title can be one cell that reads like a column's name, so the widest wins.
        _, number, self._delimiter, cells = max(found, key=lambda each: each[:2])
        self._header, self.columns = -number, self._names(cells, wanted)
        if self._delimiter == "\t":
            self._settle_quoting()

    def _start(self, delimiter: str) -> list[list[str]]:
        rows = []
        with opened(self._path, self._encoding) as stream, contextlib.suppress(csv.Error):
            lines = iter(lambda: stream.readline(2**16), "")
            for cells in itertools.islice(
                csv.reader(
                    itertools.islice(lines, 300), delimiter=delimiter, skipinitialspace=True
                ),
                _HEADER_WITHIN,
            ):
                rows.append([cell.strip() for cell in cells])
        return rows

    def _names(self, cells: list[str], wanted: Sequence[str]) -> list[str]:
        names: list[str] = []
        last = max(number for number, cell in enumerate(cells) if cell)
        for number, cell in enumerate(cells[: last + 1], 1):
            if cell in names and folded(cell) in map(folded, wanted):
                raise NoriaError(f"{self._path} has two columns named {cell!r}. Rename one.")
            names.append(cell if cell and cell not in names else f"{cell or 'column'} {number}")
        return names

    def _settle_quoting(self) -> None:
        """Many TSV files quote nothing, and a quotation mark in them is only text."""
        with opened(self._path, self._encoding) as stream:
            try:
                for _ in csv.reader(stream, delimiter="\t", strict=True):
                    pass
            except csv.Error:
                self._quoting = csv.QUOTE_NONE

    def __iter__(self) -> Iterator[Row]:
        with opened(self._path, self._encoding) as stream:
            reader = csv.reader(
                stream,
                delimiter=self._delimiter,
                quoting=self._quoting,
                strict=True,
                skipinitialspace=True,
            )
            for number in itertools.count():
                line = reader.line_num + 1
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    if (
                        reader.line_num > line
                    ):  # rows have been swallowed, and there is no telling which
                        raise NoriaError(
                            f"{self._path} has a quotation mark on line {line} that is not closed. "
                            'Close it, and write any mark inside a cell as "".'
                        ) from None
                    if number > self._header:
                        yield Row(f"line {line}", {}, f"its quotation marks are wrong ({error})")
                    continue
                if number > self._header and any(cell.strip() for cell in cells):
                    yield self._row(line, cells)

    def _row(self, line: int, cells: list[str]) -> Row:
        fields, problem = dict(zip(self.columns, cells, strict=False)), None
        if any(cell.strip() for cell in cells[len(self.columns) :]):
            problem = (
                f"it has {len(cells)} cells, and the header {len(self.columns)}. "
                "Put quotation marks around a cell that has the delimiter in it"
            )
        return Row(f"line {line}", fields, problem)
