"""Survive a lost rank: the others reconnect, and all go on from the last checkpoint.

Something must start the lost rank again. Here the shell does, after rank 1 has killed itself:

jaccl run -n 3 -- sh -c 'python examples/recover.py --kill 1 || python examples/recover.py'
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np

import jaccl

STEPS, STEPS_A_CHECKPOINT, FATAL_STEP, ATTEMPTS = 50, 10, 25, 3
CHECKPOINT = Path("checkpoint.npz")  # only rank 0 reads and writes it


def load() -> tuple[int, np.ndarray]:
    if not CHECKPOINT.exists():
        return 0, np.zeros(4)
    with np.load(CHECKPOINT) as saved:
        return int(saved["step"]), saved["weights"]


def save(step: int, weights: np.ndarray) -> None:
    partial = CHECKPOINT.with_suffix(".partial.npz")
    np.savez(partial, step=step, weights=weights)
    partial.replace(CHECKPOINT)  # at once, so a death never leaves half a file


def train(world: jaccl.Group, victim: int | None) -> None:
    leads = world.rank() == 0
    first, weights = world.broadcast_object(load() if leads else None)
    if leads:
        print(f"starting at step {first}")
    for step in range(first, STEPS):
        if leads and step % STEPS_A_CHECKPOINT == 0:
            save(step, weights)
        if (world.rank(), step) == (victim, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        sample = np.random.default_rng([step, world.rank()]).normal([1, 2, 3, 4])
        weights -= 0.1 * world.all_reduce(weights - sample, "mean")
    if leads:
        print(f"weights: {weights.tolist()}")
        CHECKPOINT.unlink()


parser = argparse.ArgumentParser()
parser.add_argument("--kill", type=int, metavar="RANK", help="the rank that dies half way")
victim = parser.parse_args().kill

for _ in range(ATTEMPTS):
    try:
        # Leaving the block closes the failed group, so `init` connects anew.
        with jaccl.init() as world:
            train(world, victim)
        break
    except jaccl.PeerLostError as error:
        print(f"lost the ranks {error.ranks}; reconnecting")
else:
    raise SystemExit("too many ranks were lost")
