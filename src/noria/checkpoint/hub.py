"""A checkpoint on the Hugging Face hub, kept in the hub's own cache."""

import contextlib
import glob
import io
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from noria.checkpoint.airllm_split import find_split
from noria.checkpoint.gguf_header import MAGIC
from noria.checkpoint.source import Folder, Source, choose_gguf, stays_inside
from noria.errors import DiskSpaceError, NoriaError, first_line
from noria.sizes import format_size

_UNREACHABLE = (httpx2.TransportError, errors.OfflineModeIsEnabled)


def find_source(
    source: str | os.PathLike[str] | Source, revision: str | None, token: str | bool | None
) -> Source:
    """The folder or GGUF file of that name if there is one, else the hub's repository."""
    if isinstance(source, Source):
        return source
    if not isinstance(source, str | os.PathLike) or not (name := os.fspath(source)):
        raise NoriaError(f"The model must be a folder or a hub id, not {source!r}.")
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        if revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise NoriaError(f"{name} is a {kind}, and only a hub id has a revision. Leave it out.")
        return _on_this_machine(path, name)
    in_repository = re.fullmatch(r"([^/:]+/[^/:]+)(?:/(.+\.gguf)|:([\w.-]+))", name)
    repository, wanted = name, None
    if in_repository:
        repository, wanted = in_repository[1], in_repository[2] or in_repository[3]
    if not isinstance(source, str) or not _is_hub_id(repository) or repository.endswith(".gguf"):
        kind = "file" if name.endswith(".gguf") else "folder"
        raise NoriaError(f"There is no {kind} {name}. Give a {kind}, or a hub id like 'org/model'.")
    return _on_the_hub(repository, wanted, name, revision, token)


def _on_this_machine(path: Path, name: str) -> Folder:
    if path.is_dir():
        if split := find_split(path, name):
            return split
        return Folder(path, name, choose_gguf(name, Folder(path, name).names(), None))
    folder = Folder(path.parent, name, path.name)
    if path.is_file():
        with folder.open(path.name) as stream:  # Ollama's files have no suffix
            if path.suffix.lower() == ".gguf" or stream.read(4) == MAGIC:
                return folder
    raise NoriaError(f"{name} is a file. Give the folder that holds config.json and weights.")


def _on_the_hub(
    name: str, wanted: str | None, label: str, revision: str | None, token: str | bool | None
) -> Source:
    cache = Path(hub.constants.HF_HUB_CACHE).expanduser()
    snapshots = cache / repo_folder_name(repo_id=name, repo_type="model") / "snapshots"
    with _explained(name):
        api = hub.HfApi(token=token)
        offline = hub.constants.HF_HUB_OFFLINE
        commit = api.resolve_revision(name, revision=revision, local_files_only=offline).resolved
        may_be_split = not wanted and (snapshots / commit).is_dir()
        split = find_split(snapshots / commit, label) if may_be_split else None
        if split and split.is_whole():
            return split
        try:
            tree = api.list_repo_tree(name, revision=commit, recursive=True)
            files = (entry for entry in tree if isinstance(entry, hub.RepoFile))
            sizes = {file.path: file.size for file in files if stays_inside(file.path)}
        except (*_UNREACHABLE, errors.HfHubHTTPError):
            if not (folder := snapshots / commit).is_dir():
                raise
            if split:  # it may hold all that the model uses, and otherwise says what is wrong
                return split
            cached = [file.relative_to(folder).as_posix() for file in folder.rglob("*")]
            return Folder(folder, label, choose_gguf(label, cached, wanted))
    repository = Repository(name, snapshots / commit, sizes, token)
    repository.gguf = choose_gguf(label, sizes, wanted)
    return repository


def _is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


class Repository:
    """One commit of a repository. Files that are cached are read from the cache."""

    def __init__(
        self, name: str, folder: Path, sizes: dict[str, int], token: str | bool | None
    ) -> None:
        self.name, self.folder = name, folder
        self.gguf: str | None = None
        self._commit, self._sizes, self._token = folder.name, sizes, token
        self._cached = Folder(folder, name)

    def names(self) -> list[str]:
        return sorted(file for file in self._sizes if "/" not in file)

    def size(self, file: str) -> int | None:
        cached = self._cached.size(file)
        return self._sizes.get(file) if cached is None else cached

    def open(self, file: str) -> BinaryIO:
        if self._cached.size(file) is not None:
            return self._cached.open(file)
        url = hub.hf_hub_url(self.name, file, revision=self._commit)
        return io.BufferedReader(
            _RangeReader(self.name, url, self._sizes[file], self._token), 2**14
        )

    def bytes_to_fetch(self, files: Collection[str]) -> int:
        return sum(self._sizes[file] for file in self._absent(files))

    def fetch(self, files: Collection[str]) -> None:
        if not (absent := self._absent(files)):
            return
        cache = next(folder for folder in self.folder.parents if folder.exists())
        needed, free = self.bytes_to_fetch(absent), shutil.disk_usage(cache).free
        if needed > free:
            raise DiskSpaceError(
                f"{self.name} needs {format_size(needed)} of disk, and {cache} has "
                f"{format_size(free)} free. Make room, or set HF_HUB_CACHE to a larger disk."
            )
        with _explained(self.name):
            if len(absent) == 1:
                hub.hf_hub_download(self.name, absent[0], revision=self._commit, token=self._token)
            else:
                hub.snapshot_download(
                    self.name,
                    revision=self._commit,
                    token=self._token,
                    allow_patterns=[glob.escape(file) for file in absent],
                    max_workers=4,
                )

    def fetch_into(self, folder: Path, file: str) -> None:
        """Downloads a file beside the cache, for a caller that will delete it."""
        with _explained(self.name):
            hub.hf_hub_download(
                self.name, file, revision=self._commit, token=self._token, local_dir=folder
            )

    def _absent(self, files: Collection[str]) -> list[str]:
        return [file for file in files if self._cached.size(file) is None]


class _RangeReader(io.RawIOBase):
    """A remote file, read by range requests."""

    def __init__(self, name: str, url: str, size: int, token: str | bool | None) -> None:
        self._name, self._url, self._size, self._position = name, url, size, 0
        self._headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        start, end = self._position, min(self._position + len(target), self._size)
        if start >= end:
            return 0
        headers = self._headers | {"Range": f"bytes={start}-{end - 1}"}
        with (
            _explained(self._name),
            hub.get_session().stream(
                "GET", self._url, headers=headers, follow_redirects=True, timeout=60
            ) as response,
        ):
            hf_raise_for_status(response)
            if response.status_code != 206 and end - start < self._size:
                raise NoriaError(
                    f"The server of {self._name} does not answer range requests. "
                    "Download the model with `hf download`, then try again."
                )
            data = response.read()[: end - start]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise NoriaError(
            f"{name} is gated. Accept its terms on the hub, then set HF_TOKEN or run "
            "`hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise NoriaError(f"{name} has no such revision. Give a branch, tag or commit.") from None
    except errors.RepositoryNotFoundError:
        raise NoriaError(
            f"There is no folder {name}, and no such model on the hub. Check the spelling; "
            "for a private model, run `hf auth login` or set HF_TOKEN."
        ) from None
    except (*_UNREACHABLE, errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
        raise NoriaError(
            f"There is no folder {name}, it is not in the hub's cache, and the hub cannot be "
            "reached. Check the name, the connection and HF_HUB_OFFLINE."
        ) from None
    except (OSError, httpx2.HTTPError) as error:
        raise NoriaError(
            f"There is no folder {name}, and it could not be fetched from the hub: "
            f"{first_line(error)}."
        ) from None
