"""Help for model classes that come with their checkpoints, and may predate this transformers."""

import contextlib
import threading
from collections.abc import Iterator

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
    for module in model.modules():
        has_head = module is model or hasattr(module, "lm_head")
        if (
            isinstance(module, PreTrainedModel)
            and has_head
            and not isinstance(module, GenerationMixin)
        ):
            old = type(module)
            module.__class__ = type(
                old.__name__, (old, GenerationMixin), {"__module__": old.__module__}
            )
