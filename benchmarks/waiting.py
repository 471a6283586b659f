"""What waiting costs: how late a sleeping receiver wakes, and what many waiting threads use.

python benchmarks/waiting.py [waking] [threads]
"""

import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from measuring import microseconds, require, size_text, table

import jaccl
from jaccl import testing

TRANSPORTS = ("shm", "tcp", "emulated")
# How long the receiver has waited, and how many trials that gets.
WAITS = {0.001: 31, 0.02: 21, 0.1: 15, 1.0: 3}
THREADS = 64
# The elements of a call, and the calls that each thread makes.
RUNS = ((1, 3000), (1024, 1000), (65_536, 30), (1, 30))


def latencies(world: jaccl.Group) -> list[float]:
    """The median seconds from a send to the end of its receive. Both ranks share one clock."""
    stamp = np.zeros(1)
    medians = []
    for wait, trials in WAITS.items():
        seconds = []
        for _ in range(trials):
            world.barrier()
            if world.rank() == 1:
                time.sleep(wait)
                stamp[0] = time.monotonic()
                world.send(stamp, 0)
            else:
                world.recv_like(stamp, 1, out=stamp)
            seconds.append(time.monotonic() - stamp[0])
        medians.append(statistics.median(seconds))
    return medians


def waking() -> str:
    rows = [
        [name, *map(microseconds, testing.run(latencies, transport=name, processes=True)[0])]
        for name in TRANSPORTS
    ]
    return table(["Latency in us after a wait of", *(f"{w * 1e3:g} ms" for w in WAITS)], rows)


def processor_seconds(groups: list[jaccl.Group], x: np.ndarray, calls: int) -> float:
    """What the process spends on one call, when each group has a thread of its own."""
    starts = []

    def start() -> None:
        groups[0].barrier()
        starts.append(time.process_time())

    gate = threading.Barrier(len(groups), start, timeout=60)

    def add(group: jaccl.Group) -> None:
        y = x.copy()
        gate.wait()
        for _ in range(calls // len(groups)):
            group.all_sum(x, out=y)
        require(y[-1] == group.size(), "a sum")

    with ThreadPoolExecutor(len(groups)) as pool:
        list(pool.map(add, groups))
        return (time.process_time() - starts[0]) / calls


def compare_threads(world: jaccl.Group) -> list[list[str]]:
    groups = [world.split(0) for _ in range(THREADS)]
    # Groups of one never wait, so they show what Python's own changes of thread cost.
    lone_groups = [world.split(world.rank()) for _ in range(THREADS)]
    rivals = (groups[:1], groups, lone_groups[:1], lone_groups)
    rows = []
    for length, calls in RUNS:
        x = np.ones(length)
        rounds = [
            [processor_seconds(each, x, calls * THREADS) for each in rivals] for _ in range(7)
        ]
        one, many, lone_one, lone_many = np.median(world.all_max(np.array(rounds)), axis=0)
        label = f"{size_text(x.nbytes)}, {calls:,} calls a thread"
        ratios = (f"{many / one:.1f}", f"{lone_many / lone_one:.1f}")
        rows.append([label, *map(microseconds, (one, many)), *ratios])
    return rows


def threads() -> str:
    rows = testing.run(compare_threads, transport="shm", processes=True)[0]
    heading = ["Processor us for an all-reduce of", "1 thread", f"{THREADS}", "ratio"]
    return table([*heading, "ratio on groups of one"], rows)


if __name__ == "__main__":
    reports = {report.__name__: report for report in (waking, threads)}
    for name in sys.argv[1:] or reports:
        print(reports[name](), flush=True)
