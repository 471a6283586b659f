"""A program that forks ranks on request, which spares each of them importing NumPy.

A rank is an ordinary main program from then on. It runs the code that the test sends, and answers
with what came of it.
"""

import contextlib
import itertools
import os
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import jaccl

PRELUDE = "import gc, math, multiprocessing, os, signal, sys, threading, time"


def gather_through_files(folder, rank, size):
    calls = itertools.count()

    def all_gather(mine):
        call = next(calls)
        paths = [Path(folder, f"{call}-{each}") for each in range(size)]
        draft = paths[rank].with_suffix(".draft")
        draft.write_bytes(mine)
        draft.rename(paths[rank])
        deadline = time.monotonic() + 30
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline, "a rank did not reach the side channel"
            time.sleep(0.001)
        return b"".join(path.read_bytes() for path in paths)

    return all_gather


def check_sum(group, count=1000):
    """An all-reduce of data that differs by rank and element, which must be exact."""
    ramp = np.arange(count, dtype=np.int64)
    size = group.size()
    expected = size * ramp + size * (size - 1) // 2
    assert np.array_equal(group.all_sum(ramp + group.rank()), expected)


def obey(test):
    names = {"np": np, "jaccl": jaccl, "check_sum": check_sum, "gather": gather_through_files}
    exec(PRELUDE, names)
    while True:
        code, last = test.recv()
        try:
            program = compile(code, "<test>", "eval")
        except SyntaxError:
            program = compile(code, "<test>", "exec")
        test.send("started")
        if last:
            eval(program, names)
            return names
        try:
            test.send((eval(program, names), None, time.monotonic()))
        except (Exception, KeyboardInterrupt) as error:
            test.send((None, error, time.monotonic()))


def serve(control):
    """Returns only in a rank, with its connection to the test."""
    running = set()
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, 64, 2)
        if not request:
            for pid in running:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
            sys.exit()
        if not descriptors:
            pid, status = os.waitpid(int(request), os.WNOHANG)
            running.discard(pid)
            answer = os.waitstatus_to_exitcode(status) if pid else "running"
        elif answer := os.fork():
            os.setpgid(answer, answer)
            running.add(answer)
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            control.close()
            os.dup2(descriptors[1], sys.stderr.fileno())
            os.close(descriptors[1])
            return Connection(descriptors[0])
        control.sendall(str(answer).encode())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    kept_until_exit = obey(serve(socket.socket(fileno=int(sys.argv[1]))))
