"""Keeps memory that has been freed from counting against the budget.

glibc holds on to freed blocks, and seldom reuses those that torch asked to have aligned. Left
alone, a long pass grows the heap to several times what is alive in it.
"""

from typing import Any

from torch.overrides import TorchFunctionMode

from noria import system


class Heap:
    def __init__(self) -> None:
        self._floor = 0  # the process's size when its heap last held nothing spare
        self._allowance = 0
        self.tight = False  # whether one pass could outgrow the allowance

    def allow(self, allowance: int, needs: int) -> None:
        """Sets how far the process may grow between trims, in a pass that `needs` so much."""
        self._allowance, self.tight = allowance, allowance < 8 * needs
        self.tidy()

    def tidy(self) -> None:
        """Trims only when it must, since pages that were handed back cost a fault to use again."""
        size = system.process_memory()
        if size > self._floor + self._allowance:
            self.trim()
        else:
            self._floor = min(self._floor, size)

    def trim(self) -> None:
        system.trim_heap()
        self._floor = system.process_memory()


class TidyBeforeOperators(TorchFunctionMode):
    """For large passes, where the temporaries between two products alone can overrun a budget."""

    def __init__(self, heap: Heap) -> None:
        super().__init__()
        self._heap = heap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _FREE:
            self._heap.tidy()
        return func(*args, **(kwargs or {}))


_FREE = {"__get__", "size", "dim", "view", "transpose", "unsqueeze"}  # common, and allocate nothing
