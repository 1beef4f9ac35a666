"""Makes the files beside it, with writers that the tests do not install.

    python make.py AUTO_GPTQ AUTOAWQ

The arguments are the unpacked wheels of auto-gptq 0.7.1 and autoawq 0.2.7.post3, of which only the
layers are imported. llama.cpp's llama-quantize must be on PATH.
"""

import hashlib
import importlib
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
SHAPES = (64, 64), (96, 64), (64, 96)  # outputs and inputs. With 96, the last group is short
TYPES = "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"


def digest(weight):
    return hashlib.sha256((weight.float() + 0.0).contiguous().numpy()).hexdigest()


def layers_of(wheel, package, module):
    """The packages' own __init__ files need an older transformers."""
    for depth in range(module.count(".") + 1):
        path = [package, *module.split(".")[:depth]]
        sys.modules[".".join(path)] = stand_in = types.ModuleType(".".join(path))
        stand_in.__path__ = [str(Path(wheel, *path))]
    return importlib.import_module(f"{package}.{module}")


def layer_and_grid(shape, bits, group):
    layer = torch.nn.Linear(*shape[::-1], bias=False)
    groups = shape[0], -(-shape[1] // group)
    scales = ((0.6 + 0.4 * torch.rand(groups)) * 2.0 ** (-1 - bits)).half().float()
    zeros = torch.randint(1, 2**bits, groups).float()
    return layer, scales, zeros


def fill(layer, scales, zeros, order, bits):
    codes = torch.randint(2**bits, layer.weight.shape)
    layer.weight.data = (codes - zeros[:, order]) * scales[:, order]


def gptq(wheel):
    module = layers_of(wheel, "auto_gptq", "nn_modules.qlinear.qlinear_cuda")
    for bits, reordered in ((2, False), (3, False), (4, False), (8, False), (4, True)):
        for shape in SHAPES:
            group = 32 if shape[1] == 64 else 64
            layer, scales, zeros = layer_and_grid(shape, bits, group)
            order = (torch.randperm(shape[1]) if reordered else torch.arange(shape[1])) // group
            fill(layer, scales, zeros, order, bits)
            packed = module.QuantLinear(bits, group, *shape[::-1], False)
            packed.pack(layer, scales, zeros, order.int())
            yield f"gptq{bits}{'-reordered' * reordered}", packed, packed(torch.eye(shape[1])).T


def awq(wheel):
    module = layers_of(wheel, "awq", "modules.linear.gemm")
    for shape in SHAPES:
        layer, scales, zeros = layer_and_grid(shape, 4, 32)
        fill(layer, scales, zeros, torch.arange(shape[1]) // 32, 4)
        packed = module.WQLinear_GEMM.from_linear(layer, 4, 32, False, scales.T, zeros.T)
        parts = packed.qweight, packed.qzeros, packed.scales.float()
        yield "awq", packed, module.dequantize_gemm(*parts, 4, 32).T


def k_quants():
    """A layer for each type, of which only one matrix is there."""
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "plain.gguf"), "llama")
        writer.add_block_count(len(TYPES))
        writer.add_context_length(64)
        writer.add_embedding_length(512)
        writer.add_layer_norm_rms_eps(1e-5)
        for layer in range(len(TYPES)):
            writer.add_tensor(f"blk.{layer}.ffn_up.weight", np.random.randn(3, 512).astype("f4"))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        choices = [a for n, t in enumerate(TYPES) for a in ("--tensor-type", f"blk.{n}.ffn_up={t}")]
        files = Path(folder, "plain.gguf"), HERE / "llama-quantize.gguf"
        subprocess.run(["llama-quantize", *choices, *files, "Q8_0"], check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    tensors, digests = {}, {}
    for name, packed, weight in (*gptq(sys.argv[1]), *awq(sys.argv[2])):
        stem = f"{name}.{weight.shape[0]}x{weight.shape[1]}"
        digests[stem] = digest(weight)
        for part, tensor in packed.state_dict().items():
            tensors[f"{stem}.{part}"] = (tensor.half() if part == "scales" else tensor).contiguous()
    save_file(tensors, HERE / "gptq-awq.safetensors", metadata=digests)
    k_quants()
