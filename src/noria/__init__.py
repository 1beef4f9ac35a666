"""Run language models far bigger than memory, by streaming their weights from disk."""

import importlib
from typing import TYPE_CHECKING

from noria.errors import NoriaError

if TYPE_CHECKING:
    from noria.airllm import AutoModel
    from noria.api import BatchReport, Plan, Stats, close, load, plan, run_batch, stats

__all__ = [
    "AutoModel",
    "BatchReport",
    "NoriaError",
    "Plan",
    "Stats",
    "close",
    "load",
    "plan",
    "run_batch",
    "stats",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Imports torch on first use, so that `noria --help` starts without it."""
    if name in __all__:
        module = "noria.airllm" if name == "AutoModel" else "noria.api"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'noria' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
