"""Measures how fast an accelerator receives weights and multiplies them."""

import contextlib
import time
from collections.abc import Callable

import torch

from noria.kernels.product import Operand
from noria.sizes import MIB
from noria.streaming.accelerator import Accelerator
from noria.streaming.arena import Arena
from noria.streaming.uplink import Uplink

_TILE, _WEIGHTS, _COLS, _TOKENS = 8 * MIB, 128 * MIB, 4096, 256


def measure_copies(device: Accelerator) -> float:
    """Bytes per second, in tiles, from memory like the host ring's."""
    uplink, target = Uplink(device), device.allocate(_TILE)
    with contextlib.closing(Arena(_TILE, huge=True)) as source:
        source.view[::4096] = bytes(_TILE // 4096)
        uplink.pin(source.address, _TILE)
        device.compute().record_event().synchronize()
        try:
            return 8 * _TILE / _seconds(lambda: uplink.send(target, source.address), uplink.drain)
        finally:
            uplink.drain()
            uplink.unpin()


def measure_products(device: Accelerator, dtype: torch.dtype, stored: str) -> tuple[float, float]:
    """Bytes of weights per second with one token, and FLOP/s with many."""
    stored_dtype = getattr(torch, stored)
    rows = _WEIGHTS // _COLS // stored_dtype.itemsize
    weights = torch.full((rows, _COLS), 0.01, dtype=stored_dtype, device=device.device)

    def seconds(tokens: int, rows: int) -> float:
        x = torch.ones(tokens, _COLS, dtype=dtype, device=device.device)
        operand, runs = Operand(rows, _COLS, stored_dtype, False), [(0, weights[:rows])]
        return _seconds(
            lambda: device.multiply(x, operand, None, runs),
            lambda: device.compute().record_event().synchronize(),
        )

    return 8 * _WEIGHTS / seconds(1, rows), 16 * _TOKENS * _COLS**2 / seconds(_TOKENS, _COLS)


def _seconds(queue: Callable[[], object], wait: Callable[[], object]) -> float:
    """For eight in a row: the best of three tries."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(8):
            queue()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)
