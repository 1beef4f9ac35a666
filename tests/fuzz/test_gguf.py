import io
import struct

import gguf
import numpy as np
import pytest
from hypothesis import strategies as st

from noria.checkpoint.gguf_header import read_gguf
from tests.fuzz.damage import NUMBERS, assert_refused, attempt, damaged_bytes

U8, U32, STRING, ARRAY = 0, 4, 8, 9


def read(data, metadata=None):
    return read_gguf(io.BytesIO(data), "x.gguf", len(data), {} if metadata is None else metadata)


def text(value):
    return struct.pack("<Q", len(value)) + value


def file_with(values=(), tensors=(), body=256):
    """A value is a key, a kind and its bytes. A tensor is a name, a shape, a type and an offset."""
    data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values))
    data += b"".join(text(key) + struct.pack("<I", kind) + value for key, kind, value in values)
    for name, shape, kind, offset in tensors:
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    return data + bytes(-len(data) % 32 + body)


def written(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_custom_alignment(64)
    writer.add_block_count(2)
    writer.add_token_list(["a", "bc", ""])
    writer.add_token_scores([0.5, 1.5, 2.5])
    writer.add_tensor("plain", np.ones((2, 3), np.float32))
    writer.add_tensor("half", np.ones(5, np.float16))
    writer.add_tensor(
        "blocks", np.ones((2, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


_NAMES = st.sampled_from([b"a", b"b", b"c", b"general.alignment", b"\xff"])
_SIZES = st.sampled_from([1, 2, 32, 64]) | NUMBERS.map(lambda n: n % 2**64)
_VALUE = st.tuples(
    _NAMES, st.just(U32), _SIZES.map(lambda n: struct.pack("<I", n % 2**32))
) | st.tuples(
    _NAMES, st.just(ARRAY), st.builds(struct.Struct("<IQ").pack, st.integers(0, 13), _SIZES)
)
_TENSOR = st.tuples(
    _NAMES, st.lists(_SIZES, max_size=5), st.sampled_from([0, 1, 2, 8, 12, 99]), _SIZES
)
MADE_UP = st.builds(file_with, st.lists(_VALUE, max_size=2), st.lists(_TENSOR, max_size=3))


def test_it_agrees_with_the_gguf_package(fuzz, tmp_path):
    path = tmp_path / "x.gguf"

    def check(data):
        metadata = {}
        if not (found := attempt(lambda: read(data, metadata), "x.gguf")):
            return None  # the package is not asked, as it would try to read any length
        assert all(t.offset + t.nbytes <= len(data) for t in found.values())
        path.write_bytes(data)
        try:
            theirs = gguf.GGUFReader(path)
        except UnicodeDecodeError:
            return found
        except ValueError as error:
            assert "general.alignment" in str(error)  # which it takes only as a uint32
            return found
        assert {name: (t.shape, t.offset, t.nbytes) for name, t in found.items()} == {
            t.name: (tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in theirs.tensors
        }
        assert metadata.keys() == {key for key in theirs.fields if not key.startswith("GGUF.")}
        return found

    sound = written(path)
    fuzz(damaged_bytes(sound) | MADE_UP, check, sound, 100)


@pytest.mark.parametrize(
    ("values", "tensors", "message"),
    [
        ([], [(b"a", (0, 2**40), 0, 0)], "malformed"),
        ([], [(b"a", (4,), 0, 4)], "malformed"),
        ([], [(b"a", (16,), 0, 0), (b"b", (8,), 0, 32)], "overlap"),
        ([], [(b"a" * 10**6, (4,), 99, 0)], "a name of more than 1,024"),
        ([(b"a", U8, b"\1"), (b"a", U8, b"\2")], [], "has a twice"),
        ([(b"general.alignment", U32, struct.pack("<I", 33))], [(b"a", (4,), 0, 0)], "alignment"),
        ([(b"a", ARRAY, struct.pack("<IQ", STRING, 2**60))], [], "more than 4,194,304 values"),
    ],
    ids=["empty but vast", "unaligned", "overlap", "name", "key twice", "alignment", "strings"],
)
def test_absurd_headers_are_refused_cheaply(values, tensors, message):
    data = file_with(values, tensors)
    assert_refused(lambda: read(data), message)


def test_short_arrays_count_towards_one_limit(monkeypatch):
    monkeypatch.setattr("noria.checkpoint.gguf_header.MAX_VALUES", 10_000)
    array = struct.pack("<IQ", U8, 4096) + bytes(4096)
    data = file_with([(key, ARRAY, array) for key in (b"a", b"b", b"c")])
    assert_refused(lambda: read(data), "more than 10,000 values")


def test_the_largest_vocabularies_are_admitted():
    def strings(count):
        return struct.pack("<IQ", STRING, count) + text(b"token") * count

    metadata = {}
    read(
        file_with([(b"tokens", ARRAY, strings(262_144)), (b"merges", ARRAY, strings(515_000))]),
        metadata,
    )
    assert metadata == {"tokens": range(262_144), "merges": range(515_000)}
