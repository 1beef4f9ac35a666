"""Keeps memory that has been freed from counting against the budget.

glibc holds on to freed blocks, and seldom reuses those that torch asked to have aligned. Left
alone, a long pass grows the heap to several times what is alive in it.
"""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from noria import system


class Heap:
    """The process's heap, or a device's allocator, which keeps freed blocks in the same way."""

    def __init__(
        self,
        size: Callable[[], int] = system.process_memory,
        trim: Callable[[], None] = system.trim_heap,
    ) -> None:
        self._size, self._trim = size, trim
        self._floor = 0  # the process's size when its heap last held nothing spare
        self._allowance = 0
        self.tight = False  # whether one pass could outgrow the allowance

    def allow(self, allowance: int, tight: bool) -> None:
        """Sets how far the heap may grow between trims."""
        self._allowance, self.tight = allowance, tight
        self.tidy()

    def tidy(self) -> None:
        """Trims only when it must, since pages that were handed back cost a fault to use again."""
        size = self._size()
        if size > self._floor + self._allowance:
            self.trim()
        else:
            self._floor = min(self._floor, size)

    def trim(self) -> None:
        self._trim()
        self._floor = self._size()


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
