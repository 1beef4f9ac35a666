"""What a job is asked to do, checked before any model is loaded."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria.batch.template import Template
from noria.errors import NoriaError
from noria.records.reader import USUAL_COLUMNS, open_rows
from noria.records.row import Row, find_column
from noria.records.text import explained, file_digest, read_text

_MOST_COLUMNS = 2000
_KEYWORDS = {"type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


@dataclass(frozen=True)
class Settings:
    """All that decides a row's result, beside the model and the row."""

    prompt: str | None = None
    choices: Sequence[str] | None = None
    schema: Any = None
    system: str | None = None
    raw: bool = False
    max_tokens: int = 512
    temperature: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kinds, least in (
            ("max_tokens", (int,), 1),
            ("temperature", (int, float), 0),
            ("seed", (int,), 0),
        ):
            value = getattr(self, name)
            if type(value) not in kinds or not least <= value < math.inf:
                raise NoriaError(f"{name} cannot be {value!r}. Give a number from {least} on.")
        if not all(isinstance(text, str | None) for text in (self.prompt, self.system)):
            raise NoriaError("The prompt and the system prompt must be text.")
        if self.system and self.raw:
            raise NoriaError(
                "A system prompt needs the chat template, which raw skips. Give one of them."
            )
        if (choices := self.choices) is None:
            return
        if self.schema is not None:
            raise NoriaError("Give choices or a schema, not both. A schema can have an enum.")
        is_text = isinstance(choices, list | tuple) and all(
            isinstance(c, str) and c.strip() for c in choices
        )
        if not is_text or len(set(choices)) < max(2, len(choices)):
            raise NoriaError(f"The choices must be two or more different labels, not {choices!r}.")


def load_schema(schema: object) -> Any:
    """From its file, unless it is a schema already."""
    if schema is None:
        return None
    if isinstance(schema, str | os.PathLike):
        try:
            schema = json.loads(read_text(Path(schema)))
        except (ValueError, RecursionError) as error:
            raise NoriaError(f"The schema {schema} is not valid JSON: {error}.") from None
    for wrapper in ("json_schema", "schema"):  # OpenAI's, which as a schema would allow anything
        if isinstance(schema, Mapping) and isinstance(schema.get(wrapper), Mapping):
            schema = schema[wrapper]
    if not (isinstance(schema, Mapping) and schema.keys() & _KEYWORDS):
        raise NoriaError(
            'The JSON schema cannot be used: it needs a "type", or an "enum" or the like.'
        )
    return dict(schema)


class Input:
    """A file of rows, read through once so that nothing in it stops a job midway."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self.path = path
        self.template = None if settings.prompt is None else Template(settings.prompt)
        self.rows: Callable[[], Iterable[Row]] = open_rows(
            path, self.template.columns if self.template else ()
        )
        self._stamp = self._stat()
        self.digest = file_digest(path)
        self.count, columns, first_bad = 0, dict[str, None](), None
        for row in self.rows():
            self.count, first_bad = self.count + 1, first_bad or (row if row.problem else None)
            if len(columns) < _MOST_COLUMNS:
                columns |= dict.fromkeys(row.fields)
        self.columns = list(columns)
        if not columns:
            problem = f" On {first_bad.where}, {first_bad.problem}." if first_bad else ""
            raise NoriaError(f"{path} has no rows that can be read.{problem}")
        self.is_openai = not self.template and {"custom_id", "body"} <= columns.keys()
        if self.is_openai and (settings.choices or settings.system or settings.raw):
            raise NoriaError(
                f"{path} is an OpenAI Batch file, which has no place for choices, a system prompt "
                "or raw. Each body says what it needs."
            )
        if not self.is_openai:
            self.template = self._checked(self.template)

    def _checked(self, template: Template | None) -> Template:
        listed = ", ".join(name[:40] for name in self.columns[:30])
        if template is None:
            usual = (find_column(name, self.columns) for name in USUAL_COLUMNS)
            if column := next(filter(None, usual), None) or (
                len(self.columns) == 1 and self.columns[0]
            ):
                return Template.of_column(column)
            raise NoriaError(
                f"Give a prompt that names columns of {self.path}, such as "
                f"'{{{self.columns[0]}}}'. It has {listed}."
            )
        if lacking := [name for name in template.columns if not find_column(name, self.columns)]:
            raise NoriaError(
                f"{self.path} has no column {lacking[0]!r}, which the prompt names. Its columns "
                f"are {listed}."
            )
        return template

    def _stat(self) -> tuple[int, int]:
        with explained(self.path):
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._stat() != self._stamp:
            raise NoriaError(
                f"{self.path} was changed while the job ran. Restore it, and run the job again."
            )
