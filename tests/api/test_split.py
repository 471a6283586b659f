import gc
import math
import sys

import numpy as np
import pytest
from support import ranks
from support.calls import COLLECTIVES, Collective

import jaccl
from jaccl import _native, testing


def members(group, world):
    return group.all_gather(world.rank()).tolist()


def test_ranks_are_ordered_by_key_and_then_by_rank():
    def check(world):
        rank = world.rank()
        assert members(world.split(rank % 2), world) == [[0, 2, 4], [1, 3]][rank % 2]
        assert members(world.split(-7, key=4 - rank), world) == [4, 3, 2, 1, 0]
        assert members(world.split(np.int8(1), key=rank % 2), world) == [0, 2, 4, 1, 3]
        alone = world.split(rank)
        assert (alone.rank(), alone.size(), alone.topology.kind) == (0, 1, "single")
        assert alone.neighbours == ()
        some = world.split(None if rank in (0, 3) else 2**62)
        assert some is None if rank in (0, 3) else members(some, world) == [1, 2, 4]

    ranks.run(check, 5)


@pytest.mark.parametrize("transport", ranks.TRANSPORTS)
def test_nested_and_overlapping_groups_make_every_call(transport):
    def check(world):
        rank = world.rank()
        low = world.split(0 if rank < 4 else None, key=5 - rank)
        high = world.split(0 if rank > 1 else None)
        inner = low and low.split(low.rank() // 2)
        assert not inner or members(inner, world) == [[1, 0], [3, 2]][rank // 2]
        for name in COLLECTIVES:
            for group in filter(None, [inner, high, low, world]):
                Collective(name, group.size(), 3000, root=1).check(group, "out")

    ranks.run(check, 6, transport=transport)


def test_an_arc_of_a_ring_is_a_line_and_messages_use_the_groups_own_ranks():
    def check(world):
        arc = world.split(0 if world.rank() in (3, 4, 0) else None, key=(world.rank() + 2) % 5)
        if arc is not None:
            assert (arc.topology.kind, members(arc, world)) == ("tree", [3, 4, 0])
            assert arc.neighbours == [(1,), (0, 2), (1,)][arc.rank()]
            for peer in arc.neighbours:
                assert arc.sendrecv(world.rank(), peer, peer) == [3, 4, 0][peer]

    ranks.run(check, 5, topology="ring")


def test_tensor_and_data_parallel_pairs_run_at_once_with_no_queue_pair_to_spare():
    calls = [Collective("all_reduce", 2, 700_000, salt=salt) for salt in range(4)]

    def check(world):
        row, column = divmod(world.rank(), 2)
        pairs = [(world.split(row), calls[row]), (world.split(column), calls[2 + column])]
        turn = pairs if row == column else pairs[::-1]
        for finish in [call.parts[pair.rank()].start(pair, "out", True) for pair, call in turn]:
            finish()

    busy = [testing.BusyQueuePairs(a, b, count=1) for a in range(4) for b in range(4) if a != b]
    testing.run(check, 4, profile="27", faults=busy, seed=3)


def test_a_child_inherits_the_timeout_and_closes_alone():
    def check(world):
        world.timeout = math.inf
        with world.split(0) as child:
            grandchild = child.split(0)
            assert (child.timeout, child.transport) == (math.inf, "emulated")
            child.timeout = 20
        with pytest.raises(ValueError, match="closed"):
            child.barrier()
        assert (world.all_sum(1), grandchild.all_sum(1)) == (2, 2)
        assert world.timeout == grandchild.timeout == math.inf

    ranks.run(check)


def test_a_failure_in_a_child_reaches_its_relatives():
    def check(world):
        alone, pair = world.split(world.rank()), world.split(0)
        if pair.all_sum(1) == 2 and world.rank() == 1:
            world.recv((), bool, 0)
            alone.abort("enough")
        elif world.rank() == 0:
            world.send(True, 1)
        for call in (pair.barrier, world.barrier, alone.barrier, lambda: alone.sendrecv(1, 0, 0)):
            with pytest.raises(jaccl.AbortedError, match="rank 1 aborted the group: enough"):
                call()

    ranks.run(check)


@pytest.mark.thorough
def test_ten_thousand_splits_leave_memory_flat():
    def held_after(world, splits):
        for turn in range(splits):
            child = world.split(0, key=turn * world.rank())
            child.barrier()
            if turn % 2:
                child.close()
        del child
        world.barrier()
        gc.collect()
        return np.array([_native.memory_held(), sys.getallocatedblocks()])

    def growth(world):
        before = held_after(world, 200)
        return (held_after(world, 10_000) - before).tolist()

    for allocations, python_blocks in ranks.run(growth, processes=True):
        assert allocations <= 2  # a frame may have been set aside
        assert python_blocks < 200


def test_closing_a_generator_that_holds_a_child_aborts_nothing():
    def batches(world):
        with world.split(0) as child:
            while True:
                yield child.all_sum(1)

    def check(world):
        generator = batches(world)
        assert next(generator) == 2
        generator.close()
        assert world.all_sum(1) == 2

    ranks.run(check, transport="shm")
