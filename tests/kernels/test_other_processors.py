"""The C kernels where Python cannot take them: under qemu, and under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from noria.kernels import native

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's cross compilers")
SOURCES = Path(__file__).parents[2] / "src/noria/kernels/csrc"


def tool(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return name


def build(compiler, program, *flags):
    sources = [Path(__file__).with_name("check_kernels.c"), *SOURCES.glob("*.c")]
    command = [tool(compiler), "-std=c11", "-Wall", "-Wextra", "-Werror", *flags, f"-I{SOURCES}"]
    subprocess.run([*command, *sources, "-lm", "-o", program], check=True)
    return program


def variants_passed(*command):
    return subprocess.check_output(command, text=True).split()


def test_neon_under_qemu(tmp_path):
    program = build("aarch64-linux-gnu-gcc", tmp_path / "check", "-O3", "-static")
    assert variants_passed(tool("qemu-aarch64"), program) == ["neon"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 only")
def test_an_older_x86_is_given_only_what_it_has(tmp_path):
    program = build("gcc", tmp_path / "check", "-O2", "-static")
    assert variants_passed(tool("qemu-x86_64"), "-cpu", "Nehalem", program) == []
    assert variants_passed(tool("qemu-x86_64"), "-cpu", "Haswell", program) == ["avx2"]


def test_no_kernel_leaves_its_buffers(tmp_path):
    program = build("gcc", tmp_path / "check", "-O1", "-fsanitize=address")
    assert variants_passed(program) == native.supported_variants(native.load_library())
