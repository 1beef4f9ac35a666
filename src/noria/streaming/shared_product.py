"""A product of which each rank computes the part for its own stored rows."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from noria.kernels.product import Operand, finish_sums
from noria.planning.tiles import Part, Tiling
from noria.streaming.ranks import Ranks

MultiplyParts: TypeAlias = Callable[[Tensor, Sequence[Part], Operand, Tensor | None], Tensor]


def multiply_shared(
    ranks: Ranks,
    tiling: Tiling,
    multiply: MultiplyParts,
    x: Tensor,
    parts: Sequence[Part],
    operand: Operand,
    bias: Tensor | None,
) -> Tensor:
    """Every rank gets the whole result, the same to the bit."""
    counts, places, own = [0] * ranks.size, list[tuple[int, int, Part]](), list[Part]()
    for part in parts:
        owner = tiling.matrices[part.matrix].owner
        places.append((owner, counts[owner], part))
        if owner == ranks.rank:
            own.append(part._replace(row=counts[owner]))
        counts[owner] += part.rows
    share, lead = operand._replace(rows=counts[ranks.rank]), x.shape[:-1]

    def own_columns(values: Tensor) -> Tensor:
        runs = [values.narrow(-1, p.row, p.rows) for owner, _, p in places if owner == ranks.rank]
        return torch.cat(runs, -1) if len(runs) > 1 else runs[0]

    with ranks.together():
        if operand.summed and own:
            result = multiply(own_columns(x).float(), own, share, None)
        elif operand.summed:
            result = x.new_zeros((*lead, operand.cols), dtype=torch.float32)
        elif own:
            result = multiply(x, own, share, None if bias is None else own_columns(bias))
        else:
            result = x.new_empty((*lead, 0))
    if operand.summed:
        result = result.contiguous()
        for some in result.view(-1).split(tiling.largest_span // 4):
            some.copy_(ranks.total(some))
        return finish_sums(result, bias, x.dtype)

    tokens, widest = lead.numel(), max(counts)
    out = x.new_empty((*lead, operand.rows))
    step = max(1, tiling.largest_span // (ranks.size * widest * x.itemsize))  # see costs.py
    targets, results = out.view(tokens, -1), result.reshape(tokens, share.rows)
    for start in range(0, tokens, step):
        some = results[start : start + step]
        if share.rows < widest:
            some = torch.nn.functional.pad(some, (0, widest - share.rows))
        shares = ranks.gather(some)
        for owner, first, part in places:
            target = targets[start : start + step, part.row : part.row + part.rows]
            target.copy_(shares[owner, :, first : first + part.rows])
    return out
