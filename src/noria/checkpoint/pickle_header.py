"""Where tensors lie in a PyTorch `.bin` file, in its zip form or the older flat one.

The pickle is read with stand-ins for the few names that a state dict uses, so it can run no code,
and no tensor's data is read.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

from noria.checkpoint.tensor import ITEM_BYTES, StoredTensor, are_counts, damaged
from noria.errors import NoriaError, first_line

MAX_PICKLE_BYTES = 100_000_000
_FLAT_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "BoolStorage": "bool", "ByteStorage": "uint8", "CharStorage": "int8", "ShortStorage": "int16",
    "IntStorage": "int32", "LongStorage": "int64", "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16", "FloatStorage": "float32", "DoubleStorage": "float64",
}  # fmt: skip


class _Storage(NamedTuple):
    key: str
    dtype: str


class _View(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: BinaryIO, file: str) -> None:
        super().__init__(stream, encoding="utf-8")
        self.file = file
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, first, shape, strides, *_: _View(storage, first, shape, strides)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise NoriaError(
            f"{self.file} holds more than weights: loading it would call {module}.{name}, and "
            "Noria runs no code from a checkpoint. Use a safetensors copy of the model."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _, dtype, key, _, _, *view = saved
        if any(view):
            raise ValueError("its storages are views, as before PyTorch 0.4")
        self.dtypes[key] = dtype
        return _Storage(key, dtype)


def read_pickle(stream: BinaryIO, file: str, size: int) -> dict[str, StoredTensor]:
    """Every tensor in the file, checked to lie inside it."""
    try:
        is_zip = stream.read(4) == b"PK\x03\x04"
        stream.seek(0)
        state, ranges = (_read_zip if is_zip else _read_flat)(stream, file)
        if any(end > size for _, end in ranges.values()):
            raise ValueError("it is cut short")
        views = {name: view for name, view in state.items() if isinstance(view, _View)}
        return {str(name): _locate(file, name, view, ranges) for name, view in views.items()}
    except NoriaError:
        raise
    except Exception as error:  # a damaged pickle or zip file can raise nearly anything
        raise damaged(file, f"it is not a whole PyTorch checkpoint ({first_line(error)})") from None


def _read_zip(stream: BinaryIO, file: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    with zipfile.ZipFile(stream) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if entries["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ValueError("its list of tensors is absurdly long")
        if "byteorder" in entries and archive.open(entries["byteorder"]).read(8) != b"little":
            raise ValueError("it is big-endian")
        unpickler = _Unpickler(io.BytesIO(archive.read(entries["data.pkl"])), file)
    state, ranges = unpickler.load(), {}
    for key in unpickler.dtypes:
        entry = entries[f"data/{key}"]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it has been compressed")
        stream.seek(entry.header_offset + 26)  # the lengths of the local name and extra field
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
        ranges[key] = start, start + entry.file_size
    return state, ranges


def _read_flat(stream: BinaryIO, file: str) -> tuple[Any, dict[str, tuple[int, int]]]:
    if _Unpickler(stream, file).load() != _FLAT_MAGIC:
        raise ValueError("it does not start like one")
    _Unpickler(stream, file).load()  # the format's version
    if not _Unpickler(stream, file).load()["little_endian"]:
        raise ValueError("it is big-endian")
    unpickler = _Unpickler(stream, file)
    state, ranges = unpickler.load(), {}
    for key in _Unpickler(stream, file).load():
        (items,) = struct.unpack("<Q", stream.read(8))
        start = stream.tell()
        ranges[key] = start, stream.seek(start + items * ITEM_BYTES[unpickler.dtypes[key]])
    return state, ranges


def _locate(file: str, name: str, view: _View, ranges: dict[str, tuple[int, int]]) -> StoredTensor:
    if not (are_counts([view.first]) and are_counts(view.shape) and are_counts(view.strides)):
        raise ValueError(f"the shape of {name} is malformed")
    shape, strides = tuple(view.shape), tuple(view.strides)
    row_by_row = all(
        n == 1 or step == math.prod(shape[axis + 1 :])
        for axis, (n, step) in enumerate(zip(shape, strides, strict=True))
    )
    start, end = ranges[view.storage.key]
    offset = start + view.first * ITEM_BYTES[view.storage.dtype]
    tensor = StoredTensor(file, offset, view.storage.dtype, shape, None if row_by_row else strides)
    if offset + tensor.nbytes > end:
        raise ValueError(f"{name} reaches beyond its data")
    return tensor
