"""The C kernels, through ctypes. csrc/noria.h describes what is passed."""

import ctypes
import importlib.util
from array import array
from collections.abc import Iterable
from pathlib import Path

import torch

from noria import system
from noria.kernels.product import DTYPES, Operand, Pieces, finish_sums

VARIANTS = ("avx2", "avx512", "avx512_bf16", "neon")  # in the order of the C enum

_TYPE = {dtype: code for code, dtype in enumerate(DTYPES)}
_WORKSPACE = 12  # the place of that field in the C struct
_WEIGHTS_PER_THREAD = 2**15  # below this, waking a thread costs more than it saves


def load_library() -> ctypes.CDLL:
    """Raises OSError if the kernels were not built, or cannot be loaded."""
    spec = importlib.util.find_spec("noria.kernels._native")
    if spec is None or spec.origin is None:
        raise OSError("they were not built, as there was no C compiler at install time")
    library = ctypes.CDLL(spec.origin)
    library.noria_supports.argtypes = [ctypes.c_int64]
    library.noria_supports.restype = ctypes.c_int64
    library.noria_workspace_bytes.argtypes = [ctypes.c_void_p]
    library.noria_workspace_bytes.restype = ctypes.c_int64
    library.noria_multiply.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
    library.noria_multiply.restype = None

    # A pool of our own would spin against torch's between products.
    bundled = Path(torch.__file__).parent / "lib" / system.TORCH_LIBRARY
    torch_library = ctypes.CDLL(str(bundled) if bundled.exists() else system.TORCH_LIBRARY)
    if not hasattr(torch_library, "torch_parallel_for"):
        raise OSError("this build of torch does not share its threads")
    library.noria_use_threads(torch_library.torch_parallel_for)
    return library


def supported_variants(library: ctypes.CDLL) -> list[str]:
    """What this CPU can run, slowest first."""
    return [name for code, name in enumerate(VARIANTS) if library.noria_supports(code)]


def threads_for(weights: int) -> int:
    return min(torch.get_num_threads(), weights // _WEIGHTS_PER_THREAD + 1)


class NativeMultiply:
    """The product in one instruction set."""

    def __init__(self, library: ctypes.CDLL, variant: str) -> None:
        self._library, self._variant = library, VARIANTS.index(variant)

    def __call__(
        self,
        x: torch.Tensor,
        operand: Operand,
        bias: torch.Tensor | None,
        batches: Iterable[Pieces],
    ) -> torch.Tensor:
        rows, cols, dtype, summed = operand
        *lead, depth = x.shape
        if summed:
            out = x.new_zeros((*lead, cols), dtype=torch.float32)
        else:
            out = x.new_empty((*lead, rows))
        fused_bias = None if bias is None or summed else bias.float().contiguous()
        product = array("q", (
            self._variant, threads_for(rows * cols), summed,
            x.numel() // depth, rows, cols,
            _TYPE[x.dtype], _TYPE[dtype], _TYPE[out.dtype],
            x.data_ptr(), 0 if fused_bias is None else fused_bias.data_ptr(), out.data_ptr(), 0, 0,
        ))  # fmt: skip
        address = product.buffer_info()[0]
        workspace = x.new_empty(self._library.noria_workspace_bytes(address), dtype=torch.uint8)
        product[_WORKSPACE] = workspace.data_ptr()
        for pieces in batches:
            self._library.noria_multiply(address, pieces.buffer_info()[0], len(pieces) // 3)
        del workspace
        return finish_sums(out, bias, x.dtype) if summed else out
