import io
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from noria import NoriaError
from noria.checkpoint.safetensors_header import read_safetensors

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.float64]
TENSORS = st.dictionaries(
    st.text(st.characters(codec="utf-8"), max_size=8),
    st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 5), max_size=3)),
    max_size=5,
).map(
    lambda specs: {
        name: (torch.rand(shape) * 99).to(dtype) for name, (dtype, shape) in specs.items()
    }
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["F32", "F4", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets", "w"]), inner)
    ),
)


def read(data):
    return read_safetensors(io.BytesIO(data), "x.safetensors", len(data))


def file_with(header, data_bytes=64):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


@given(TENSORS)
def test_it_finds_the_bytes_that_the_safetensors_library_wrote(tensors):
    data = save(tensors, metadata={"format": "pt"})
    found = read(data)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        stored = found[name]
        assert (getattr(torch, stored.dtype), stored.shape) == (tensor.dtype, tensor.shape)
        expected = bytes(tensor.reshape(-1).view(torch.uint8).tolist()) if tensor.numel() else b""
        assert data[stored.offset : stored.offset + stored.nbytes] == expected


def test_a_file_cut_anywhere_is_refused():
    data = save({"a": torch.ones(3, 2), "b": torch.ones(4)})
    for length in range(len(data)):
        with pytest.raises(NoriaError, match=r"x.safetensors is damaged: it is cut short"):
            read(data[:length])


@given(
    st.binary(max_size=40) | JSON.map(file_with) | JSON.map(lambda entry: file_with({"w": entry}))
)
def test_any_bytes_give_tensors_inside_the_file_or_an_error_that_names_it(data):
    try:
        found = read(data)
    except NoriaError as error:
        assert "x.safetensors" in str(error)
    else:
        assert all(8 <= t.offset <= t.offset + t.nbytes <= len(data) for t in found.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [4, 12]}, "a and b overlap"),
        ({"shape": [3]}, "do not fit its shape"),
        ({"shape": [-1, -2]}, "malformed"),
        ({"shape": [2**40], "data_offsets": [8, 8 + 2**42]}, "cut short"),
        ({"dtype": "F4"}, "as F4"),
    ],
)
def test_a_header_that_lies_is_refused(change, message):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    with pytest.raises(NoriaError, match=message):
        read(file_with({"a": entry, "b": entry | {"data_offsets": [8, 16]} | change}))
