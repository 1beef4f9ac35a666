"""A job's finished rows, in an SQLite file beside its output. docs/batch.md describes it.

A row is committed there before it is written to the output, which can always be made again from it.
"""

import contextlib
import itertools
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from noria.errors import NoriaError

VERSION, SUFFIX = 1, ".noria"
_APPLICATION = int.from_bytes(b"nria")
_TABLES = (
    "CREATE TABLE job (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE rows (row INTEGER PRIMARY KEY, turn INTEGER NOT NULL, failed INTEGER NOT NULL, "
    "line BLOB NOT NULL)",
    "CREATE INDEX by_turn ON rows (turn)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)


class Journal:
    """Holds the job's lock until it is closed, or the process ends."""

    def __init__(self, output: Path, header: bytes) -> None:
        self._output, self._header = Path(os.path.realpath(output)), header
        self._path = self._output.with_name(self._output.name + SUFFIX)
        if self._output.exists() and not (
            self._output.is_file() and (self._path.exists() or not self._output.stat().st_size)
        ):
            raise self._foreign()
        with self._explained():
            self._output.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._path, timeout=0, isolation_level=None)
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def _open(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        self._db.execute("BEGIN EXCLUSIVE")
        if not self._one("SELECT count(*) FROM sqlite_master"):
            for statement in _TABLES:
                self._db.execute(statement)
        if self._one("PRAGMA application_id") != _APPLICATION:
            raise sqlite3.DatabaseError("it is another program's")
        if (version := self._one("PRAGMA user_version")) != VERSION:
            raise NoriaError(
                f"{self._path} is a journal of version {version}, and this Noria reads {VERSION}. "
                "Upgrade Noria."
            )
        if not self._output.exists():  # deleting it is how a job is started again
            self._db.execute("DELETE FROM rows")
        self._db.execute("COMMIT")
        self.done, self.failed, self._turn = self._db.execute(
            "SELECT count(*), coalesce(sum(failed), 0), coalesce(max(turn), -1) + 1 FROM rows"
        ).fetchone()

    def _one(self, query: str, *values: object) -> Any:
        return (self._db.execute(query, values).fetchone() or [None])[0]

    def agree(self, **job: object) -> None:
        """Notes what the rows are made from, or refuses to add to rows of another job."""
        with self._explained():
            for name, value in job.items():
                text = json.dumps(value)
                if self._one("SELECT value FROM job WHERE name = ?", name) in (text, None) and (
                    self._db.execute("INSERT OR IGNORE INTO job VALUES (?, ?)", (name, text))
                ):
                    continue
                if self.done and self._output.exists():
                    raise NoriaError(
                        f"{self._output} holds results for another {name.replace('_', ' ')}. "
                        "Give another output, or delete this one to start again."
                    )
                self._start_again(name, text)

    def _start_again(self, name: str, text: str) -> None:
        if self._output.exists():  # it has no rows, and its header may be about to change
            if self._output.stat().st_size and not self._holds_part_of(
                "turn", self._stored_header()
            ):
                raise self._foreign()
            self._output.unlink()
        with self._transaction():
            self._db.execute("DELETE FROM rows")
            self._db.execute("INSERT OR REPLACE INTO job VALUES (?, ?)", (name, text))
        self.done = self.failed = self._turn = 0

    def _stored_header(self) -> bytes:
        return bytes.fromhex(self._one("SELECT value FROM job WHERE name = 'header'") or "")

    def restore(self) -> None:
        """Brings the output up to date, if all that it holds is ours."""
        with self._explained():
            if self._output.exists() and not any(
                self._holds_part_of(order, self._stored_header()) for order in ("turn", "row")
            ):
                raise self._foreign()
            self._db.execute(
                "INSERT OR REPLACE INTO job VALUES ('header', ?)", (self._header.hex(),)
            )
            self._rewrite("turn")

    def _lines(self, order: str, header: bytes) -> Iterator[bytes]:
        rows = self._db.execute(f"SELECT line FROM rows ORDER BY {order}")
        return itertools.chain([header], (line for (line,) in rows))

    def _holds_part_of(self, order: str, header: bytes, whole: bool = False) -> bool:
        """After a power cut, a file may end in zeros."""
        with self._output.open("rb") as stream:
            for line in self._lines(order, header):
                if (found := stream.read(len(line))) != line:
                    rest = iter(lambda: stream.read(2**16), b"")
                    return (
                        not whole
                        and line.startswith(found.rstrip(b"\0"))
                        and not any(part.strip(b"\0") for part in rest)
                    )
            return not stream.read(1)

    def _rewrite(self, order: str) -> None:
        if self._output.exists() and self._holds_part_of(order, self._header, whole=True):
            return
        partial = self._path.with_name(self._path.name + "-partial")
        try:
            with partial.open("wb") as stream:
                if self._output.exists():
                    os.chmod(partial, self._output.stat().st_mode)
                stream.writelines(self._lines(order, self._header))
                stream.flush()
                os.fsync(stream.fileno())
            partial.replace(self._output)
        finally:
            partial.unlink(missing_ok=True)

    def has(self, row: int) -> bool:
        with self._explained():
            return bool(self.done and self._one("SELECT 1 FROM rows WHERE row = ?", row))

    def add(self, rows: Iterable[tuple[int, bool, bytes]]) -> None:
        """Each is a row's number, whether it is an error, and its line."""
        if not (rows := sorted(rows)):
            return
        with self._explained():
            with self._transaction():
                entries = ((row, turn, *rest) for turn, (row, *rest) in enumerate(rows, self._turn))
                self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", entries)
            self._turn, self.done = self._turn + len(rows), self.done + len(rows)
            self.failed += sum(failed for _, failed, _ in rows)
            with self._output.open("ab") as stream:
                stream.writelines(line for _, _, line in rows)

    def finish(self) -> None:
        """Puts the output in the order of the input."""
        with self._explained():
            self._rewrite("row")
            self._db.execute("UPDATE rows SET turn = row WHERE turn != row")

    def close(self) -> None:
        is_unused = not self.done and not self._output.exists()
        self._db.close()
        if is_unused:
            self._path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN")
        with self._db:
            yield

    def _foreign(self) -> NoriaError:
        return NoriaError(
            f"{self._output} exists, and holds what this job did not write. Give another output, "
            "or move that file away."
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            if "locked" in str(error):
                raise NoriaError(
                    f"Another job is writing to {self._output}. Wait for it, or give another "
                    "output."
                ) from None
            raise NoriaError(
                f"Cannot write to {self._output}: {getattr(error, 'strerror', None) or error}. "
                "Finished rows are kept, and once that is mended the same command goes on from "
                "them."
            ) from error
        except sqlite3.DatabaseError as error:
            raise NoriaError(
                f"{self._path} is no sound journal ({error}). Give another output."
            ) from error
