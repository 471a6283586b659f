"""Building and running the tests that are written in C.

JACCL_TEST_CC, JACCL_TEST_CFLAGS and JACCL_TEST_RUNNER make the same tests run under a sanitizer,
or on another processor.
"""

import os
import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FLAGS = [
    *("-std=c11", "-O2", "-g", "-pthread", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"),
    *("-D_GNU_SOURCE", "-D_DARWIN_C_SOURCE", f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'tests'}"),
]


def _words(variable, default=""):
    return shlex.split(os.environ.get(variable, default))


def _execute(command, timeout):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


def build(folder, *patterns, flags=()):
    """Link the files that match `patterns`, from the project's root, into a program in `folder`."""
    compiler = [*_words("JACCL_TEST_CC", os.environ.get("CC", "cc")), *FLAGS]
    compiler += [*_words("JACCL_TEST_CFLAGS"), *flags]
    objects = []
    for pattern in patterns:
        sources = sorted(ROOT.glob(pattern))
        assert sources, f"no file matches {pattern}"
        for source in sources:
            objects.append(folder / f"{len(objects)}_{source.stem}.o")
            _execute([*compiler, "-c", source, "-o", objects[-1]], timeout=300)
    program = folder / "program"
    _execute([*compiler, *objects, "-lm", "-ldl", "-o", program], timeout=300)
    return program


def run(program, *arguments, timeout=110):
    """What the program printed. It must succeed."""
    return _execute([*_words("JACCL_TEST_RUNNER"), program, *map(str, arguments)], timeout)
