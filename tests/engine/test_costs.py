"""The costs choose algorithms, chunks and cables, and never change a result."""

import time

import ml_dtypes
import numpy as np
import pytest
from support import ranks
from support.tuning import Tuning

KIB = 1024
SLOW = 10_000_000
FREE = dict.fromkeys(("hop_ns", "message_ns", "frame_ns", "copy_ns", "wake_ns"), 0)
EXTREMES = [
    FREE | {"block_ns": SLOW},
    FREE | {"block_ns": 1, "hop_ns": SLOW},
    FREE | {"block_ns": 1, "frame_ns": SLOW},
    FREE | {"block_ns": 1000, "copy_ns": 1000},
    FREE | {"block_ns": 0},
    dict.fromkeys([*FREE, "block_ns"], SLOW),
]
TREE = ranks.devices(5, {(0, 1): 2, (1, 2): 2, (1, 3): 2, (3, 4): 2})


def frames_by_link(world):
    return np.array([link["frames_sent"] for link in world.stats()["links"]])


def frames_of_one_sum(world, size):
    x = np.ones(size // 4, np.float32)
    world.all_sum(x)  # The second call of a size may count on its frames' length recurring.
    before = frames_by_link(world)
    assert (world.all_sum(x) == world.size()).all()
    return (frames_by_link(world) - before).tolist()


@pytest.mark.parametrize(
    ("size", "cabling"),
    [
        (3, {"cables": 2}),
        (4, {"topology": "ring", "cables": 2}),
        pytest.param(5, {"topology": "ring", "cables": 3}, marks=pytest.mark.thorough),
        pytest.param(5, {"devices": TREE}, marks=pytest.mark.thorough),
    ],
    ids=["mesh", "ring of 4", "ring of 5", "tree"],
)
def test_costs_change_the_traffic_and_no_bit_of_any_result(size, cabling):
    def reduce_under_each(world):
        random = np.random.default_rng(world.rank())
        lengths = (size * 2500, size * 13_001, size * 90_000)
        arrays = [random.normal(size=length).astype(ml_dtypes.bfloat16) for length in lengths]
        results, traffic = set(), set()
        for costs in [{}, *EXTREMES]:
            Tuning(costs).apply(world)
            before = frames_by_link(world)
            parts = [
                part
                for x in arrays
                for part in (world.all_sum(x), world.sum_scatter(x), world.reduce(x, root=1))
                if part is not None
            ]
            results.add(b"".join(part.tobytes() for part in parts))
            traffic.add(tuple(frames_by_link(world) - before))
        return len(results), len(traffic)

    for results, traffic in ranks.run(reduce_under_each, size, profile="26.2", **cabling):
        assert results == 1
        assert traffic >= 3


def test_a_mid_sized_call_uses_every_cable_and_a_small_one_only_the_first():
    def count(world):
        return frames_of_one_sum(world, 4 * KIB), frames_of_one_sum(world, 96 * KIB)

    for small, mid_sized in ranks.run(count, cables=3):
        assert small == [1, 0, 0]
        assert min(mid_sized) == max(mid_sized) > 0


def test_dear_frames_are_sent_whole_and_dear_copies_in_pieces():
    def count(world):
        Tuning(frame_ns=100_000).apply(world)
        whole = frames_of_one_sum(world, 64 * KIB)
        Tuning(frame_ns=0, message_ns=0).apply(world)
        return whole, frames_of_one_sum(world, 64 * KIB)

    for [whole], [pieces] in ranks.run(count):
        assert whole == 1
        assert pieces >= 4


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_chunks_fill_the_frames_of_their_transport_and_cannot_be_tuned_longer(transport):
    longest = ranks.MAX_TCP_PAYLOAD_BYTES if transport == "tcp" else ranks.MAX_PAYLOAD_BYTES

    def tune(world):
        with pytest.raises(ValueError, match="no tuning"):
            Tuning(chunk_bytes=longest + 64).apply(world)
        return Tuning().apply(world)["chunk_bytes"]

    assert ranks.run(tune, transport=transport) == [longest] * 2


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_on_several_cables_ends_although_its_caller_has_stopped_polling(async_op):
    def sum_with_a_late_peer(world):
        x = np.full(24 * KIB, world.rank() + 1, np.float32)
        for late in range(2):
            if world.rank() == late:
                time.sleep(0.03)
            result = world.all_sum(x, async_op=async_op and world.rank() == 0)
            assert ((result if isinstance(result, np.ndarray) else result.wait()) == 3).all()
        return frames_by_link(world).min()

    assert min(ranks.run(sum_with_a_late_peer, cables=3)) > 0


def test_both_halves_of_an_exchange_use_every_cable():
    def exchange(world):
        peer = 1 - world.rank()
        for _ in range(3):
            x = np.full(24 * KIB, world.rank(), np.float32)
            assert (world.sendrecv(x, peer, peer) == peer).all()
        return frames_by_link(world).min()

    assert min(ranks.run(exchange, cables=3)) >= 3
