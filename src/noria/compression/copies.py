"""Compressed copies that Noria keeps for itself, each tied to the weights that it was made from."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from noria.adapters.files import Adapter
from noria.checkpoint.fingerprint import fingerprint
from noria.compression.compress import entries_of, write_copy
from noria.compression.writer import identity_of, is_a_commit
from noria.modeling.blueprint import Blueprint
from noria.modeling.options import Options


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "noria")
    return Path(os.path.expanduser(os.environ.get("NORIA_CACHE") or default))


def compressed_bytes(blueprint: Blueprint, target: str) -> int:
    return sum(entry.nbytes for entry in entries_of(blueprint, target))


def cached_copy(
    blueprint: Blueprint,
    target: str,
    options: Options,
    report: Callable[[float, float], None] = lambda done, total: None,
    home: Path | None = None,
    adapter: Adapter | None = None,
) -> Path:
    """Makes it unless it is there."""
    source = blueprint.source
    identity = identity_of(blueprint)
    if not is_a_commit(source):  # the copy has the tokenizer and settings too
        identity += fingerprint(source.folder, blueprint.files)
    if adapter:
        identity += adapter.fingerprint()
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]", "-", Path(source.name).name)[:80]
    folder = (home or cache_folder()) / f"{label}-{target}-{digest}"
    if not (folder / "config.json").exists():  # it is written last
        write_copy(source, adapter, folder, target, options, report)
    return folder
