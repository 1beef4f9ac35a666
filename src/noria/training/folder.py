"""A run's folder: a PEFT adapter, and beside it one file with all that the run resumes from."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from noria.adapters.files import CONFIG, TEMPLATE, WEIGHTS
from noria.checkpoint.safetensors_header import read_safetensors, write_header
from noria.errors import NoriaError

STATE, VERSION = "training.noria", 1
_LOCK, _PARTIAL, _KEY = ".noria-lock", ".noria-partial", "noria"


class Folder:
    """Refuses one that holds anything but a run of ours, or that another run is writing."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, filelock.FileLock(path / _LOCK)
        self.notes: dict[str, Any] | None = None
        with self._explained():
            if path.exists() and not path.is_dir():
                raise NoriaError(f"{path} is a file. Give a new or empty folder to write to.")
            names = {file.name for file in path.glob("*")} - {
                _LOCK,
                _PARTIAL,
                ".DS_Store",
                "lost+found",
            }
            if names and STATE not in names:
                is_adapter = CONFIG in names
                what = f"an adapter with no {STATE} to resume from" * is_adapter
                raise NoriaError(
                    f"{path} holds {what or 'files that are not from `noria train`'}. Give a new "
                    f"folder{', and this one as --adapter to go on from it' * is_adapter}."
                )
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=0)
            except filelock.Timeout:
                raise NoriaError(f"Another noria command is writing to {path}.") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            if (path / STATE).exists():
                self._read_header()
            on_failure.pop_all()

    def _read_header(self) -> None:
        file, metadata = self.path / STATE, dict[str, Any]()
        try:
            with self._explained(), file.open("rb") as stream:
                self._stored = read_safetensors(stream, STATE, file.stat().st_size, metadata)
            notes = json.loads(metadata[_KEY])
            if notes["version"] == VERSION:
                self.notes = {
                    name: notes[name] for name in ("run", "step", "pending_loss", "history")
                }
        except (NoriaError, KeyError, TypeError, ValueError):
            raise self._damaged() from None
        if self.notes is None:
            raise NoriaError(f"{file} is from a later version of Noria. Upgrade, to resume it.")

    def _damaged(self) -> NoriaError:
        return NoriaError(
            f"{self.path / STATE} is damaged, so the run cannot be resumed. To go on from its "
            "adapter, give that as --adapter, with a new folder."
        )

    def agree(self, run: Mapping[str, Any]) -> None:
        """With as much of the run as is known so far."""
        for name, value in json.loads(json.dumps(run)).items() if self.notes else ():
            if self.notes and self.notes["run"].get(name) != value:
                raise NoriaError(
                    f"{self.path} holds a run with another {name.replace('_', ' ')}. Give the same "
                    "to resume it, or a new folder to start again."
                )

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        with self._explained(), (self.path / STATE).open("rb") as stream:
            for name, tensor in tensors.items():
                stored = self._stored.get(name)
                if stored is None or (stored.shape, stored.nbytes) != (tensor.shape, tensor.nbytes):
                    raise self._damaged()
                stream.seek(stored.offset)
                stream.readinto(_bytes_of(tensor))

    def save(
        self,
        notes: dict[str, Any],
        state: Mapping[str, Tensor],
        adapter: Mapping[str, Tensor],
        config: dict[str, Any],
        template: str | None,
    ) -> None:
        """Each file is replaced whole. The state comes first, since the rest follows from it."""
        metadata = {_KEY: json.dumps({"version": VERSION, **notes})}
        self._replace(STATE, _safetensors(state, metadata))
        self._replace(WEIGHTS, _safetensors(adapter, {"format": "pt"}))
        if template is not None:
            self._replace(TEMPLATE, [template.encode()])
        self._replace(
            CONFIG, [json.dumps(config, indent=2, sort_keys=True, default=sorted).encode()]
        )

    def _replace(self, name: str, chunks: Iterable[bytes | memoryview]) -> None:
        with self._explained():
            with (self.path / _PARTIAL).open("wb") as stream:
                stream.writelines(chunks)
                stream.flush()
                os.fsync(stream.fileno())
            (self.path / _PARTIAL).replace(self.path / name)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise NoriaError(
                f"Cannot use {self.path}: {error.strerror or error}. Once that is mended, the same "
                "command goes on from the last save."
            ) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            (self.path / _PARTIAL).unlink(missing_ok=True)
        self._lock.release()
        with contextlib.suppress(OSError):
            (self.path / _LOCK).unlink()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


def _safetensors(
    tensors: Mapping[str, Tensor], metadata: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """A tensor at a time. The library would copy them all first."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    forms = {
        n: (str(tensors[n].dtype).removeprefix("torch."), tuple(tensors[n].shape)) for n in names
    }
    yield write_header(forms, metadata)
    for name in names:
        yield _bytes_of(tensors[name].cpu().contiguous())
