"""Running a test's function on several ranks, quickly and with a tuning of its own."""

from unittest import mock

from jaccl import testing
from jaccl._transports import rdma_probe

PROFILES = ["26.2", "26.3", "27"]
TRANSPORTS = ["emulated", "shm", "tcp"]
# The longest payloads of a frame, as docs/protocol.md gives them.
MAX_PAYLOAD_BYTES = 130_944
MAX_TCP_PAYLOAD_BYTES = 261_632


def run(function, size=2, *, tuning=None, probe_frames=1, **options):
    """Call `jaccl.testing.run`, with a shorter check of each cable while connecting.

    The whole check fills every bulk queue pair, which would take most of a short test's time, so
    only its first `probe_frames` frames are sent.
    """
    whole = rdma_probe._frame_count

    def tuned(world):
        if tuning is not None:
            tuning.apply(world)
        return function(world)

    with mock.patch.object(rdma_probe, "_frame_count", lambda link: min(whole(link), probe_frames)):
        return testing.run(tuned, size, **options)


def check_all(calls, size, placements=("out",), **options):
    """Make each of the `Collective`s in each placement, and compare it with the model."""
    parts = [call.parts for call in calls]

    def check(world):
        for each in parts:
            for placement in placements:
                each[world.rank()].check(world, placement)
        return world.topology

    return run(check, size, **options)[0]


def devices(size, cables):
    """The matrix for {(a, b): how many cables}."""
    matrix = [[[] for _ in range(size)] for _ in range(size)]
    for (a, b), count in cables.items():
        matrix[a][b] = [f"rdma_{b}_{cable}" for cable in range(count)]
        matrix[b][a] = [f"rdma_{a}_{cable}" for cable in range(count)]
    return matrix


def frames_sent(group):
    return sum(link["frames_sent"] for link in group.stats()["links"])
