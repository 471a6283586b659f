"""Compares jaccl with Open MPI, MPICH, Gloo and MLX's TCP ring, and writes tables and a plot.

Each MPI needs an environment of its own, with mpi4py and ml_dtypes. This interpreter's must have
MPICH, PyTorch, MLX and matplotlib:

    python benchmarks/compare.py --open-mpi OTHER_ENVIRONMENT
"""

import argparse
import json
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measuring import KIB, MIB, median_ratio, microseconds, size_text, table

import jaccl

HERE = Path(__file__).resolve().parent
SIX_SIZES = (4, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
OTHERS = ("all-gather", "reduce-scatter", "broadcast", "all-to-all", "ping-pong", "echo")
OPEN_MPI = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl"
# Each peer's options for mpiexec. Gloo and MLX only need something to start them.
PEERS = {
    "Open MPI": f"{OPEN_MPI} self,sm",
    "Open MPI, no CMA": f"{OPEN_MPI} self,sm --mca smsc ^cma",
    "Open MPI, yielding": f"{OPEN_MPI} self,sm --mca mpi_yield_when_idle 1",
    "Open MPI, yielding, no CMA": f"{OPEN_MPI} self,sm --mca mpi_yield_when_idle 1 --mca smsc ^cma",
    "Open MPI, TCP": f"{OPEN_MPI} self,tcp --mca btl_tcp_if_include 127.0.0.0/8",
    "MPICH": "-bind-to core",
    "frameworks": "",
}
SHARED_MEMORY_MPIS = ("Open MPI", "Open MPI, no CMA", "MPICH")

Case = tuple[str, str, int]  # operation, dtype and bytes


@dataclass(frozen=True)
class Contest:
    title: str
    peers: tuple[str, ...]
    cases: tuple[Case, ...]
    transport: str = "shm"
    ranks: int = 2


def all_reduces(*sizes: int) -> tuple[Case, ...]:
    return tuple(("all-reduce", "float32", size) for size in sizes)


CONTESTS = {
    "shm": Contest("Shared memory", (*SHARED_MEMORY_MPIS, "frameworks"), all_reduces(*SIX_SIZES)),
    "half": Contest(
        "Shared memory, 16-bit floats",
        (*SHARED_MEMORY_MPIS, "frameworks"),
        tuple(("all-reduce", dtype, MIB) for dtype in ("float16", "bfloat16")),
    ),
    "others": Contest(
        "Shared memory, other operations",
        SHARED_MEMORY_MPIS,
        tuple((operation, "float32", size) for operation in OTHERS for size in SIX_SIZES[1:5]),
    ),
    "crowded": Contest(
        "Shared memory, 4 ranks",
        ("Open MPI, yielding", "Open MPI, yielding, no CMA"),
        all_reduces(4 * KIB, MIB),
        ranks=4,
    ),
    "tcp": Contest("TCP", ("Open MPI, TCP", "frameworks"), all_reduces(*SIX_SIZES), "tcp"),
}


@dataclass(frozen=True)
class Result:
    """The medians of one peer and of jaccl beside it, and the first over the second."""

    theirs: float
    ours: float
    ratio: float


Results = dict[Case, dict[str, Result]]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def launch(contest: Contest, peer: str, arguments: argparse.Namespace) -> list[dict]:
    """Each case's times, by rival."""
    programs = Path(arguments.open_mpi if peer.startswith("Open MPI") else sys.prefix, "bin")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "times.json")
        job = {
            "name": peer,
            "frameworks": peer == "frameworks",
            "transport": contest.transport,
            "cases": contest.cases,
            "rounds": arguments.rounds,
            "ports": free_ports(2 + contest.ranks),
            "output": str(output),
        }
        command = [programs / "mpiexec", *shlex.split(PEERS[peer]), "-n", str(contest.ranks)]
        command += [programs / "python", HERE / "compare_rank.py", json.dumps(job)]
        package = Path(jaccl.__file__).parents[1]
        variables = os.environ | {"PYTHONPATH": str(package), "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(command, env=variables, check=True, timeout=1800)
        return json.loads(output.read_text())


def hold(contest: Contest, arguments: argparse.Namespace) -> Results:
    """Pools the rounds of several launches, since each places its ranks and pages differently."""
    peers = [peer for peer in contest.peers if peer != "frameworks" or not arguments.mpi_only]
    theirs: dict[tuple[Case, str], list[float]] = defaultdict(list)
    ours: dict[tuple[Case, str], list[float]] = defaultdict(list)
    for peer in peers * arguments.launches:
        for case, times in zip(contest.cases, launch(contest, peer, arguments), strict=True):
            beside = times.pop("jaccl")
            for name, rounds in times.items():
                theirs[case, name] += rounds
                ours[case, name] += beside
    results: Results = {case: {} for case in contest.cases}
    for (case, name), rounds in theirs.items():
        medians = statistics.median(rounds), statistics.median(ours[case, name])
        results[case][name] = Result(*medians, median_ratio(rounds, ours[case, name]))
    return results


def closest(rivals: dict[str, Result]) -> str:
    return min(rivals, key=lambda name: rivals[name].ratio)


def report(contest: Contest, results: Results) -> str:
    names = list(dict.fromkeys(name for rivals in results.values() for name in rivals))
    rows = []
    for (operation, dtype, size), rivals in results.items():
        label = f"{operation}, {size_text(size)}" + ("" if dtype == "float32" else f" of {dtype}")
        # Only times from the same launches can be compared, since the cores move between them.
        best = closest(rivals)
        theirs = {name: microseconds(result.theirs) for name, result in rivals.items()}
        theirs[best] = f"*{theirs[best]}*"
        cells = [microseconds(rivals[best].ours), *(theirs.get(name, "-") for name in names)]
        rows.append([label, *cells, f"**{rivals[best].ratio:.2f}x**"])
    return table([f"{contest.title} (µs)", "jaccl", *names, "lead"], rows)


def report_floor() -> str:
    csrc = HERE.parent / "csrc"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "floor")
        command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-pthread", f"-I{csrc}"]
        command += ["-D_GNU_SOURCE", "-D_DARWIN_C_SOURCE"]
        command += [HERE / "floor.c", csrc / "base/platform.c", "-o", program]
        subprocess.run(command, check=True, timeout=120)
        exchange = float(subprocess.check_output([program], timeout=120))
    copies = []
    for size in SIX_SIZES[1:]:
        source, target = (memoryview(np.ones(size, np.uint8)) for _ in range(2))
        timer = timeit.Timer("target[:] = source", globals={"source": source, "target": target})
        calls = max(1, 16 * MIB // size)
        copies.append(statistics.median(timer.repeat(11, calls)) / calls)
    heading = ["Floor (µs)", "cache-line exchange"]
    heading += [f"memcpy, {size_text(size)}" for size in SIX_SIZES[1:]]
    return table(heading, [["", *map(microseconds, [exchange, *copies])]])


def plot(panels: dict[str, Results], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(1, len(panels), figsize=(10, 3.8), sharey=True, squeeze=False)
    colours: dict[str, str] = defaultdict(lambda: f"C{len(colours)}")
    for axis, (title, results) in zip(axes[0], panels.items(), strict=True):
        labels = [size_text(size) for _, _, size in results]
        for name in next(iter(results.values())):
            ratios = [rivals[name].ratio for rivals in results.values()]
            axis.plot(labels, ratios, marker="o", label=name, color=colours[name])
        axis.axhline(1, color="black", linewidth=2, label="jaccl")
        axis.set(title=f"{title}: float32 all-reduce, 2 ranks", yscale="log")
        axis.yaxis.set_major_formatter("{x:g}x")
        axis.grid(alpha=0.3, which="both", axis="y")
        axis.legend(fontsize="small")
    axes[0][0].set_ylabel("time, relative to jaccl's")
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--open-mpi", required=True, help="the environment that has Open MPI")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--mpi-only", action="store_true", help="leave Gloo and MLX out")
    parser.add_argument("--launches", type=int, default=5, help="for each peer")
    parser.add_argument("--rounds", type=int, default=15, help="in each launch")
    parser.add_argument("--output", type=Path, default=Path("build"), help="a folder")
    arguments = parser.parse_args()

    tables = []
    panels = {}
    for name in arguments.only:
        results = hold(CONTESTS[name], arguments)
        tables.append(report(CONTESTS[name], results))
        print(tables[-1], flush=True)
        if name in ("shm", "tcp"):
            panels[CONTESTS[name].title] = results
    tables.append(report_floor())
    print(tables[-1])
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "comparison.md").write_text("\n".join(tables), encoding="utf-8")
    if panels:
        plot(panels, arguments.output / "comparison.svg")


if __name__ == "__main__":
    main()
