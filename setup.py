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
# The Makefile sets AIONET_COMPILE=0 for pip, because it compiles meanwhile by itself.
COMPILE = os.environ.get("AIONET_COMPILE") != "0"
PACKAGES = ("aionet", "rbcore", "training")
# Cython writes its support code into this module once, and not into each of the others.
RUNTIME = "aionet._cython_runtime"
CORES = os.cpu_count() or 1
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"

NO_COMPILER = f"""aionet needs a C compiler and Python's headers, and could not compile a test file.
Install them, and try again:
    Debian, Ubuntu:  sudo apt-get install build-essential {PYTHON}-dev
    Fedora, RHEL:    sudo dnf install gcc {PYTHON}-devel
    conda:           conda install -c conda-forge c-compiler"""


class BuildCython(build_ext):
    """Runs Cython only for a build, so that an sdist holds no C and needs no compiler."""

    command_name = "build_ext"  # Without it, an editable install loses the option `parallel`.

    def run(self) -> None:
        self._remove_stale_modules(Path(self.build_lib))
        if self.inplace:
            self._remove_stale_modules(Path())
        super().run()

    def build_extensions(self) -> None:
        self._check_compiler()
        translated = cythonize(
            self.extensions,
            nthreads=CORES,
            shared_utility_qualified_name=RUNTIME,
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

    def _remove_stale_modules(self, root: Path) -> None:
        """A module whose source has gone would still be imported, even in place of a .py file."""
        names = {extension.name for extension in self.extensions}
        for package in PACKAGES:
            for compiled in (root / package).rglob("*.so"):
                if module_name(compiled.relative_to(root)) not in names:
                    compiled.unlink()

    def _check_compiler(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "check.c")
            source.write_text("#include <Python.h>\n")
            try:
                self.compiler.compile([str(source)], output_dir=folder)
            except (CCompilerError, ExecError, OSError) as error:
                raise PlatformError(f"{error}\n\n{NO_COMPILER}") from error


def module_name(path: Path) -> str:
    return ".".join([*path.parent.parts, path.name.partition(".")[0]])


def extension(name: str, sources: list[str]) -> Extension:
    return Extension(
        name,
        sources,
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=["-O1", "-g", *SANITIZE] if CHECKED else ["-O3", "-g0"],
        extra_link_args=SANITIZE,
    )


def extensions() -> list[Extension]:
    sources = sorted(source for package in PACKAGES for source in Path(package).rglob("*.pyx"))
    # The largest go first, so that the cores finish together.
    sources.sort(key=lambda source: -source.stat().st_size)
    return [extension(RUNTIME, []), *(extension(module_name(s), [str(s)]) for s in sources)]


if __name__ == "__main__":  # Cython's worker processes may import this file.
    setup(
        ext_modules=extensions() if COMPILE else [],
        cmdclass={"build_ext": BuildCython},
        options={"build_ext": {"parallel": CORES}},
    )
