import io

import pytest
import safetensors
import torch
from safetensors.torch import save

from noria import NoriaError
from noria.checkpoint.safetensors_header import DTYPES, read_safetensors
from tests.fuzz.damage import (
    assert_refused,
    attempt,
    damaged_safetensors,
    join_safetensors,
)

TENSORS = {
    "a": torch.arange(6.0).view(2, 3), "b": torch.arange(4).bfloat16(), "c": torch.tensor(7),
    "empty": torch.ones(0, 3), "é": torch.arange(5).byte(),
}  # fmt: skip
FILE = save(TENSORS, {"format": "pt"})
EMPTY = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}


def read(data):
    return read_safetensors(io.BytesIO(data), "x.safetensors", len(data), {})


def test_it_agrees_with_the_safetensors_library(fuzz):
    def check(data):
        found = attempt(lambda: read(data), "x.safetensors")
        try:
            theirs = dict(safetensors.deserialize(data))
        except safetensors.SafetensorError:  # it is stricter about JSON, and about metadata
            assert all(t.offset + t.nbytes <= len(data) for t in (found or {}).values())
            return found
        if found is None:
            with pytest.raises(NoriaError, match=r"more than|cannot read|empty is malformed"):
                read(data)
            return None
        assert {
            name: (t.dtype, list(t.shape), data[t.offset : t.offset + t.nbytes])
            for name, t in found.items()
        } == {name: (DTYPES[t["dtype"]], t["shape"], t["data"]) for name, t in theirs.items()}
        return found

    fuzz(damaged_safetensors(FILE), check, FILE, 100)


def test_a_header_length_that_shifts_every_tensor_is_refused():
    header = b'{"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}'
    data = len(header).to_bytes(8, "little") + header + b"   " + bytes(range(4))
    assert_refused(lambda: read(data), "3 of its bytes belong to no tensor")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": EMPTY | {"shape": [2**62, 2**62, 0]}}, "malformed"),
        ({"a" * 10**6: EMPTY}, "a name of more than 1,024"),
        ({"a": EMPTY | {"dtype": "F" * 10**6}}, "cannot read"),
        (b'{"__metadata__":{"a":%b}}' % (b"[" * 500 + b"]" * 500), "nested more than 64"),
        (b"[" * 10**6, "nested more than 64"),
        (b'{"a":[%b]}' % (b"{}," * (2**21 + 1))[:-1], "more than 4,194,304 values"),
    ],
    ids=["empty but vast", "name", "dtype", "deep", "deeper", "many values"],
)
def test_absurd_headers_are_refused_cheaply(header, message):
    data = join_safetensors(header)
    assert_refused(lambda: read(data), message)
