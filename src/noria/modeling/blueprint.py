"""Everything that can be known about a model from its config and headers alone."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from noria.checkpoint.index import Index, companion_files, read_index
from noria.checkpoint.source import Source
from noria.modeling.config import read_config
from noria.modeling.keys import Binding, bind_keys
from noria.modeling.options import Options, parse_dtype
from noria.modeling.shape import model_shape
from noria.modeling.skeleton import build_skeleton
from noria.planning.footprint import ModelShape
from noria.planning.tiles import Matrix, Tiling

_STREAMABLE = ("bfloat16", "float16", "float32")
_LEAST_STREAMED = 2048  # weights: about a page
_LEAST_SIDE = 8


@dataclass(frozen=True)
class Blueprint:
    source: Source
    files: tuple[str, ...]  # all that a load needs
    skeleton: PreTrainedModel
    dtype: torch.dtype
    streamed: tuple[Binding, ...]  # one for each of the tiling's matrices
    plain: tuple[Binding, ...]  # small tensors, always resident
    absent: tuple[str, ...]  # not stored, and computed by the model
    tiling: Tiling
    shape: ModelShape


def draw_blueprint(source: Source, options: Options) -> Blueprint:
    """Checks the architecture, and every file, tensor and shape. Reads no weights."""
    config = read_config(source, options.trust_remote_code)
    index = read_index(source, getattr(config, "transformers_weights", None))
    chosen = options.dtype not in (None, "auto")
    dtype = parse_dtype(options.dtype if chosen else _checkpoint_dtype(config, index))
    model = build_skeleton(config, dtype, options.trust_remote_code, source.name)
    bindings, absent = bind_keys(model, index.tensors, dtype, source.name)

    # In the order of use, where a tied head comes last.
    position = {name: i for i, name in enumerate(model.state_dict())}
    streamed = sorted(filter(_is_streamed, bindings), key=lambda b: position[b.names[-1]])
    unscanned = _unscanned_modules(model)
    matrices = [_matrix(binding, unscanned) for binding in streamed]
    return Blueprint(
        source=source,
        files=(*index.files, *companion_files(source, options.trust_remote_code)),
        skeleton=model,
        dtype=dtype,
        streamed=tuple(streamed),
        plain=tuple(binding for binding in bindings if not _is_streamed(binding)),
        absent=tuple(absent),
        tiling=Tiling(matrices, options.tile_bytes, options.order),
        shape=model_shape(model, matrices, dtype),
    )


def _checkpoint_dtype(config: PreTrainedConfig, index: Index) -> object:
    stored = (tensor.dtype for tensor in index.tensors.values() if tensor.dtype in _STREAMABLE)
    return config.dtype or next(stored, "float32")


def _is_streamed(binding: Binding) -> bool:
    stored = binding.stored
    return (
        binding.is_parameter
        and len(stored.shape) == 2
        and stored.numel >= _LEAST_STREAMED
        and min(stored.shape) >= _LEAST_SIDE
        and stored.dtype in _STREAMABLE
        and stored.strides in (None, (1, stored.shape[0]))  # a .bin file may hold a transpose
    )


def _matrix(binding: Binding, unscanned: set[str]) -> Matrix:
    stored = binding.stored
    rows, cols = reversed(stored.shape) if stored.strides else stored.shape
    scanned = any(name.rpartition(".")[0] not in unscanned for name in binding.names)
    return Matrix(binding.names[-1], stored.file, stored.offset, rows, cols, stored.dtype, scanned)


def _unscanned_modules(model: PreTrainedModel) -> set[str]:
    """Lookup tables, and towers for other inputs than text."""
    tokens = model.get_input_embeddings()
    names = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Embedding):
            names.add(name)
        elif isinstance(module, PreTrainedModel) and tokens not in module.modules():
            names.update(inner for inner, _ in module.named_modules(prefix=name))
    return names
