"""Whether the system has verbs declarations of its own."""

import functools
import os
import shlex
import subprocess

from support import needs


@functools.cache
def _found():
    command = [*shlex.split(os.environ.get("CC", "cc")), "-E", "-x", "c", "-"]
    source = b"#include <infiniband/verbs.h>\n"
    done = subprocess.run(command, input=source, capture_output=True, timeout=60, check=False)
    return done.returncode == 0


def require_system_header():
    if not _found():
        needs.missing("infiniband/verbs.h is not installed (libibverbs-dev, or the macOS 26.2 SDK)")
