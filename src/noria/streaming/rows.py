"""Stored rows by number, as a tensor."""

import ctypes
from collections.abc import Sequence

import torch

from noria.sizes import MIB
from noria.streaming.store import TileStore

STAGING_BYTES = MIB


def gather_rows(
    store: TileStore, matrices: range, places: Sequence[tuple[int, int]], device: torch.device
) -> torch.Tensor:
    """`places` has a matrix and a row of it. Each is read once, and adjacent rows together."""
    stored, wanted = store.tiling.matrices[matrices[0]], sorted(set(places))
    dtype = getattr(torch, stored.dtype)
    out = torch.empty(len(wanted), stored.cols, dtype=dtype, device=device)
    step = max(1, STAGING_BYTES // stored.row_bytes)
    for first in range(0, len(wanted), step):
        rows, start = wanted[first : first + step], 0
        staging = (ctypes.c_char * (len(rows) * stored.row_bytes))()
        for end, (matrix, row) in enumerate(rows, 1):
            if end == len(rows) or rows[end] != (matrix, row + 1):
                address = ctypes.addressof(staging) + start * stored.row_bytes
                store.copy_rows(*rows[start], end - start, address)
                start = end
        out[first : first + step].view(-1).copy_(torch.frombuffer(staging, dtype=dtype))
    if len(places) <= 1:
        return out
    number = {place: i for i, place in enumerate(wanted)}
    return out[torch.tensor([number[place] for place in places], device="cpu")]
