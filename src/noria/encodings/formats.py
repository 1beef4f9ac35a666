"""Every format, by the name that a config gives it and by the name of its encoding."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from noria.checkpoint.encoding import GGML_BLOCKS
from noria.checkpoint.index import Index, read_bytes
from noria.checkpoint.source import Source
from noria.encodings import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    ggml,
    gptq,
    lossless,
    mxfp4,
    own,
)
from noria.encodings.grouping import Grouping, Unsupported
from noria.encodings.packed import Packed
from noria.errors import NoriaError

# Each has `group`, which joins a checkpoint's tensors, and may `check` its settings first.
_METHODS: dict[str, Any] = {
    own.METHOD: own, "fp8": fp8, "fbgemm_fp8": fp8, "mxfp4": mxfp4, "gptq": gptq, "awq": awq,
    "compressed-tensors": compressed_tensors, "bitsandbytes": bitsandbytes,
}  # fmt: skip

_DECODERS: dict[str, Callable[[Packed], Tensor]] = {
    **dict.fromkeys(GGML_BLOCKS, ggml.decode),
    **dict.fromkeys(("fp8", "int8"), fp8.decode),
    **dict.fromkeys(("packed", "packed, reordered"), compressed_tensors.decode),
    "lossless": lossless.decode, "mxfp4": mxfp4.decode, "bnb4": bitsandbytes.decode,
    "gptq": gptq.decode, "awq": awq.decode,
}  # fmt: skip

# These keep a weight as a Linear would, even where the model's own module is a Conv1D.
AS_LINEAR = ("gptq", "awq", "bnb4")


def decode(packed: Packed) -> Tensor:
    """The reference decoder, on the device of the bytes. The result may have any strides."""
    return _DECODERS[packed.encoding.name](packed)


def check_settings(settings: object, source: str) -> dict[str, Any]:
    """A `quantization_config` with its method named, or a refusal."""
    if not isinstance(settings, dict):
        raise _refusal(source, repr(settings))
    is_older_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = str(settings.get("quant_method") or "bitsandbytes" * bool(is_older_bnb)).lower()
    if method not in _METHODS:
        is_mlx = {"bits", "group_size"} <= settings.keys()  # which names no method
        raise _refusal(source, method or "MLX" * is_mlx or "a method that its config does not name")
    try:
        getattr(_METHODS[method], "check", dict)(settings)
    except Unsupported as what:
        raise _refusal(source, str(what)) from None
    return settings | {"quant_method": method}


def group_tensors(index: Index, settings: dict[str, Any], source: Source) -> Index:
    """Each quantised weight as one tensor. What is quantised is for the headers to say."""
    tensors = dict(index.tensors)
    grouping = Grouping(
        source.name, tensors, index.metadata, settings, lambda t: read_bytes(source, t)
    )
    try:
        _METHODS[settings["quant_method"]].group(grouping)
    except Unsupported as what:
        raise _refusal(source.name, str(what)) from None
    return replace(index, tensors=tensors)


def _refusal(source: str, what: str) -> NoriaError:
    return NoriaError(
        f"{source} is quantised with {what}, which Noria cannot read. Use the model's bf16 "
        "checkpoint, or one in FP8, MXFP4, compressed-tensors, 4-bit bitsandbytes, GPTQ, AWQ "
        "or GGUF."
    )
