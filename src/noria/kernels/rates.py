"""Measures how fast this machine multiplies."""

import functools
import time
from array import array

import torch

from noria.kernels.choice import Kernels
from noria.kernels.product import Operand
from noria.sizes import MIB

_COLS, _TOKENS = 4096, 128


def measure_kernels(
    kernels: Kernels, dtype: torch.dtype, stored_dtype: str, model_bytes: int
) -> tuple[float, float]:
    """Bytes of weights per second with one token, and FLOP/s with many."""
    nbytes = min(max(model_bytes, MIB), 128 * MIB)  # beyond most caches, if the model is
    return _measure(kernels, dtype, getattr(torch, stored_dtype), nbytes, torch.get_num_threads())


@functools.cache
def _measure(
    kernels: Kernels, dtype: torch.dtype, stored: torch.dtype, nbytes: int, threads: int
) -> tuple[float, float]:
    weights = torch.full((nbytes // stored.itemsize // _COLS, _COLS), 0.01, dtype=stored)

    def seconds(tokens: int, rows: int) -> float:
        x, operand = torch.ones(tokens, _COLS, dtype=dtype), Operand(rows, _COLS, stored, False)
        pieces, times = [array("q", (weights.data_ptr(), 0, rows))], []
        for _ in range(5):
            start = time.perf_counter()
            kernels.multiply(x, operand, None, pieces)
            times.append(time.perf_counter() - start)
        return sorted(times)[2]

    rows = min(2048, len(weights))
    flops = 2 * _TOKENS * rows * _COLS / seconds(_TOKENS, rows)
    return weights.nbytes / seconds(1, len(weights)), flops
