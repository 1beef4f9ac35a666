"""Puts an adapter into a model with PEFT's own layers, and checks that none of it is left out."""

import contextlib
import functools
import hashlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from noria.adapters.dora import freeze_dora
from noria.adapters.files import TEMPLATE, Adapter, peft_library
from noria.checkpoint.tensor import StoredTensor
from noria.errors import NoriaError, first_line
from noria.modeling.loader import runtime_of
from noria.modeling.weight import StreamedWeight, copyable

_PREFIX = "base_model.model."
_TOWER = re.compile(r"vision|visual|audio|projector")
# Where a text model lies in the classes that have a tower, and where it used to.
_MOVES = [
    ("", ""), ("model.", "model.language_model."), ("model.language_model.", "model."),
    ("language_model.model.", "model.language_model."), ("language_model.", ""), ("", "model."),
]  # fmt: skip
_COMPARED_WEIGHTS = 2**20


class _Reading:
    """Holds room in the budget for as long as it lives."""


@contextlib.contextmanager
def explaining_peft(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), copyable():
            yield
    except (ValueError, TypeError, KeyError, RuntimeError, re.error) as error:
        raise NoriaError(f"{what}: {first_line(error)}.") from error


def wrap(model: PreTrainedModel, config: Any, **options: Any) -> Any:
    """PEFT's model around ours, which it changes in place."""
    wrapped = peft_library().PeftModel(model, config, **options)
    for name, module in model.named_modules():
        if parameter := vars(module).get("parameter_name"):  # PEFT adds to all of it in each pass
            owner = module.get_base_layer()
            if isinstance(weight := getattr(owner, parameter), StreamedWeight):
                if weight.ndim == 3:
                    raise NoriaError(
                        f"LoRA on packed experts ({name}) cannot be streamed. Target other "
                        "modules, or fold a finished adapter in with `noria merge`."
                    )
                setattr(owner, parameter, torch.nn.Parameter(weight.clone(), requires_grad=False))
    return wrapped


def apply_adapter(model: PreTrainedModel, adapter: Adapter, is_trainable: bool = False) -> Any:
    """Returns PEFT's model. A model on the meta device takes the adapter's tensors as they are."""
    peft, is_bare = peft_library(), model.device.type == "meta"
    reading = _Reading()
    with explaining_peft(f"The adapter {adapter.source.name} cannot be applied"):
        config = peft.PeftConfig.from_peft_type(**adapter.settings)
        config.inference_mode, config.init_lora_weights = not is_trainable, True
        if not is_bare:  # for the file's tensors, until PEFT has copied them
            runtime_of(model).make_room_for(reading, adapter.nbytes)
        state = {key: _read(adapter, stored) for key, stored in _renamed(model, adapter).items()}
        with torch.random.fork_rng(devices=[]):
            wrapped = wrap(model, config, low_cpu_mem_usage=is_bare)
        _replace_streamed(wrapped, state)
        for module in model.modules() if is_bare else ():  # or they would follow it to meta
            if hasattr(module, "_move_adapter_to_device_of_base_layer"):
                vars(module)["_move_adapter_to_device_of_base_layer"] = lambda *_, **__: None
        result = peft.set_peft_model_state_dict(wrapped, state, low_cpu_mem_usage=is_bare)
    missing = [key for key in result.missing_keys if "lora_" in key and not _TOWER.search(key)]
    for keys, problem in ((result.unexpected_keys, "the model has no"), (missing, "it lacks")):
        if keys:
            raise adapter.refusal(
                f"{problem} {keys[0].removeprefix(_PREFIX)}, and {len(keys) - 1} more such. "
                "Check that it was made for this base"
            )
    model.eval()
    if not (is_trainable or is_bare):
        freeze_dora(model)
    if adapter.source.size(TEMPLATE) and (tokenizer := getattr(model, "tokenizer", None)):
        tokenizer.chat_template = (adapter.source.folder / TEMPLATE).read_text("utf-8", "replace")
    return wrapped


def _read(adapter: Adapter, stored: StoredTensor) -> Tensor:
    """Not mapped, since mapped pages would count twice."""
    data = torch.empty(stored.nbytes, dtype=torch.uint8, device="cpu")
    with adapter.source.open(stored.file) as stream:
        stream.seek(stored.offset)
        stream.readinto(data.numpy().data)  # type: ignore[attr-defined]
    flat = data.view(getattr(torch, stored.dtype))
    return (
        flat.as_strided(stored.shape, stored.strides) if stored.strides else flat.view(stored.shape)
    )


def _renamed(model: PreTrainedModel, adapter: Adapter) -> dict[str, StoredTensor]:
    """One checkpoint has several classes, and an adapter may have been made on another."""
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}

    def renamed(key: str) -> str:
        rest = key.removeprefix(_PREFIX)
        moved = (new + rest[len(old) :] for old, new in _MOVES if rest.startswith(old))
        owners = (
            (name, re.split(r"\.(?:lora_|base_layer|weight$|bias$)", name)[0]) for name in moved
        )
        return _PREFIX + next((name for name, owner in owners if owner in modules), rest)

    return {renamed(key): stored for key, stored in adapter.tensors.items()}


def _replace_streamed(wrapped: Any, state: dict[str, Tensor]) -> None:
    """PEFT saves a targeted embedding or head whole. It stays resident only if it has changed."""
    for name, weight in list(wrapped.named_parameters(remove_duplicate=False)):
        if name not in state or not isinstance(weight, StreamedWeight):
            continue
        if (saved := state.pop(name)).shape != weight.shape:
            raise ValueError(f"it resizes {weight.label} to {list(saved.shape)}")
        step, saved = max(1, _COMPARED_WEIGHTS // saved[0].numel()), saved.to(weight.dtype)
        pairs = zip(torch.split(saved, step), torch.split(weight, step), strict=True)
        if not all(torch.equal(theirs, ours.clone().cpu()) for theirs, ours in pairs):
            *path, last = name.split(".")
            own = torch.nn.Parameter(saved.to(weight.device), requires_grad=False)
            setattr(functools.reduce(getattr, path, wrapped), last, own)


def digest_of(model: PreTrainedModel) -> str:
    """Tells the adapters in a model from any others. It is empty if there are none."""
    if not getattr(model, "peft_config", None):
        return ""
    digest = hashlib.sha256()
    for module in model.modules():
        if hasattr(module, "lora_A"):
            digest.update(
                repr((module.scaling, module.active_adapters, module.disable_adapters)).encode()
            )
    for parameter in model.parameters():
        if not isinstance(parameter, StreamedWeight):
            digest.update(
                parameter.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()
