"""Builds the C kernels. They are optional: with no compiler Noria runs on the PyTorch path."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildPlainLibrary(build_ext):
    """The library is loaded by ctypes, so it has no Python entry point to export."""

    def get_export_symbols(self, ext: Extension) -> list[str]:
        return []

    def build_extension(self, ext: Extension) -> None:
        msvc = self.compiler.compiler_type == "msvc"
        ext.extra_compile_args = ["/O2"] if msvc else ["-O3", "-std=c11", "-fvisibility=hidden"]
        ext.libraries = [] if msvc else ["m"]
        super().build_extension(ext)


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
