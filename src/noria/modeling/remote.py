"""Help for model classes that come with their checkpoints, and may predate this transformers."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel


@contextlib.contextmanager
def without_parameters() -> Iterator[None]:
    """Builds with real buffers. Older classes compute theirs only in `__init__`."""
    thread = threading.get_ident()

    def to_meta(_: object, __: str, parameter: torch.Tensor | None) -> torch.Tensor | None:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    with hook, torch.random.fork_rng(devices=[]):
        yield


def avoid_flash_attention(config: PreTrainedConfig) -> None:
    """A config may ask for it at any depth, and it needs a package and a card of its own."""
    if "flash" in str(config._attn_implementation):
        config._attn_implementation = None
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            avoid_flash_attention(value)


def add_generate(model: PreTrainedModel) -> None:
    """Older classes inherited `generate`, which transformers now keeps in a mixin."""
    old, parameters = type(model), inspect.signature(model.forward).parameters
    bases = (old,) if isinstance(model, GenerationMixin) else (old, GenerationMixin)
    members: dict[str, Any] = {"__module__": old.__module__}
    if "past_key_values" in parameters and "cache" not in parameters:
        # Such a class may want a cache of its own kind, so it makes the first one itself.
        members["_supports_default_dynamic_cache"] = classmethod(lambda _: False)
        members["prepare_inputs_for_generation"] = _inputs_under_old_names
    model.__class__ = type(old.__name__, bases, members)


def _inputs_under_old_names(
    self: Any,
    input_ids: torch.LongTensor,
    next_sequence_length: int | None = None,
    cache: Any = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """`generate` passes `cache`, which an older class would ignore, and so forget the prompt."""
    length = None if cache is None else next_sequence_length
    inputs = GenerationMixin.prepare_inputs_for_generation(self, input_ids, length, cache, **kwargs)
    inputs["past_key_values"] = inputs.pop("cache", None)
    parameters = inspect.signature(self.forward).parameters
    return {name: value for name, value in inputs.items() if name in parameters}
