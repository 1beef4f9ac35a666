"""Stored rows by number, as a tensor."""

import ctypes
from collections.abc import Sequence

import torch

from noria.sizes import MIB
from noria.streaming.store import TileStore

STAGING_BYTES = MIB


def gather_rows(
    store: TileStore, matrix: int, numbers: Sequence[int], device: torch.device
) -> torch.Tensor:
    """Reads each row once, and adjacent rows together."""
    stored, wanted = store.tiling.matrices[matrix], sorted(set(numbers))
    dtype = getattr(torch, stored.dtype)
    out = torch.empty(len(wanted), stored.cols, dtype=dtype, device=device)
    step = max(1, STAGING_BYTES // stored.row_bytes)
    for first in range(0, len(wanted), step):
        rows, start = wanted[first : first + step], 0
        staging = (ctypes.c_char * (len(rows) * stored.row_bytes))()
        for end, row in enumerate(rows, 1):
            if end == len(rows) or rows[end] != row + 1:
                address = ctypes.addressof(staging) + start * stored.row_bytes
                store.copy_rows(matrix, rows[start], end - start, address)
                start = end
        out[first : first + step].view(-1).copy_(torch.frombuffer(staging, dtype=dtype))
    if len(numbers) <= 1:
        return out
    place = {row: i for i, row in enumerate(wanted)}
    return out[torch.tensor([place[row] for row in numbers], device="cpu")]
