"""A finished row as a line of JSONL or CSV."""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Any

from noria.batch.settings import Input, Settings
from noria.batch.template import as_text
from noria.errors import NoriaError

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


class Lines:
    def __init__(self, path: Path, source: Input, settings: Settings) -> None:
        suffix = path.suffix.lower()
        if suffix not in (".jsonl", ".ndjson", *([] if source.is_openai else [".csv"])):
            kinds = ".jsonl for an OpenAI Batch file" if source.is_openai else ".jsonl or .csv"
            raise NoriaError(f"The output is {path.name}. Its name must end in {kinds}.")
        self._is_csv, self._columns, self._choices = (
            suffix == ".csv",
            source.columns,
            settings.choices or (),
        )
        self._extras = [] if settings.choices or settings.schema is not None else ["finish_reason"]
        ours = ["output", *(f"p({label})" for label in self._choices), *self._extras, "error"]
        theirs = [
            f"input.{name}" if name.casefold() in ("row", *ours) else name for name in self._columns
        ]
        self.header = _csv_line(["row", *theirs, *ours]) if self._is_csv else b""

    def render(self, record: dict[str, Any]) -> bytes:
        if not self._is_csv:
            return _encoded(
                json.dumps(_finite(record), ensure_ascii=False, default=str).translate(_BREAKS)
                + "\n"
            )
        shares = record.get("probabilities", {})
        return _csv_line([
            record["row"], *map(record["input"].get, self._columns), record.get("output"),
            *map(shares.get, self._choices), *map(record.get, self._extras), record.get("error"),
        ])  # fmt: skip


# JSON allows these in a string, and many readers of lines would break there.
_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_line(values: list[Any]) -> bytes:
    """An apostrophe makes a spreadsheet show as text what it would have run."""
    cells = [as_text(value) for value in values]
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(
        f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
        for cell in cells
    )
    return _encoded(line.getvalue())


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # half of a surrogate pair stays a JSON escape
