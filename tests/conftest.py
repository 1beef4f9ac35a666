import os
import shutil

import pytest
from hypothesis import settings

from tests.checkpoints import in_memory, streamed, write_checkpoint, write_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["NORIA_DEVICE"] = "cpu"


@pytest.fixture(autouse=True)
def only_gpu_tests_use_a_gpu(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("NORIA_DEVICE")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny fp32 checkpoint with a tokenizer. Tests must not change it."""
    return write_tokenizer(write_checkpoint(tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="session")
def reference(llama):
    return in_memory(llama)


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    """A tiny fp32 mixture of 16 experts, 2 to a token, stored by the expert."""
    folder = tmp_path_factory.mktemp("mixtral")
    return write_checkpoint(folder, "mixtral", num_local_experts=16, intermediate_size=96)


@pytest.fixture
def copy(llama, tmp_path):
    """The same checkpoint, to change at will."""
    return shutil.copytree(llama, tmp_path / "copy")


@pytest.fixture
def model(llama):
    return streamed(llama)
