"""Shows that long use leaks nothing: python benchmarks/soak.py

Two processes make many checked calls, and then open and close their group many times, two times in
five after a failure. Each phase is warmed up, and then measured before and after. The exit status
is 1 if anything has grown.
"""

import argparse
import contextlib
import gc
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import jaccl
from jaccl import _native

TRANSPORTS = ("shm", "tcp", "emulated")
CALLS_IN_A_ROUND = 10
WARM_UP_SHARE = 0.1
# The allocator keeps the pages of the most frames that were ever set aside at once, which is at
# most a window of 2 MiB. Python has caches too. What the C code holds is counted exactly.
SLACK = {"resident KiB": 2048, "Python blocks": 200}

SMALL = np.arange(16, dtype=np.float32)
LARGE = np.arange(100_000, dtype=np.float32)
OUT = np.empty_like(SMALL)
WATCHED = (SMALL, LARGE, OUT, SMALL.dtype, jaccl.Group, jaccl.Work, jaccl.AbortedError)

Usage = dict[str, int]


def ask_ps(*options: str) -> list[str]:
    command = ["ps", *options, "-p", str(os.getpid())]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def resident_kib_and_threads() -> tuple[int, int]:
    if sys.platform == "darwin":
        return int(ask_ps("-o", "rss=")[0]), len(ask_ps("-M")) - 1
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index("VmRSS:") + 1]), int(words[words.index("Threads:") + 1])


def measure() -> Usage:
    # Both ranks are at rest by then, so that no frame is set aside and no thread is ending.
    jaccl.init().barrier()
    time.sleep(0.3)
    gc.collect()
    resident_kib, threads = resident_kib_and_threads()
    usage = {
        "resident KiB": resident_kib,
        "C allocations": _native.memory_held(),
        "Python blocks": sys.getallocatedblocks(),
        "descriptors": len(list(Path("/dev/fd").iterdir())),
        "threads": threads,
        "references": sum(map(sys.getrefcount, (*WATCHED, jaccl.init()))),
    }
    time.sleep(0.3)
    return usage


def require_equal(result: object, expected: object) -> None:
    if not np.array_equal(np.asarray(result), np.asarray(expected)):
        raise AssertionError(f"got {result}, not {expected}")


def make_calls(turn: int) -> None:
    world = jaccl.init()
    rank, peer, root = world.rank(), 1 - world.rank(), turn % 2
    x = LARGE if turn % 100 == 0 else SMALL
    mine = SMALL + rank * turn
    pending = world.all_sum(x, async_op=True)
    world.all_max(SMALL, async_op=True)  # dropped
    require_equal(world.all_sum(mine, out=OUT), 2 * SMALL + turn)
    require_equal(world.all_gather(mine), [*SMALL, *(SMALL + turn)])
    require_equal(world.broadcast(mine[::2], root), SMALL[::2] + root * turn)
    require_equal(world.sum_scatter(mine), (2 * SMALL + turn).reshape(2, -1)[rank])
    require_equal(world.sendrecv(mine, peer, peer), SMALL + peer * turn)
    require_equal(pending.wait(), 2 * x)
    with contextlib.suppress(ValueError):
        world.broadcast(SMALL, root=2)  # refused, and so not counted
    child = world.split(0)
    assert child is not None
    with child:
        require_equal(child.all_min(mine), SMALL)
        child.barrier()


def open_and_close(turn: int) -> None:
    with contextlib.suppress(jaccl.AbortedError, jaccl.MismatchError), jaccl.init() as world:
        odd_one = world.rank() == turn % 2
        require_equal(world.all_sum(LARGE), 2 * LARGE)
        if turn % 5 == 1 and odd_one:
            world.abort()
        world.all_sum(SMALL[1:] if turn % 5 == 2 and odd_one else SMALL)


def soak(step: Callable[[int], None], count: int, variables: dict[str, str]) -> list[Usage]:
    os.environ.update(variables)
    for turn in range(int(count * WARM_UP_SHARE)):
        step(turn)
    before = measure()
    for turn in range(count):
        step(turn)
    after = measure()
    jaccl.init().close()
    return [before, after]


def run_ranks(step: Callable[[int], None], count: int, transport: str) -> list[list[Usage]]:
    # Not with jaccl.testing.run, whose fabric would remember every cycle's objects until it ends.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"JACCL_SIZE": "2", "JACCL_COORDINATOR": address, "JACCL_TRANSPORT": transport}
    with ProcessPoolExecutor(2) as pool:
        ranks = [pool.submit(soak, step, count, job | {"JACCL_RANK": rank}) for rank in "01"]
        return [rank.result() for rank in ranks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--cycles", type=int, default=1000)
    parser.add_argument("--transport", choices=TRANSPORTS, action="append")
    options = parser.parse_args()
    phases = {
        f"{options.calls:,} calls": (make_calls, options.calls // CALLS_IN_A_ROUND),
        f"{options.cycles:,} cycles": (open_and_close, options.cycles),
    }
    grown = []
    for transport in options.transport or TRANSPORTS:
        for phase, (step, count) in phases.items():
            ranks = run_ranks(step, count, transport)
            growth = {
                name: max(after[name] - before[name] for before, after in ranks)
                for name in ranks[0][0]
            }
            cells = ", ".join(f"{name} {gain:+}" for name, gain in growth.items())
            print(f"{transport}, {phase}: {cells}", flush=True)
            grown += [name for name, gain in growth.items() if gain > SLACK.get(name, 0)]
    if grown:
        sys.exit(f"grown: {', '.join(sorted(set(grown)))}")


if __name__ == "__main__":
    main()
