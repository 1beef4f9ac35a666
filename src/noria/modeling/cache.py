"""A KV cache that appends in place. transformers' own copies the whole history for every token."""

import inspect
import re
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel

from noria.planning.footprint import KV_STEP
from noria.sizes import round_up


def has_standard_cache(model: PreTrainedModel) -> bool:
    """Whether it takes a `Cache` and hands it back, as a prompt taken in parts requires."""
    signature = inspect.signature(model.forward)
    return (
        "cache" in signature.parameters
        and model._supports_default_dynamic_cache()  # type: ignore[operator]
        and not re.search(r"CausalLMOutput\b", str(signature.return_annotation))
    )


def cache_bytes(cache: object) -> int:
    values = tree_leaves([vars(layer) for layer in getattr(cache, "layers", ())])
    storages = {value.untyped_storage() for value in values if type(value) is torch.Tensor}
    return sum(storage.nbytes() for storage in storages)


def appending_cache(model: PreTrainedModel) -> Cache | None:
    """For one sequence that is only ever added to. None if the model needs another kind."""
    if not has_standard_cache(model):
        return None
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    if not cache.layers or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return None
    cache.layers = [_AppendingLayer() for _ in cache.layers]  # type: ignore[no-untyped-call]
    return cache


class _AppendingLayer(DynamicLayer):
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if start == 0 or end > self._keys.shape[-2]:
            self._keys: torch.Tensor = _grown(self.keys, key_states, start, end)
            self._values: torch.Tensor = _grown(self.values, value_states, start, end)
        self._keys[..., start:end, :] = key_states
        self._values[..., start:end, :] = value_states
        self.keys, self.values = self._keys[..., :end, :], self._values[..., :end, :]
        return self.keys, self.values


def _grown(old: Any, new: torch.Tensor, start: int, end: int) -> torch.Tensor:
    buffer = new.new_empty(*new.shape[:-2], round_up(end, KV_STEP), new.shape[-1])
    if start:
        buffer[..., :start, :] = old
    return buffer
