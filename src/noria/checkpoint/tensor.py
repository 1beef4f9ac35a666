"""A tensor as it lies in a file."""

import math
from dataclasses import dataclass

from noria.errors import NoriaError

# By torch's names.
ITEM_BYTES = {
    "bool": 1, "uint8": 1, "int8": 1, "uint16": 2, "int16": 2, "uint32": 4, "int32": 4,
    "uint64": 8, "int64": 8, "float8_e4m3fn": 1, "float8_e5m2": 1, "float8_e8m0fnu": 1,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: str  # relative to the checkpoint's folder
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in items; None when stored row by row

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """From its first byte to its last."""
        items = self.numel
        if items and self.strides:
            items = 1 + sum(
                (n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)
            )
        return items * ITEM_BYTES[self.dtype]


def are_counts(values: object) -> bool:
    """Whether this is a short list of sizes, as a shape is."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= 16
        and all(type(value) is int and 0 <= value < 2**63 for value in values)
    )


def damaged(file: str, problem: str) -> NoriaError:
    return NoriaError(f"{file} is damaged: {problem}. Download or copy that file again.")
