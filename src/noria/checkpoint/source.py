"""A checkpoint's files, wherever they are."""

from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO, Protocol

from noria.errors import NoriaError


class Source(Protocol):
    name: str  # as the user gave it
    folder: Path  # where the files are, or will be once fetched

    def names(self) -> list[str]:
        """The files at the top level."""

    def size(self, file: str) -> int | None:
        """None if there is no such file."""

    def open(self, file: str) -> BinaryIO:
        """A seekable stream that does not fetch the whole file."""

    def bytes_to_fetch(self, files: Collection[str]) -> int: ...

    def fetch(self, files: Collection[str]) -> None:
        """Makes the files exist under `folder`."""


class Folder:
    """A checkpoint on this machine. Nothing is ever written to it."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.folder = folder.absolute()

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self.folder.iterdir() if not path.is_dir())
        except OSError as error:
            raise NoriaError(f"Cannot list {self.folder}: {error.strerror}.") from None

    def size(self, file: str) -> int | None:
        try:
            return (self.folder / file).stat().st_size
        except (OSError, ValueError):
            return None

    def open(self, file: str) -> BinaryIO:
        try:
            return (self.folder / file).open("rb")
        except OSError as error:
            raise NoriaError(f"Cannot open {self.folder / file}: {error.strerror}.") from None

    def bytes_to_fetch(self, files: Collection[str]) -> int:
        return 0

    def fetch(self, files: Collection[str]) -> None:
        """They are here already."""
