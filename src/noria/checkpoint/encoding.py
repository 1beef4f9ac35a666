"""Which bytes hold the rows of an encoded matrix. `encodings/` gives them meaning."""

from typing import NamedTuple

ALL_ROWS = 2**60

# ggml's types that Noria decodes: the weights in a block, and its bytes.
GGML_BLOCKS = {
    "Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "Q8_0": (32, 34),
    "Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176),
    "Q6_K": (256, 210), "IQ4_NL": (32, 18), "IQ4_XS": (256, 136), "MXFP4": (32, 17),
}  # fmt: skip


class Plane(NamedTuple):
    """One stored tensor of a matrix: its codes, scales, zero points or table of values."""

    rows: int  # of the matrix, that share a step. ALL_ROWS if each of them needs the whole plane
    step: int  # in bytes
    dtype: str = "uint8"
    size: int = ALL_ROWS  # for one matrix, where its last step may be short

    def window(self, first: int, rows: int) -> tuple[int, int]:
        """Where the bytes for those rows start, and how many they are."""
        start = first // self.rows * self.step
        return start, min(-(-(first + rows) // self.rows) * self.step, self.size) - start


class Encoding(NamedTuple):
    name: str
    cols: int
    planes: tuple[Plane, ...]  # the codes come first
    block: int = 0  # weights along a row that share a scale
    bits: int = 0  # in a code, where the name does not tell
    shift: float = 0  # added to GPTQ's zero points, or to bitsandbytes' scales

    def nbytes(self, first: int, rows: int) -> int:
        return sum(plane.window(first, rows)[1] for plane in self.planes)

    @property
    def dtype(self) -> str:
        """That of the decoded values."""
        return "bfloat16" if self.name == "lossless" else "float32"


class Packing(NamedTuple):
    """Where the planes of a matrix start, or those of the first in a batch of matrices."""

    encoding: Encoding
    places: tuple[tuple[str, int], ...]  # a file and an offset for each plane
    first: int = 0  # the rows before those that are meant
    swapped: bool = False  # the tensor is the transpose of the stored rows

    def ranges(self, first: int, rows: int) -> list[tuple[str, int, int]]:
        """The file, offset and length of each plane's bytes for those rows."""
        ranges = []
        for (file, offset), plane in zip(self.places, self.encoding.planes, strict=True):
            start, nbytes = plane.window(self.first + first, rows)
            ranges.append((file, offset + start, nbytes))
        return ranges


def ggml_encoding(name: str, cols: int) -> Encoding:
    """A row that ends within a block has the rest of it as padding."""
    weights, nbytes = GGML_BLOCKS[name]
    return Encoding(name, cols, (Plane(1, -(-cols // weights) * nbytes),))
