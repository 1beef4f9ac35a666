"""A row of any input."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from noria.errors import NoriaError


class Row(NamedTuple):
    where: str  # such as "line 7"
    fields: dict[str, Any]
    problem: str | None = None  # why it cannot be used

    def check(self) -> None:
        if self.problem:
            raise NoriaError(f"{self.problem[0].upper()}{self.problem[1:]}.")


def folded(name: str) -> str:
    """Column names match whatever their case and the spaces around them."""
    return " ".join(name.split()).casefold()


def find_column(name: str, columns: Iterable[str]) -> str | None:
    columns = list(columns)
    return (
        name if name in columns else next((c for c in columns if folded(c) == folded(name)), None)
    )


def as_row(where: str, value: Any, column: str) -> Row:
    """Of a JSON value. A bare string stands for that one column."""
    if isinstance(value, dict):
        return Row(where, value)
    return Row(
        where, {column: value}, None if isinstance(value, str) else "it is not a JSON object"
    )
