"""Writing that survives a kill and a second command: whole files, and a lock on a folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from noria.errors import NoriaError

PARTIAL, _LOCK = ".noria-partial", ".noria-lock"


@contextlib.contextmanager
def replacing(target: Path, partial: Path) -> Iterator[BinaryIO]:
    """A stream to `partial`, which becomes `target` once it is all on the disk, or is removed."""
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def names_in(folder: Path) -> set[str]:
    """What a folder to write to holds, apart from the system's files and a killed command's."""
    if folder.exists() and not folder.is_dir():
        raise NoriaError(f"{folder} is a file. Give a new or empty folder to write to.")
    return {path.name for path in folder.glob("*")} - {_LOCK, PARTIAL, ".DS_Store", "lost+found"}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and refuses one that another command is writing."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise NoriaError(f"Another noria command is writing to {folder}.") from None
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink()
