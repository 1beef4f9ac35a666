"""The few numbers about a model that the planner needs, from its config and its modules."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from noria.planning.footprint import ModelShape
from noria.planning.tiles import Matrix


def model_shape(
    model: PreTrainedModel, matrices: Sequence[Matrix], dtype: torch.dtype
) -> ModelShape:
    config = model.config.get_text_config()
    layer_configs = list(config.per_layer_config) if config.is_heterogeneous else [config]

    def number(*names: str) -> int:
        """The first of these that the config has, at its largest over the layers."""
        for name in names:
            values = [getattr(layer, name, None) for layer in layer_configs]
            values = [
                v for value in values for v in (value if isinstance(value, list) else [value])
            ]
            if largest := max((value for value in values if type(value) is int), default=0):
                return largest
        return 0

    table: Any = model.get_input_embeddings()
    vocabulary = number("vocab_size") or table.weight.shape[0]
    hidden = number("hidden_size", "d_model") or table.weight.shape[1]
    heads = number("decoder_attention_heads", "num_attention_heads") or 1
    head_dim = max(
        number("head_dim") or hidden // heads, number("qk_head_dim"), number("v_head_dim")
    )
    kv_heads = heads
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", 0):
        kv_heads = 1
    elif not number("kv_lora_rank") and any(
        hasattr(m, "num_key_value_groups") for m in model.modules()
    ):
        kv_heads = number("num_key_value_heads") or heads
    head = getattr(model.get_output_embeddings(), "weight", None)
    sides = [
        max(m.rows, m.cols)
        for m in matrices
        if m.scanned and (head is None or {m.rows, m.cols} != set(head.shape))
    ]
    widest = max([hidden, number("intermediate_size", "n_inner", "ffn_dim"), *sides])

    # Recurrent layers have no one layout. Without their own kernels, transformers expands the
    # state for every token, or each token against the others of its chunk.
    state = number("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")
    chunk = number("chunk_size", "mamba_chunk_size") if state else 0
    state_width = state * max(2 * hidden, number("mamba_d_ssm"))

    return ModelShape(
        layers=number("decoder_layers", "num_hidden_layers") or 1,
        hidden=hidden,
        widest=widest,
        heads=heads,
        head_dim=head_dim,
        kv_width=2 * kv_heads * head_dim,
        vocabulary=vocabulary,
        item_bytes=dtype.itemsize,
        eager=config._attn_implementation == "eager",
        windowed=bool(
            number("sliding_window", "attention_chunk_size") or getattr(config, "alibi", 0)
        ),
        scan_width=5 * max(state_width, chunk * 2 * hidden),
        state_width=2 * state_width,
    )


def context_limit(model: PreTrainedModel) -> int | None:
    """The most tokens that the model is meant for, if its config says."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if type(limit) is not int or limit <= 0:
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):  # scaling is often added by hand
        original = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit
