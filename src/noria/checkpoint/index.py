"""Which files of a checkpoint hold the weights, and where each tensor lies in them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

from noria.checkpoint.gguf_header import read_gguf
from noria.checkpoint.pickle_header import read_pickle
from noria.checkpoint.safetensors_header import read_safetensors
from noria.checkpoint.source import Source
from noria.checkpoint.tensor import StoredTensor, damaged
from noria.errors import NoriaError

_COMPANIONS = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".spm", ".codes")
_NOT_WEIGHTS = ("adapter_model", "training_args", "optimizer", "scheduler", ".")
_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")


@dataclass(frozen=True)
class Index:
    tensors: dict[str, StoredTensor]
    files: tuple[str, ...]  # those of one weight format, with its index if it has one
    metadata: dict[str, dict[str, Any]]  # what each weight file's header says beside its tensors


def read_index(source: Source, named_file: str | None = None) -> Index:
    """Reads and checks every header, and no weights. `named_file` is the config's choice."""
    listing, shards = _find_weights(source, named_file)
    homes: dict[str, str] = {}
    if listing:
        homes = read_json(source, listing).get("weight_map")  # type: ignore[assignment]
        if not isinstance(homes, dict) or not all(isinstance(f, str) for f in homes.values()):
            raise damaged(str(source.folder / listing), "it has no valid weight_map")
        shards = sorted(set(homes.values()))

    tensors: dict[str, StoredTensor] = {}
    metadata: dict[str, dict[str, Any]] = {file: {} for file in shards}
    with ThreadPoolExecutor(8) as pool:
        for header in pool.map(lambda file: read_header(source, file, metadata[file]), shards):
            for name, tensor in header.items():
                if name in tensors and name not in homes:
                    raise NoriaError(
                        f"{source.name} has {name} in both {tensors[name].file} and {tensor.file}. "
                        "Keep one set of weight files in the folder."
                    )
                if name not in tensors or homes[name] == tensor.file:
                    tensors[name] = tensor
    if source.gguf and (count := metadata[shards[0]].get("split.count") or 1) != len(shards):
        raise NoriaError(
            f"{source.name} is one of {count} parts. Keep them in one folder, under names like "
            "model-00001-of-00003.gguf."
        )
    return Index(tensors, (*shards, listing) if listing else tuple(shards), metadata)


def read_bytes(source: Source, tensor: StoredTensor) -> bytes:
    """A small tensor's data, without a download."""
    try:
        with source.open(tensor.file) as stream:
            stream.seek(tensor.offset)
            data = stream.read(tensor.nbytes)
    except OSError as error:
        raise NoriaError(f"Cannot read {source.folder / tensor.file}: {error.strerror}.") from None
    if len(data) < tensor.nbytes:
        raise damaged(str(source.folder / tensor.file), "it is cut short")
    return data


def companion_files(source: Source, code: bool) -> list[str]:
    """The small files that go with the weights: configs, the tokenizer and, if trusted, code."""
    if source.gguf:
        return []
    endings = (*_COMPANIONS, ".py") if code else _COMPANIONS
    return [n for n in source.names() if n.endswith(endings) and not n.endswith(".index.json")]


def read_json(source: Source, file: str) -> dict[str, Any]:
    with source.open(file) as stream:
        try:
            content = json.loads(stream.read(source.size(file) or 0))
        except (ValueError, RecursionError) as error:
            raise damaged(str(source.folder / file), f"it is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise damaged(str(source.folder / file), "it is not a JSON object")
    return content


def _find_weights(source: Source, named_file: str | None) -> tuple[str | None, list[str]]:
    """An index file, or else the weight files themselves. transformers' choices come first."""
    if source.gguf:
        return None, sorted(set(_siblings(source.gguf)))
    names = [name for name in source.names() if not name.startswith(_NOT_WEIGHTS)]
    usual = ["model.safetensors", "model.safetensors.index.json"]
    usual += ["pytorch_model.bin", "pytorch_model.bin.index.json"]
    if chosen := named_file or next((name for name in usual if name in names), None):
        _require(source, chosen)
        return (chosen, []) if chosen.endswith(".json") else (None, [chosen])
    for ending in (".safetensors", ".bin"):
        if len(listings := [n for n in names if n.endswith(f"{ending}.index.json")]) == 1:
            return listings[0], []
        if files := [name for name in names if name.endswith(ending)]:
            return None, sorted({sibling for file in files for sibling in _siblings(file)})
    raise NoriaError(
        f"{source.name} has no .safetensors or .bin weights. "
        "Give a complete transformers checkpoint; if it was being downloaded, run that again."
    )


def _siblings(file: str) -> list[str]:
    """All the shards that a name like model-00002-of-00005.safetensors implies."""
    if not (match := _SHARD.fullmatch(file)):
        return [file]
    stem, number, rest, count = match.groups()
    # Some checkpoints count from 0, and have no shard `count`.
    between = range(1, int(count) + file.endswith(".gguf"))
    return [file, *(f"{stem}{n:0{len(number)}}{rest}" for n in between)]


def _require(source: Source, file: str) -> int:
    path = PureWindowsPath(file)  # which splits at both kinds of slash
    if path.anchor or ".." in path.parts:
        raise NoriaError(f"{source.name} names the weight file {file}, outside its own folder.")
    size = source.size(file)
    if size is None:
        raise NoriaError(f"{source.folder / file} is missing. Download or copy that file again.")
    if size == 0:
        raise damaged(str(source.folder / file), "it is empty")
    return size


def read_header(source: Source, file: str, metadata: dict[str, Any]) -> dict[str, StoredTensor]:
    size = _require(source, file)
    try:
        with source.open(file) as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise NoriaError(f"{file} is a Git LFS pointer, not weights. Run `git lfs pull`.")
            stream.seek(0)
            if source.gguf:
                return read_gguf(stream, file, size, metadata)
            if file.endswith(".safetensors"):
                return read_safetensors(stream, file, size, metadata)
            return read_pickle(stream, file, size)
    except OSError as error:
        raise NoriaError(f"Cannot read {source.folder / file}: {error.strerror}.") from None
    except NoriaError as error:
        raise NoriaError(f"In {source.folder}: {error}") from None
