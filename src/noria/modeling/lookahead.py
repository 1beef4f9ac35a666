"""Keeps the disk busy between two layers' experts, with those that the next is likely to choose.

The guess is the next router's ranking for this layer's input. A wrong one costs a read, so a rank
is acted on only while its guesses have been right nearly always.
"""

import weakref
from collections.abc import Container

import torch

from noria.modeling.roles import Bank
from noria.modeling.runtime import Runtime

_TRUSTED = 0.9
_MEMORY = 64  # guesses that a rank's record is taken over


class Lookahead:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._next: dict[Bank, tuple[Bank, weakref.ref[torch.Tensor]]] = {}
        self._first: Bank | None = None
        self._last: Bank | None = None
        self._has_idle_disk = False
        self._records = [0.7] * runtime.budget.model.routed_experts  # by rank
        self._counts = [4] * len(self._records)  # the first record weighs as that many guesses
        self._guesses: dict[int, int] = {}  # the rank of each expert that was not cached

    def add(self, bank: Bank, block: torch.nn.Module) -> None:
        """Banks come in the order of their layers. `block` has the router."""
        shape = len(bank.experts), self._runtime.budget.model.hidden
        routers = (p for name, p in block.named_parameters() if "experts" not in name)
        router = next((p for p in routers if p.shape == shape), None)
        if self._last and router is not None:
            self._next[self._last] = bank, weakref.ref(router)
        self._first, self._last = self._first or bank, bank

    def step(self, bank: Bank, routed: Container[int], x: torch.Tensor) -> None:
        """Once the reads for the experts that `bank` has `routed` are under way."""
        guesses, self._guesses, supply = self._guesses, {}, self._runtime.supply
        for expert, rank in guesses.items():
            if expert in bank.experts:
                self._counts[rank] = count = min(_MEMORY, self._counts[rank] + 1)
                self._records[rank] += ((expert in routed) - self._records[rank]) / count
        if bank is self._first:  # once in a pass, since ranks need a message to agree
            self._has_idle_disk = self._runtime.agreed(supply.has_idle_disk)
        if len(x) > 1 or bank not in self._next or not self._has_idle_disk:
            return
        following, reference = self._next[bank]
        router = reference()
        if router is None or (x.dtype, x.shape[1]) != (router.dtype, router.shape[1]):
            return
        ranking = torch.nn.functional.linear(x.detach(), router)[0].topk(len(self._records))
        experts = [following.experts[index] for index in ranking.indices.tolist()]
        self._guesses = {e: rank for rank, e in enumerate(experts) if not supply.is_cached(e)}
        supply.read_ahead(
            [e for e, rank in self._guesses.items() if self._records[rank] > _TRUSTED]
        )
