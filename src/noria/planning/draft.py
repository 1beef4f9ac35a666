"""What a draft model takes from the budget."""

from noria.planning.budget import Budget
from noria.planning.footprint import PassShape

DRAFT_CONTEXT, DRAFT_CHUNK = 1024, 64  # the tokens that it remembers, and takes in a pass


def draft_bytes(budget: Budget) -> int:
    """The budget that holds all of a model, with its KV cache."""
    tiling = budget.tiling
    weights = tiling.total_span + tiling.routed_tiles * tiling.slot_bytes
    return budget.fixed + weights + budget.needs(PassShape(1, DRAFT_CHUNK, DRAFT_CONTEXT))
