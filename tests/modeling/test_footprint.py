"""The planner's bound on a pass, beside the tensors that transformers really has alive."""

from types import SimpleNamespace

import pytest
import torch

from noria.modeling.loader import runtime_of
from noria.planning.footprint import PassShape, activation_bytes, kv_bytes
from tests.checkpoints import streamed, token_ids, write_checkpoint
from tests.modeling.test_experts import DEEPSEEK, LLAMA4, SMALL
from tests.simulated import LiveBytes

TWO = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
CASES = {
    "qwen3_5_text": TWO | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32},
    "kimi_linear": TWO
    | {"linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2, "num_key_value_heads": 4},
    "mamba": {},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_n_heads": 8, "mamba_d_head": 32},
    "mixtral": SMALL | {"num_experts_per_tok": 6},
    "deepseek_v3": SMALL | DEEPSEEK,
    "deepseek_v32": SMALL | DEEPSEEK | {"index_topk": 16},
    "llama4_text": SMALL | LLAMA4,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", CASES)
def test_it_is_a_bound_and_not_a_wild_one(tmp_path, family, dtype):
    model = streamed(write_checkpoint(tmp_path, family, dtype, **CASES[family]), 200)
    shape = runtime_of(model).budget.model
    for tokens in (20, 250):
        with torch.no_grad(), LiveBytes(SimpleNamespace(memory={}, reserved=lambda: 0)) as live:
            model(token_ids(tokens), use_cache=True, logits_to_keep=1)
        bound = sum(f(shape, PassShape(1, tokens, tokens)) for f in (activation_bytes, kv_bytes))
        assert live.peak <= bound + 2**20  # the kernels' scratch is a fixed cost
    assert bound < 4 * live.peak
