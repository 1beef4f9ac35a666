"""Cuts matrices into tiles, and orders the tiles so that every prefix is worth keeping resident."""

import bisect
import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from noria.checkpoint.encoding import Encoding, Packing
from noria.checkpoint.tensor import ITEM_BYTES
from noria.sizes import GIB, KIB, MIB, round_up
from noria.system import ALIGNMENT

Integers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A stored matrix that is streamed."""

    name: str
    file: str
    offset: int
    rows: int
    cols: int
    dtype: str
    scanned: bool  # every pass reads all of it
    table: bool = False  # its rows are looked up
    expert: int = -1  # the routed expert that it is part of, numbered over the whole model
    packing: Packing | None = None
    owner: int = -1  # under tensor parallelism, the rank that multiplies it
    foreign: bool = False  # that is another rank, so it is never resident or prefetched here

    @property
    def encoding(self) -> Encoding | None:
        return self.packing and self.packing.encoding

    @property
    def is_scattered(self) -> bool:
        """Whether a row's bytes lie in several places, as where scales are stored apart."""
        return self.packing is not None and len(self.packing.places) > 1

    @property
    def row_bytes(self) -> int:
        """0 if it is scattered, where a tile's address is passed on whatever its first row."""
        if self.packing is None:
            return self.cols * ITEM_BYTES[self.dtype]
        return 0 if self.is_scattered else self.packing.encoding.planes[0].step

    @property
    def nbytes(self) -> int:
        if self.packing is None:
            return self.rows * self.row_bytes
        return self.packing.encoding.nbytes(self.packing.first, self.rows)

    def ranges(self, first: int, rows: int) -> list[tuple[str, int, int]]:
        """The file, offset and length of each range that holds those rows."""
        if self.packing:
            return self.packing.ranges(first, rows)
        return [(self.file, self.offset + first * self.row_bytes, rows * self.row_bytes)]


def lay_out(ranges: Sequence[tuple[str, int, int]]) -> list[int]:
    """Where each of a tile's ranges starts in memory, from the first, and where the last ends.

    A direct read covers whole pages, so each has pages of its own and keeps its offset in them.
    """
    starts, end = [], 0
    for _, offset, nbytes in ranges:
        starts.append(round_up(end, ALIGNMENT) + offset % ALIGNMENT)
        end = starts[-1] + nbytes
    return [place - starts[0] for place in (*starts, end)]


class Part(NamedTuple):
    """Rows of a stored matrix, as a part of what a product is given."""

    matrix: int
    first: int
    rows: int
    row: int  # where they begin in the whole


def spread(count: int) -> NDArray[np.floating]:
    """Keys whose smallest lie evenly over 0..count, however many are taken (the golden ratio's)."""
    return np.arange(count) * ((5**0.5 - 1) / 2) % 1


def small_first(matrix_bytes: Integers) -> Integers:
    """Ranks tiles, given in pass order by the size of their matrices.

    Small matrices come first, size by size: they cost the most reads per byte. The rest form one
    class, so that no part of a pass is left with all of the reading. Within a class the tiles are
    spread over the pass, which gives every layer the same share and keeps the disk from idling.
    """
    classes = np.where(2 * matrix_bytes <= np.median(matrix_bytes), matrix_bytes, 2**62)
    keys = np.empty(len(classes))
    for size in np.unique(classes):
        keys[classes == size] = spread(int(np.count_nonzero(classes == size)))
    return np.lexsort((keys, classes))


def tile_bytes_for(model_bytes: int, ranks: int = 1) -> int:
    """8 MiB keeps a disk at full rate. Small models get smaller tiles, to fit small budgets.

    So do ranks, which have a ring each, unless their shares are so large that it does not count.
    """
    most = 8 * MIB if model_bytes // ranks > 4 * GIB else 8 * MIB // min(ranks, 4)
    return min(most, max(32 * KIB, 1 << (model_bytes // ranks // 128).bit_length() >> 1))


class Tiling:
    """A model's tiles, numbered in the order of the matrices. None of it depends on a budget.

    The columns are flat arrays because a large model has some hundred thousand tiles.
    """

    def __init__(
        self,
        matrices: Sequence[Matrix],
        tile_bytes: int | None = None,
        order: Callable[[Integers], Integers] = small_first,
    ) -> None:
        self.matrices = tuple(matrices)
        sized = [(matrix, matrix.nbytes) for matrix in matrices]
        ranks = 1 + max((matrix.owner for matrix in matrices if matrix.owner >= 0), default=0)
        target = tile_bytes or tile_bytes_for(sum(size for _, size in sized), ranks)
        slot = _slot_bytes(Counter(size for matrix, size in sized if matrix.expert >= 0), target)
        self.tile_rows = [_tile_rows(m.rows, n, target if m.expert < 0 else slot) for m, n in sized]
        counts = [-(-m.rows // rows) for m, rows in zip(matrices, self.tile_rows, strict=True)]
        self.first_tile: list[int] = np.cumsum([0, *counts]).tolist()  # and one past the last
        self.count: int = self.first_tile[-1]

        def each_tile(values: Sequence[int]) -> Integers:
            return np.repeat(np.array(values, dtype=np.int64), counts)

        step, row_bytes = each_tile(self.tile_rows), each_tile([m.row_bytes for m in matrices])
        first_row = (np.arange(self.count) - each_tile(self.first_tile[:-1])) * step
        rows = np.minimum(step, each_tile([m.rows for m in matrices]) - first_row)
        offset = each_tile([m.offset for m in matrices]) + first_row * row_bytes
        nbytes = rows * row_bytes  # from a tile's first byte to its last, once in memory
        weights = nbytes.copy()  # without the gaps between its ranges
        owner = each_tile(range(len(matrices)))
        for tile in np.flatnonzero(row_bytes == 0).tolist():
            ranges = matrices[owner[tile]].ranges(int(first_row[tile]), int(rows[tile]))
            offset[tile], nbytes[tile] = ranges[0][1], lay_out(ranges)[-1]
            weights[tile] = sum(length for *_, length in ranges)
        # A direct read covers whole pages, so a tile keeps its offset within a page.
        span = -(-(offset % ALIGNMENT + nbytes) // ALIGNMENT) * ALIGNMENT

        is_scanned = each_tile([m.scanned for m in matrices]).astype(bool)
        scanned = np.flatnonzero(is_scanned)
        if len(scanned):
            scanned = scanned[order(each_tile([size for _, size in sized])[scanned])]

        self.matrix, self._weights = owner.data, weights
        self.first_row, self.rows = first_row.data, rows.data
        self.offset, self.nbytes, self.span = offset.data, nbytes.data, span.data
        routed = each_tile([m.expert for m in matrices]) >= 0
        # Over every rank's tiles, so that all ranks have the same sizes.
        self.largest_span = int(span[~routed].max(initial=ALIGNMENT))
        self.slot_bytes = int(span[routed].max(initial=0))
        own = each_tile([m.foreign for m in matrices]) == 0
        dense, routed = own & ~routed, own & routed
        self.scanned_span, self.total_span = int(span[scanned].sum()), int(span[dense].sum())
        self.scanned_tiles, self.scanned_bytes = len(scanned), int(weights[scanned].sum())
        self._rank(np.concatenate([scanned, np.flatnonzero(~is_scanned & dense)]))

        # Routed tiles are not ranked, and have no home: they pass through the slots of a cache.
        self.routed_tiles, self.routed_bytes = int(routed.sum()), int(weights[routed].sum())
        experts = 1 + max((matrix.expert for matrix in matrices), default=-1)
        self.expert_matrices: list[list[int]] = [[] for _ in range(experts)]
        for number, matrix in enumerate(matrices):
            if matrix.expert >= 0 and not matrix.foreign:
                self.expert_matrices[matrix.expert].append(number)

    def _rank(self, ranked: Integers) -> None:
        ends = np.cumsum(np.append(0, np.asarray(self.span)[ranked]))
        home = np.full(self.count, 2**62, dtype=np.int64)
        home[ranked] = ends[:-1]
        self.ranked = ranked.data
        self.home = home.data  # a tile's place in the arena, which is laid out in order of rank
        self._ends = ends.data
        self._payload = np.cumsum(np.append(0, self._weights[ranked])).data

    def ranked_last(self, tiles: Sequence[int]) -> "Tiling":
        """The same tiles, with these at the end of the scanned ones."""
        scanned, rest = np.split(np.asarray(self.ranked), [self.scanned_tiles])
        last, tiling = np.array(tiles, dtype=np.int64), copy.copy(self)
        tiling._rank(np.concatenate([scanned[~np.isin(scanned, last)], last, rest]))
        return tiling

    def tiles_of(self, matrix: int, first_row: int, rows: int) -> range:
        first, step = self.first_tile[matrix], self.tile_rows[matrix]
        return range(first + first_row // step, first + -(-(first_row + rows) // step))

    def tiles_of_expert(self, expert: int) -> list[int]:
        first = self.first_tile
        return [t for m in self.expert_matrices[expert] for t in range(first[m], first[m + 1])]

    def cuts(self, parts: Sequence[Part]) -> Iterator[tuple[int, int, int, int]]:
        """Each tile under the parts, its first row in the matrix and in the whole, and its rows."""
        for matrix, first, rows, row in parts:
            for tile in self.tiles_of(matrix, first, rows):
                start = max(first, self.first_row[tile])
                stop = min(first + rows, self.first_row[tile] + self.rows[tile])
                yield tile, start, row + start - first, stop - start

    def skipped(self, tile: int, first_row: int) -> int:
        """The bytes of a tile before that row of its matrix."""
        rows = first_row - self.first_row[tile]
        return rows and rows * self.matrices[self.matrix[tile]].row_bytes

    def ranges(self, tile: int) -> list[tuple[str, int, int]]:
        return self.matrices[self.matrix[tile]].ranges(self.first_row[tile], self.rows[tile])

    def windows(self, tile: int, first_row: int, rows: int) -> list[tuple[int, int]]:
        """For each range, where some of its matrix's rows lie in a tile, and their length."""
        whole, wanted = self.ranges(tile), self.matrices[self.matrix[tile]].ranges(first_row, rows)
        return [
            (place + offset - start, nbytes)
            for place, (_, start, _), (_, offset, nbytes) in zip(
                lay_out(whole), whole, wanted, strict=False
            )
        ]

    def expert_bytes(self, slots: int) -> int:
        """The weights in a full cache of that many slots."""
        return self.routed_bytes * min(slots, self.routed_tiles) // max(1, self.routed_tiles)

    def tiles_within(self, arena_bytes: int) -> int:
        """How many of the ranked tiles fit."""
        return bisect.bisect_right(self._ends, arena_bytes) - 1

    def arena_bytes(self, tiles: int) -> int:
        return self._ends[tiles]

    def weight_bytes(self, tiles: int) -> int:
        """The bytes of weights, without padding, in the first of the ranked tiles."""
        return self._payload[tiles]


def _slot_bytes(sizes: Counter[int], tile_bytes: int) -> int:
    """Experts' tiles share slots of one size: the one that wastes least on matrices of these."""
    choices = {-(-size // -(-size // tile_bytes)) for size in sizes}

    def cost(slot: int) -> int:
        return sum(n * -(-size // slot) * (slot + ALIGNMENT) for size, n in sizes.items())

    return min(sorted(choices), key=cost, default=tile_bytes)


def _tile_rows(rows: int, nbytes: int, tile_bytes: int) -> int:
    """Rows per tile, evened out so that the last tile is no sliver."""
    tiles = -(-rows // max(1, tile_bytes * rows // nbytes))
    return -(-rows // tiles)
