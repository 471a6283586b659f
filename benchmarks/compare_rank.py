"""One rank of compare.py, which starts it under mpiexec. All rivals run in these processes."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import mpi4py
import numpy as np
from measuring import Loop, interleave, loop_of, pattern, require

import jaccl

mpi4py.rc.threads = False  # MPICH is faster without its locks
from mpi4py import MPI  # noqa: E402

COMM = MPI.COMM_WORLD
RANK, SIZE = COMM.rank, COMM.size
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
MPI_TYPES = {"float32": MPI.FLOAT, "float16": MPI.FLOAT16_T, "bfloat16": MPI.BFLOAT16_T}
if MPI.get_vendor()[0] == "MPICH":
    # MPIX_BFLOAT16 of its mpi.h, which mpi4py's wheel does not know.
    MPI_TYPES["bfloat16"] = MPI.Datatype.fromhandle(0x4C00024C)

# jaccl's statement and MPI's. A broadcast is in place in both.
STATEMENTS = {
    "all-reduce": ("w.all_sum(x, out=y)", "w.Allreduce(x, y)"),
    "all-gather": ("w.all_gather(x, out=y)", "w.Allgather(x, y)"),
    "reduce-scatter": ("w.sum_scatter(x, out=y)", "w.Reduce_scatter_block(x, y)"),
    "broadcast": ("w.broadcast(z, 0, out=z)", "w.Bcast(z, 0)"),
    "all-to-all": ("w.all_to_all(x, out=y)", "w.Alltoall(x, y)"),
    "ping-pong": (
        ("w.send(x, 1); w.recv_like(y, 1, out=y)", "w.Send(x, 1); w.Recv(y, 1)"),
        ("w.recv_like(y, 0, out=y); w.send(x, 0)", "w.Recv(y, 0); w.Send(x, 0)"),
    )[RANK % 2],
    # A ping-pong of one array that both ranks receive into, so that it is new in every trip.
    "echo": (
        ("w.send(z, 1); w.recv_like(z, 1, out=z)", "w.Send(z, 1); w.Recv(z, 1)"),
        ("w.recv_like(z, 0, out=z); w.send(z, 0)", "w.Recv(z, 0); w.Send(z, 0)"),
    )[RANK % 2],
}


@dataclass
class Case:
    """One operation's arrays. The size is that of the larger."""

    operation: str
    dtype: str
    x: np.ndarray
    y: np.ndarray
    expected: np.ndarray

    @property
    def z(self) -> np.ndarray:
        return self.x if RANK == 0 else self.y


def make_case(operation: str, dtype: str, size: int) -> Case:
    count = size // np.dtype(DTYPES[dtype]).itemsize
    xs = [
        pattern(rank, count // SIZE if operation == "all-gather" else count) for rank in range(SIZE)
    ]
    results: dict[str, Callable[[], Any]] = {
        "all-reduce": lambda: sum(xs),
        "all-gather": lambda: np.concatenate(xs),
        "reduce-scatter": lambda: np.split(sum(xs), SIZE)[RANK],
        "broadcast": lambda: xs[0],
        "all-to-all": lambda: np.concatenate([np.split(x, SIZE)[RANK] for x in xs]),
        "ping-pong": lambda: xs[1 - RANK],
        "echo": lambda: xs[0],
    }
    expected = results[operation]().astype(DTYPES[dtype])
    return Case(operation, dtype, xs[RANK].astype(DTYPES[dtype]), np.empty_like(expected), expected)


def checked(name: str, case: Case, loop: Loop) -> Loop:
    case.y.fill(-1)
    loop(1)
    result = case.z if case.operation in ("broadcast", "echo") else case.y
    require(np.array_equal(result, case.expected), f"{name}'s {case.operation}")
    return loop


def jaccl_loop(world: jaccl.Group, case: Case) -> Loop:
    statement = STATEMENTS[case.operation][0]
    return checked("jaccl", case, loop_of(statement, w=world, x=case.x, y=case.y, z=case.z))


def mpi_loop(case: Case) -> Loop | None:
    # Naming the type saves mpi4py from working it out in each call.
    kind = MPI_TYPES[case.dtype]
    if kind == MPI.DATATYPE_NULL:
        return None
    x, y, z = ([array.view(np.uint8), kind] for array in (case.x, case.y, case.z))
    try:
        return checked("MPI", case, loop_of(STATEMENTS[case.operation][1], w=COMM, x=x, y=y, z=z))
    except MPI.Exception:
        return None  # it cannot add this type


def start_gloo(port: int) -> Callable[[Case], Loop]:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=RANK, world_size=SIZE)

    def gloo_loop(case: Case) -> Loop:
        tensor = torch.from_numpy(case.x.astype(np.float32)).to(getattr(torch, case.dtype))
        dist.all_reduce(tensor)
        require(np.array_equal(tensor.float(), case.expected), "Gloo's all-reduce")
        return loop_of("all_reduce(t)", all_reduce=dist.all_reduce, t=tensor.zero_())  # in place

    return gloo_loop


def start_mlx(ports: list[int]) -> Callable[[Case], Loop]:
    import mlx.core as mx

    with tempfile.TemporaryDirectory() as folder:
        hosts = Path(folder, "hosts.json")
        hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
        os.environ.update(MLX_HOSTFILE=str(hosts), MLX_RANK=str(RANK))
        ring = mx.distributed.init(strict=True, backend="ring")

    def mlx_loop(case: Case) -> Loop:
        x = mx.array(case.x.astype(np.float32)).astype(getattr(mx, case.dtype))
        total = mx.distributed.all_sum(x, group=ring).astype(mx.float32)
        require(np.array_equal(total, case.expected), "MLX's all-reduce")
        return loop_of("mx.eval(mx.distributed.all_sum(x, group=g))", mx=mx, x=x, g=ring)

    return mlx_loop


def main() -> None:
    job = json.loads(sys.argv[1])
    port, gloo_port, *mlx_ports = job["ports"]
    address = f"127.0.0.1:{port}"
    config = jaccl.Config(RANK, size=SIZE, coordinator=address, transport=job["transport"])
    rivals: dict[str, Callable[[Case], Loop | None]] = {job["name"]: mpi_loop}
    if job["frameworks"]:
        rivals = {"Gloo": start_gloo(gloo_port), "MLX ring": start_mlx(mlx_ports)}
    results = []
    with jaccl.init_with(config, jaccl.Options(timeout=300)) as world:
        for operation, dtype, size in job["cases"]:
            case = make_case(operation, dtype, size)
            loops = {name: loop for name, make in rivals.items() if (loop := make(case))}
            loops["jaccl"] = jaccl_loop(world, case)
            results.append(interleave(world, loops, job["rounds"]))
    if RANK == 0:
        Path(job["output"]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
