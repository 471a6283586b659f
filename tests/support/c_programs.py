"""Building and running the tests that are written in C.

JACCL_TEST_CC, JACCL_TEST_CFLAGS and JACCL_TEST_RUNNER make the same tests run under a sanitizer,
or on another processor.
"""

import fcntl
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OBJECTS = ROOT / "build" / "test-objects"
FLAGS = [
    *("-std=c11", "-O2", "-g1", "-pthread", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"),
    *("-D_GNU_SOURCE", "-D_DARWIN_C_SOURCE", f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'tests'}"),
]
# These marks leave a test out of `make test`, but not out of a run with another compiler.
THOROUGH_BY_DEFAULT = [] if "JACCL_TEST_CC" in os.environ else [pytest.mark.thorough]


def _words(variable, default=""):
    return shlex.split(os.environ.get(variable, default))


def _execute(command, timeout):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


def _compiler(flags):
    compiler = _words("JACCL_TEST_CC", os.environ.get("CC", "cc"))
    return [*compiler, *FLAGS, *_words("JACCL_TEST_CFLAGS"), *flags]


def compile_file(source, flags=()):
    """The object file, which all tests and workers share: the kernels take seconds to compile."""
    compiler = _compiler(flags)
    text = _execute([*compiler, "-E", source], timeout=300)
    digest = hashlib.sha256(f"{compiler}{text}".encode()).hexdigest()
    compiled = OBJECTS / f"{source.stem}-{digest[:16]}.o"
    OBJECTS.mkdir(parents=True, exist_ok=True)
    with compiled.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not compiled.exists():
            partial = compiled.with_suffix(".partial")
            _execute([*compiler, "-c", source, "-o", partial], timeout=300)
            partial.rename(compiled)
    return compiled


def build(folder, *patterns, flags=()):
    """Link the files that match `patterns`, from the project's root, into a program in `folder`."""
    objects = []
    for pattern in patterns:
        sources = sorted(ROOT.glob(pattern))
        assert sources, f"no file matches {pattern}"
        objects += [compile_file(source, flags) for source in sources]
    return link(folder / "program", objects, flags)


def link(output, objects, flags=()):
    _execute([*_compiler(flags), *objects, "-lm", "-ldl", "-o", output], timeout=300)
    return output


def run(program, *arguments, timeout=110):
    """What the program printed. It must succeed."""
    return _execute([*_words("JACCL_TEST_RUNNER"), program, *map(str, arguments)], timeout)


def library(folder, source):
    """A shared library made from this text."""
    path = folder / "library.c"
    path.write_text(source)
    return link(folder / "library.so", [path], ["-shared", "-fPIC"])
