"""Builds the C kernels. They are optional: with no compiler Noria runs on the PyTorch path."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildPlainLibrary(build_ext):
    """The library is loaded by ctypes, so it has no Python entry point to export."""

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extension(self, ext: Extension) -> None:
        if self.compiler.compiler_type == "msvc":  # it knows `restrict` only as C11
            ext.extra_compile_args = ["/O2", "/std:c11"]
        else:  # Python's own -g would make the library larger, and slower to build
            ext.extra_compile_args = ["-O3", "-std=c11", "-fvisibility=hidden", "-g0"]
            ext.libraries = ["m"]
        try:
            super().build_extension(ext)
        except Exception:  # setuptools prints the cause, and goes on if it was the compiler
            self.warn("The C kernels were not built. Noria will use the slower PyTorch path.")
            raise


setup(
    ext_modules=[
        Extension(
            "noria.kernels._native",
            sources=sorted(glob("src/noria/kernels/csrc/*.c")),
            depends=sorted(glob("src/noria/kernels/csrc/*.h")),
            optional=True,
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildPlainLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
