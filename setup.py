"""Builds the extension and the emulator. Everything else is in pyproject.toml."""

from pathlib import Path

import numpy as np
from setuptools import Extension, setup

FLAGS = [
    "-std=c11",
    "-O3",
    "-pthread",
    "-fvisibility=hidden",
    # A fused multiply-add would give other bits on the processors that have one.
    "-ffp-contract=off",
    "-Wall",
    "-Wextra",
]
# Strict C11 hides POSIX; each system has its own switch to show it.
FEATURES = [("_GNU_SOURCE", "1"), ("_DARWIN_C_SOURCE", "1")]


def files(pattern: str, *folders: str) -> list[str]:
    return sorted(str(path) for folder in folders for path in Path("csrc", folder).rglob(pattern))


def library(name: str, *folders: str) -> Extension:
    return Extension(
        name,
        sources=files("*.c", *folders),
        depends=files("*.h", "."),
        include_dirs=["csrc", np.get_include()],
        define_macros=FEATURES,
        extra_compile_args=FLAGS,
        extra_link_args=["-pthread"],
        py_limited_api=True,
    )


setup(
    ext_modules=[
        library("jaccl._native", "base", "engine", "links", "python"),
        # Not a Python module: a verbs library, which is loaded as the system's would be.
        library("jaccl.libjaccl_emulator", "base", "emulator"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
