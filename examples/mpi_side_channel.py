"""Meet through MPI instead of a coordinator. MPI only introduces the ranks; jaccl moves the data.

mpiexec -n 2 python examples/mpi_side_channel.py
"""

import numpy as np
from mpi4py import MPI

import jaccl


def all_gather(mine: bytes) -> bytes:
    return b"".join(MPI.COMM_WORLD.allgather(mine))


with jaccl.init(strict=True, side_channel=all_gather) as world:
    total = world.all_sum(np.arange(4) * (world.rank() + 1))
    if world.rank() == 0:
        print(f"{world.size()} ranks on {world.transport}: {total}")
