"""Matches a checkpoint's keys to a model's tensors, by transformers' own rules.

The rules are not among transformers' top-level exports, so only this module imports them.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)

from noria.checkpoint.tensor import StoredTensor
from noria.errors import NoriaError

_FLOATS = ("float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class Binding:
    """A stored tensor, and the parameters or buffers that it fills: several if they are tied."""

    names: tuple[str, ...]
    stored: StoredTensor
    dtype: torch.dtype  # to compute in
    is_parameter: bool


def bind_keys(
    model: PreTrainedModel, tensors: dict[str, StoredTensor], dtype: torch.dtype, source: str
) -> tuple[list[Binding], list[str]]:
    """The bindings in the model's order, and the absent tensors that the model may compute."""
    state = model.state_dict(keep_vars=True)
    keys = _rename(model, state, list(tensors), source)
    tied: defaultdict[int, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        tied[id(tensor)].append(name)

    kept_wide = model._get_dtype_plan(dtype)
    wide = build_glob_alternation(list(kept_wide))[0] if kept_wide else None
    bindings, absent = [], []
    for names in tied.values():
        stored = [name for name in names if name in keys]
        absent += [] if stored else names
        # A name that is stored gets its own values, which need not equal those it is tied to.
        sharing: defaultdict[StoredTensor, list[str]] = defaultdict(list)
        for name in names if stored else ():
            key = keys.get(name, keys[stored[0]])
            _check(key, tensors[key], state[name], source)
            sharing[tensors[key]].append(name)
        for tensor, group in sharing.items():
            wanted = state[group[0]]
            compute = torch.float32 if wide and wide.search(group[0]) else wanted.dtype
            is_parameter = isinstance(wanted, torch.nn.Parameter)
            bindings.append(Binding(tuple(group), tensor, compute, is_parameter))

    optional = model._keys_to_ignore_on_load_missing or ()
    if missing := [name for name in absent if not any(re.search(p, name) for p in optional)]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise NoriaError(
            f"{source} lacks {', '.join(missing[:3])}{more}, which {type(model).__name__} needs. "
            "Check that no weight file is missing, and that config.json belongs to these weights."
        )
    return bindings, absent


def _rename(
    model: PreTrainedModel, state: dict[str, torch.Tensor], keys: list[str], source: str
) -> dict[str, str]:
    """The checkpoint's key for each of the model's names that has one."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    prefix = model.base_model_prefix
    found: dict[str, str] = {}
    unused = []
    for key in sorted(keys, key=dot_natural_key):
        name, converted = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, converted = rename_source_key(key, [], [], prefix, state)
        if name not in state:
            unused.append(key)
        elif converted:
            raise NoriaError(
                f"{source} is a {model.config.model_type!r} model whose weights must be stacked or "
                f"split as they load ({key} into {name}). This version of Noria runs dense models "
                "whose weights are used as stored."
            )
        else:
            found[name] = key
    for key in unused:  # a text model's config over the weights of the whole multimodal model
        if "language_model." in key:
            name, _ = rename_source_key(
                key.replace("language_model.", "", 1), [], [], prefix, state
            )
            if name in state:
                found.setdefault(name, key)
    return found


def _check(key: str, stored: StoredTensor, wanted: torch.Tensor, source: str) -> None:
    if wanted.is_floating_point() and stored.dtype not in _FLOATS:
        raise NoriaError(
            f"{source} stores {key} as {stored.dtype}, a quantised form that this version of Noria "
            "cannot read. Use the model's bf16, fp16 or fp32 checkpoint."
        )
    if stored.shape != tuple(wanted.shape):
        raise NoriaError(
            f"{source} has {key} with shape {list(stored.shape)} in {stored.file}, but its "
            f"config.json implies {list(wanted.shape)}. Use the config that belongs to the weights."
        )
