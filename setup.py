"""Compile every .pyx file. pyproject.toml cannot name NumPy's headers or per-build flags."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# AIONET_CHECKED=1 turns bounds checks and AddressSanitizer on.
CHECKED = os.environ.get("AIONET_CHECKED") == "1"
SANITIZE = ["-fsanitize=address", "-fno-omit-frame-pointer"] if CHECKED else []

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include(), str(source.parent)],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=["-O1", "-g", *SANITIZE] if CHECKED else ["-O3", "-g0"],
        extra_link_args=SANITIZE,
    )
    for package in ("aionet", "rbcore", "training")
    for source in sorted(Path(package).rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        nthreads=os.cpu_count() or 1,
        build_dir="build/cython-checked" if CHECKED else "build/cython",
        compiler_directives={
            "language_level": 3,
            "boundscheck": CHECKED,
            "initializedcheck": CHECKED,
            "wraparound": False,
            "cdivision": True,
        },
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
