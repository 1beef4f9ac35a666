from types import SimpleNamespace

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import noria
from tests.checkpoints import edit_json, edit_tensors
from tests.encodings.quantised import EXPERTS, assert_equal_to_plain, write_pair


def by_transformers(block, scale_format="float", name="weight_scale_inv"):
    """transformers takes only whole blocks, so a ragged matrix is padded for it and cut again."""
    config = SimpleNamespace(weight_block_size=block, scale_fmt=scale_format)
    quantiser = SimpleNamespace(quantization_config=config)

    def quantise(key, weight):
        rows, cols = weight.shape[-2:]
        high, wide = block or (rows, cols)
        padded = torch.nn.functional.pad(weight, (0, -cols % wide, 0, -rows % high))
        codes, scales = Fp8Quantize(quantiser)._quantize_one(key, padded).values()
        values = Fp8Dequantize(quantiser)._dequantize_one(codes, scales, torch.float32)
        scale_key = (
            key.removesuffix("weight") + name if key.endswith("weight") else f"{key}_scale_inv"
        )
        return {key: codes[..., :rows, :cols], scale_key: scales}, values[..., :rows, :cols]

    return quantise


@pytest.mark.parametrize(
    ("block", "options", "shape"),
    [
        ([128, 128], {}, {"intermediate_size": 576}),
        ([128, 128], {"scale_format": "ue8m0", "name": "scale"}, {"intermediate_size": 192}),
        ([48, 40], {}, {"intermediate_size": 345}),
        (None, {"name": "qscale_weight"}, {}),
        ([128, 128], {}, {"family": "qwen3_moe", **EXPERTS}),
        ([128, 128], {}, {"family": "granitemoe", "layers": "put_linear", "intermediate_size": 96}),
    ],
    ids=["ragged", "exponents", "no kernel", "one scale", "by expert", "packed experts"],
)
def test_blocks(tmp_path, block, options, shape):
    settings = {"quant_method": "fp8", "weight_block_size": block}
    assert_equal_to_plain(
        *write_pair(tmp_path, settings, by_transformers(block, **options), **shape)
    )


def test_matrices_that_are_split_between_two_blocks_rows(tmp_path):
    """This family stores Q, K and V as one, and transformers cuts them apart."""
    shape = {"family": "phi3", "hidden_size": 96}
    settings = {"quant_method": "fp8", "weight_block_size": [128, 32]}
    assert_equal_to_plain(*write_pair(tmp_path, settings, by_transformers([128, 32]), **shape))


def test_some_experts_left_as_they_were(tmp_path):
    pattern, settings = r"experts\.[12]\.(gate|down)_proj", {"quant_method": "fp8"}
    pair = write_pair(
        tmp_path, settings, by_transformers([128, 128]), "qwen3_moe", pattern, **EXPERTS
    )
    assert_equal_to_plain(*pair)


def test_scales_that_are_missing_or_on_another_grid(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    folder, _ = write_pair(tmp_path, settings, by_transformers([64, 64]))
    edit_json(
        folder / "config.json", quantization_config=settings | {"weight_block_size": [128, 128]}
    )
    with pytest.raises(noria.NoriaError, match=r"the scales of model\.layers\.0.*does not fit"):
        noria.load(folder)
    edit_json(folder / "config.json", quantization_config=settings)
    lost = "model.layers.1.mlp.up_proj.weight_scale_inv"
    edit_tensors(folder, lambda ts: {key: t for key, t in ts.items() if key != lost})
    with pytest.raises(noria.NoriaError, match=f"lacks {lost}"):
        noria.load(folder)
