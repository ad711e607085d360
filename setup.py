"""Compile every .pyx file. pyproject.toml cannot name NumPy's headers or per-build flags."""

import os
import sys
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

# AIONET_CHECKED=1 turns bounds checks and AddressSanitizer on.
CHECKED = os.environ.get("AIONET_CHECKED") == "1"
SANITIZE = ["-fsanitize=address", "-fno-omit-frame-pointer"] if CHECKED else []
CORES = os.cpu_count() or 1
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"

NO_COMPILER = f"""aionet needs a C compiler and Python's headers, and could not compile a test file.
Install them, and try again:
    Debian, Ubuntu:  sudo apt-get install build-essential {PYTHON}-dev
    Fedora, RHEL:    sudo dnf install gcc {PYTHON}-devel
    conda:           conda install -c conda-forge c-compiler"""


class BuildCython(build_ext):
    """Runs Cython only for a build, so that an sdist holds no C and needs no compiler."""

    def build_extensions(self) -> None:
        self._check_compiler()
        translated = cythonize(
            self.extensions,
            nthreads=CORES,
            build_dir="build/cython-checked" if CHECKED else "build/cython",
            compiler_directives={
                "language_level": 3,
                "boundscheck": CHECKED,
                "initializedcheck": CHECKED,
                "wraparound": False,
                "cdivision": True,
            },
        )
        sources = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]
        super().build_extensions()

    def _check_compiler(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "check.c")
            source.write_text("#include <Python.h>\n")
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except (CCompilerError, ExecError, OSError) as error:
                raise PlatformError(f"{error}\n\n{NO_COMPILER}") from error


def extension_of(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=["-O1", "-g", *SANITIZE] if CHECKED else ["-O3", "-g0"],
        extra_link_args=SANITIZE,
    )


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        ext_modules=[
            extension_of(source)
            for package in ("aionet", "rbcore", "training")
            for source in sorted(Path(package).rglob("*.pyx"))
        ],
        cmdclass={"build_ext": BuildCython},
        options={"build_ext": {"parallel": CORES}},
    )
