"""A checkpoint that AirLLM has split into a file for each layer, and may have deleted since."""

import re
from pathlib import Path

from noria.checkpoint.source import Folder
from noria.errors import NoriaError

_NAME = "splitted_model"
_WEIGHTS = (".safetensors", ".bin", ".gguf")


class Split(Folder):
    """The checkpoint's folder, with the split's files in place of its own weights."""

    def names(self) -> list[str]:
        others = [n for n in super().names() if not n.endswith((*_WEIGHTS, ".index.json"))]
        files = Folder(self.folder / _NAME, self.name).names()
        layers = [file for file in files if file.endswith(".safetensors")]
        if unfinished := [file for file in layers if f"{file}.done" not in files]:
            raise NoriaError(
                f"AirLLM did not finish writing {self.folder / _NAME / unfinished[0]}. Give the "
                "original checkpoint."
            )
        return [*others, *(f"{_NAME}/{file}" for file in layers)]


def _has_weights(names: list[str]) -> bool:
    """AirLLM deletes every shard but the last."""
    counts = [
        int(m[1]) for name in names if (m := re.search(r"-of-(\d+)\.(safetensors|bin)$", name))
    ]
    is_single = any(name in names for name in ("model.safetensors", "pytorch_model.bin"))
    return is_single or (bool(counts) and len(counts) >= counts[0])


def find_split(path: Path, name: str) -> Split | None:
    """If `path` is a split, or a folder that has one and lacks weights of its own."""
    names = Folder(path, name).names()
    if "config.json" in names:
        return Split(path, name) if (path / _NAME).is_dir() and not _has_weights(names) else None
    own = path.resolve()
    if own.name in (f"{_NAME}.4bit", f"{_NAME}.8bit"):
        raise NoriaError(
            f"{name} is a compressed split, which only AirLLM reads. Give the original checkpoint, "
            "or a copy of it from `noria compress`."
        )
    if own.name != _NAME:
        return None
    if not (own.parent / "config.json").is_file():
        raise NoriaError(
            f"{name} is AirLLM's split, which has only weights. Copy the model's config.json and "
            f"tokenizer files into {own.parent}."
        )
    return Split(own.parent, name)
