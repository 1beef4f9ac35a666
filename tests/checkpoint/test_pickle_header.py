import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from noria import NoriaError
from noria.checkpoint.pickle_header import read_pickle

BOTH_FORMS = pytest.mark.parametrize("zipped", [True, False])
BASE = torch.arange(60.0).view(6, 10)
STATE = {
    "whole": BASE, "rows": BASE[2:4], "transposed": BASE.T, "strided": BASE[1::2, ::3],
    "half": BASE.bfloat16(), "scalar": torch.tensor(7), "parameter": torch.nn.Parameter(BASE + 1),
}  # fmt: skip


def saved(state, zipped):
    stream = io.BytesIO()
    torch.save(state, stream, _use_new_zipfile_serialization=zipped)
    return stream.getvalue()


def read(data):
    return read_pickle(io.BytesIO(data), "x.bin", len(data))


@BOTH_FORMS
def test_it_finds_what_torch_saved(zipped):
    data = saved(STATE | {"step": 3}, zipped)
    found = read(data)
    assert found.keys() == STATE.keys()
    for name, stored in found.items():
        raw = bytearray(data[stored.offset : stored.offset + stored.nbytes])
        flat = torch.frombuffer(raw, dtype=getattr(torch, stored.dtype))
        tensor = (
            flat.as_strided(stored.shape, stored.strides)
            if stored.strides
            else flat.view(stored.shape)
        )
        assert torch.equal(tensor, STATE[name])


@BOTH_FORMS
def test_no_code_runs(zipped, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    with pytest.raises(NoriaError, match=r"x.bin holds more than weights.*open"):
        read(saved({"w": BASE, "trap": Trap()}, zipped))
    assert not (tmp_path / "marker").exists()


@BOTH_FORMS
@given(share=st.floats(0, 0.999))
def test_a_cut_file_is_refused(zipped, share):
    data = saved(STATE, zipped)
    with pytest.raises(NoriaError, match=r"x\.bin"):
        read(data[: int(share * len(data))])


@pytest.mark.parametrize("flag", ["neg", "conj"])
def test_a_backends_notes_are_ignored_unless_they_change_the_values(flag):
    def noted(notes):
        class Noted:
            def __reduce_ex__(self, protocol):
                rebuild, arguments = BASE.__reduce_ex__(protocol)
                return rebuild, (*arguments, notes)

        return saved({"w": Noted()}, True)

    assert read(noted({"npu_format/2": True, flag: False}))["w"].shape == (6, 10)
    with pytest.raises(NoriaError, match="negative"):
        read(noted({flag: True}))
