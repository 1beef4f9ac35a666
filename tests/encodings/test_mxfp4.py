import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.encodings.quantised import EXPERTS, assert_equal_to_plain, write_pair
from tests.encodings.samples import random_bytes


def write_gpt_oss(folder, experts):
    """transformers' writer needs a GPU's kernels, so the codes are random. Any code is valid."""

    def quantise(key, weight):
        experts, inputs, outputs = weight.shape
        blocks = random_bytes(experts, outputs, inputs // 32, 16)
        scales = 119 + random_bytes(*blocks.shape[:-1]) % 4
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values

    shape = {
        "num_local_experts": experts,
        "num_experts_per_tok": 2,
        "intermediate_size": 96,
        "head_dim": 32,
    }
    settings, layers = {"quant_method": "mxfp4"}, r"experts\.\w+_proj$"
    return write_pair(folder, settings, quantise, "gpt_oss", layers, **shape)


def test_as_gpt_oss_has_it(tmp_path):
    assert_equal_to_plain(*write_gpt_oss(tmp_path, experts=5))


def test_as_the_experts_of_an_fp8_checkpoint(tmp_path):
    def quantise(key, weight):
        rows, cols = weight.shape
        codes = random_bytes(rows, cols // 2).view(torch.int8)
        scales = (119 + random_bytes(rows, cols // 32) % 4).view(torch.float8_e8m0fnu)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        return {key: codes, key.replace("weight", "scale"): scales}, values

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert_equal_to_plain(
        *write_pair(tmp_path, settings, quantise, "qwen3_moe", "experts", **EXPERTS)
    )
