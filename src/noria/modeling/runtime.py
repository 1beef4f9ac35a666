"""A loaded model's share of the machine: its tiles, its budget and its lock."""

import contextlib
import ctypes
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from noria.errors import NoriaError
from noria.kernels.choice import Kernels
from noria.kernels.product import Operand
from noria.modeling.heap import Heap, TidyBeforeOperators
from noria.planning.budget import Budget
from noria.planning.footprint import PassShape, kv_bytes
from noria.sizes import KIB, format_size
from noria.streaming.store import TileStore
from noria.streaming.trace import Trace

T = TypeVar("T")

_FREE_COPY_BYTES = 256 * KIB  # the budget's slack covers these


@dataclass(frozen=True)
class Stats:
    """Totals since the model was loaded, then its state now."""

    passes: int
    bytes_read: int  # from the weight files, prefetch included
    stall_seconds: float  # spent waiting for them
    pass_seconds: float
    memory: int  # the budget
    resident_bytes: int  # of weights


class Runtime:
    """Passes run one at a time, from any thread."""

    def __init__(
        self,
        store: TileStore,
        budget: Budget,
        kernels: Kernels,
        plain_bytes: int,
        trace: Trace | None,
    ) -> None:
        self.store, self.budget, self.kernels = store, budget, kernels
        self.lock = threading.RLock()
        self.heap = Heap()
        self.in_pass = False
        self.pass_started: float | None = None
        self.dtypes: list[torch.dtype] = [getattr(torch, m.dtype) for m in store.tiling.matrices]
        self._plain_bytes, self._trace = plain_bytes, trace
        self._passes, self._pass_seconds = 0, 0.0
        self._needs = budget.short_needs()  # of the latest pass
        self._copy_bytes = 0  # the largest whole copy that a pass has taken
        self._caches: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._release = weakref.finalize(self, store.close)
        self._release.atexit = False

    def stats(self) -> Stats:
        store = self.store
        tiles = store.tiling.weight_bytes(store.placement.resident_tiles)
        return Stats(
            passes=self._passes,
            bytes_read=store.bytes_read,
            stall_seconds=store.stall_seconds,
            pass_seconds=self._pass_seconds,
            memory=self.budget.total,
            resident_bytes=self._plain_bytes + tiles,
        )

    def close(self) -> None:
        if self.store.inherited:  # the lock may be held by a thread that was left behind
            return
        with self.lock:
            if self.in_pass:  # of this very thread, which is still using the memory
                raise NoriaError("A model cannot be closed from inside one of its own passes.")
            self._release()
        self.heap.trim()

    def check_usable(self) -> None:
        if not self._release.alive:
            raise NoriaError("This model has been closed. Load it again with noria.load.")
        if self.store.inherited:
            raise NoriaError(
                "A model does not survive a fork. Load it in the process that uses it."
            )

    def needs(self, shape: PassShape, cache: object = None) -> int:
        """What a pass needs, beside the caches of other calls that are still alive."""
        return self.budget.needs(shape) + self._other_caches(cache) + self._copy_bytes

    def _other_caches(self, cache: object) -> int:
        return sum(nbytes for other, nbytes in self._caches.items() if other is not cache)

    def _describe(self, shape: PassShape, cache: object) -> str:
        rows = f"{shape.batch} rows of " if shape.batch > 1 else ""
        text = f"a pass over {rows}{shape.tokens} tokens at a context of {shape.context}"
        if others := self._other_caches(cache):
            text += (
                f", beside {format_size(others)} of KV caches that earlier outputs still hold "
                "(drop those, or call with use_cache=False)"
            )
        return text

    def count_cache(self, cache: object, shape: PassShape) -> None:
        self._caches[cache] = kv_bytes(self.budget.model, shape)

    def run_pass(self, kind: str, shape: PassShape, cache: object, forward: Callable[[], T]) -> T:
        """Makes room or refuses, then computes. The caller holds the lock."""
        needs, store = self.needs(shape, cache), self.store
        placement = self.budget.place(needs, self._describe(shape, cache))
        if placement != store.placement:
            self.heap.trim()  # tiles may be about to take the room of what earlier passes freed
        self.heap.allow(self.budget.heap_allowance(shape, needs, placement), needs)
        store.place(placement)
        self._needs, start, finished = needs, time.perf_counter(), None
        try:
            self.in_pass, self.pass_started = True, start
            store.begin_pass(kind)
            if self.heap.tight and shape.tokens > 1 and self.budget.is_large(shape):
                with TidyBeforeOperators(self.heap):
                    result = forward()
            else:
                result = forward()
            finished = kind
        finally:
            self.in_pass, self.pass_started = False, None
            store.schedule.end(finished)
            self._pass_seconds += time.perf_counter() - start
        if placement.resident_tiles == store.tiling.count:
            store.load_resident()  # lookup tables too, which no pass reads whole
        store.verify_files()
        self._passes += 1
        if self._trace:
            self._trace.span("pass", f"pass {self._passes}", start, **shape._asdict())
        if self.heap.tight:
            self.heap.tidy()
        return result

    def multiply(
        self,
        x: torch.Tensor,
        matrix: int,
        first_row: int,
        operand: Operand,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """x with the `operand.rows` stored rows from `first_row` on."""
        with self.lock:
            if self.in_pass:  # the path of every token, so no context manager
                if self.heap.tight:
                    self.heap.tidy()
                pieces = self.store.pieces(matrix, first_row, operand.rows)
                return self.kernels.multiply(x.contiguous(), operand, bias, pieces)
            tokens = x.numel() // x.shape[-1]
            with self._using(matrix, "a product with", 6 * tokens * (operand.rows + operand.cols)):
                pieces = self.store.pieces(matrix, first_row, operand.rows)
                return self.kernels.multiply(x.contiguous(), operand, bias, pieces)

    def gather(self, matrix: int, rows: torch.Tensor) -> torch.Tensor:
        """Stored rows by number, each read once."""
        stored = self.store.tiling.matrices[matrix]
        wanted, places = (
            rows.flatten().unique(return_inverse=True) if rows.numel() > 1 else (rows, None)
        )
        numbers = wanted.flatten().tolist()
        with self._using(
            matrix, "rows of", 0 if self.in_pass else 3 * rows.numel() * stored.row_bytes
        ):
            out = torch.empty(len(numbers), stored.cols, dtype=self.dtypes[matrix], device="cpu")
            start = 0
            for end, number in enumerate(numbers, 1):
                if end == len(numbers) or numbers[end] != number + 1:
                    address = out.data_ptr() + start * stored.row_bytes
                    self.store.copy_rows(matrix, numbers[start], end - start, address)
                    start = end
        return (out if places is None else out[places]).view(*rows.shape, stored.cols)

    def copy(
        self, matrix: int, first_row: int, rows: int, operator: str, room: int
    ) -> torch.Tensor:
        """Stored rows as a plain tensor, for an operator that needs `room` more bytes beside it."""
        stored = self.store.tiling.matrices[matrix]
        nbytes = rows * stored.row_bytes
        purpose = f"{operator}, which needs a whole copy ({format_size(nbytes)}) of"
        with self._using(matrix, purpose, nbytes + room):
            out = torch.empty(rows, stored.cols, dtype=self.dtypes[matrix], device="cpu")
            if not (self.in_pass and rows == stored.rows):
                self.store.copy_rows(matrix, first_row, rows, out.data_ptr())
                return out
            for batch in self.store.pieces(matrix, 0, rows):  # so that the next pass prefetches it
                for address, first, count in zip(batch[::3], batch[1::3], batch[2::3], strict=True):
                    target = out.data_ptr() + first * stored.row_bytes
                    ctypes.memmove(target, address, count * stored.row_bytes)
            return out

    @contextlib.contextmanager
    def _using(self, matrix: int, purpose: str, nbytes: int) -> Iterator[None]:
        """Holds the store, with room for `nbytes` that no pass announced."""
        with self.lock:
            self.check_usable()
            if nbytes > _FREE_COPY_BYTES:
                self._make_room(nbytes, f"{purpose} {self.store.tiling.matrices[matrix].name}")
            yield
            if not self.in_pass:
                self.store.verify_files()

    def _make_room(self, nbytes: int, purpose: str) -> None:
        if self.in_pass:
            needs = self._needs + max(0, nbytes - self._copy_bytes)
        else:
            needs = nbytes + sum(self._caches.values())
        placement = self.budget.place(needs, purpose)
        if self.in_pass:
            self._needs, self._copy_bytes = needs, max(nbytes, self._copy_bytes)
        if any(new < old for new, old in zip(placement, self.store.placement, strict=True)):
            self.store.place(placement)
