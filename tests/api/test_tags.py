"""Tags, and probing for a message."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import model, ranks
from support.meetings import eventually

import jaccl

LAST_TAG = 2**31 - 1
# Ranks 0 and 2 share a cable only on the mesh.
each_topology = pytest.mark.parametrize("topology", ["mesh", "ring", "line"])


@each_topology
def test_messages_keep_their_order_within_a_tag_and_tags_do_not_wait_for_each_other(topology):
    tags = [0, 7, LAST_TAG]
    large = model.values(np.int32, 1 << 20, 0)  # This cannot all be sent before its receive.

    def check(world):
        if world.rank() == 0:
            works = [world.send(large, 2, tag=1, async_op=True)]
            works += [
                world.send(tag + n, 2, tag=tag, async_op=True) for n in (0, 1) for tag in tags
            ]
            for work in works:
                work.wait()
        elif world.rank() == 2:
            for tag in reversed(tags):
                assert world.recv((), np.int64, 0, tag=tag) == tag
                assert jaccl.recv_like(0, 0, tag=tag) == tag + 1
            model.assert_same(world.recv_like(large, 0, tag=1), large)
        world.barrier()

    ranks.run(check, 4, topology=topology)


def test_sendrecv_and_objects_take_a_tag():
    def check(world):
        rank, peer = world.rank(), 1 - world.rank()
        world.send_object("untagged", peer)
        jaccl.send_object(("tagged", rank), peer, tag=3)
        assert world.sendrecv(rank, peer, peer, tag=4) == peer
        assert world.sendrecv(rank, rank, rank, tag=4) == rank
        assert jaccl.recv_object(peer, tag=3) == ("tagged", peer)
        assert world.recv_object(peer) == "untagged"

    ranks.run(check)


def test_a_thread_that_waits_for_an_object_holds_up_no_other_tag():
    def check(world):
        if world.rank() == 0:
            world.send_object("first", 1, tag=1)
            world.barrier()
            return world.send_object("second", 1, tag=2)
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(world.recv_object, 0, tag=2)
            while world.stats()["calls"] == 0:
                assert not second.done()
            first = world.recv_object(0, tag=1)
            world.barrier()
            return first, second.result()

    assert ranks.run(check, timeout=10)[1] == ("first", "second")


@each_topology
def test_a_probe_finds_the_sender_with_its_tag_and_receives_nothing(topology):
    def check(world):
        rank = world.rank()
        if rank > 0:
            world.send(np.full(rank - 1, rank), 0, tag=rank)
        else:
            for sender in (2, 3, 1):
                assert world.probe(tag=sender) == jaccl.probe(sender, tag=sender) == sender
                assert type(world.probe(None, tag=sender, async_op=True).wait()) is int
                received = world.recv(sender - 1, int, sender, tag=sender)
                assert received.tolist() == [sender] * (sender - 1)
        world.barrier()

    ranks.run(check, 4, topology=topology)


def test_a_probe_waits_until_there_is_a_message():
    probing = threading.Event()

    def check(world):
        if world.rank() == 1:
            assert probing.wait(30)
            return world.send_object("late", 0)
        work = world.probe(async_op=True)
        with pytest.raises(TimeoutError, match="goes on"):
            work.wait(0.02)
        probing.set()
        return world.recv_object(work.wait())

    assert ranks.run(check)[0] == "late"


def test_a_probe_starves_no_sender():
    def check(world):
        for _ in range(6 if world.rank() > 0 else 0):
            world.send(world.rank(), 0)
        world.barrier()
        if world.rank() > 0:
            return None
        for sender in (1, 2, 3):
            world.probe(sender)
        return [int(world.recv_like(0, world.probe())) for _ in range(18)]

    assert set(ranks.run(check, 4)[0][:3]) == {1, 2, 3}


def test_too_many_tags_at_once_are_refused_and_half_a_sendrecv_fails_the_world():
    large = np.zeros(1 << 23, np.uint8)  # Its send cannot end, and so keeps its tag in use.

    def check(world):
        if world.rank() == 1:
            world.barrier()
        world.send(large, 1, tag=5000, async_op=True)
        for tag in range(1, 4096):
            world.recv_like(0, 1, tag=tag, async_op=True)
        with pytest.raises(ValueError, match="at most 4096 tags"):
            world.recv_like(0, 1, tag=5000, async_op=True)
        world.recv_like(0, 1, tag=1, async_op=True)
        with pytest.raises(ValueError, match="at most 4096 tags"):
            world.sendrecv(0, 1, 1, tag=5000)

    with pytest.raises(jaccl.AbortedError, match="only half of a sendrecv"):
        ranks.run(check, transport="shm")


def test_more_than_the_allowance_gets_through_in_the_order_of_its_sends():
    message = np.ones(1 << 19)  # This is two windows, so no send finishes before its receive.
    tags = range(1, 49)
    started = threading.Event()

    def check(world):
        if world.rank() == 0:
            works = [world.send(message, 1, tag=tag, async_op=True) for tag in tags]
            while world.stats()["links"][0]["bytes_sent"] < 60 << 20:
                time.sleep(0.01)
            started.set()
            return len([work.wait() for work in works])
        assert started.wait(30)
        return sum(world.recv_like(message, 0, tag=tag, timeout=10)[-1] for tag in tags)

    assert ranks.run(check, transport="shm") == [48, 48]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_send_that_waits_for_its_turn_keeps_the_last_of_the_allowance(transport):
    small, large = np.ones(1), np.ones(1 << 18)
    # The 17th message waits for its window on the first wire, so the 18th starts on neither. The
    # younger ones would meanwhile fill the second wire's allowance.
    sends = [(small, 1)] * 17 + [(large, tag) for tag in range(1, 80)]
    started = threading.Event()

    def check(world):
        if world.rank() == 0:
            works = [world.send(x, 1, tag=tag, async_op=True) for x, tag in sends]
            eventually(lambda: world.stats()["links"][1]["bytes_sent"] > 60 << 20)
            time.sleep(0.1)
            started.set()
            return len([work.wait() for work in works])
        assert started.wait(30)
        return sum(world.recv_like(x, 0, tag=tag, timeout=10)[-1] for x, tag in sends)

    assert ranks.run(check, cables=2, transport=transport) == [len(sends)] * 2


@pytest.mark.thorough
def test_a_send_beyond_the_allowance_fails_with_an_error_that_names_it():
    sent = []

    def check(world):
        if world.rank() == 1:
            world.recv_like(0, 0, tag=LAST_TAG)
        for tag in range(1, 10_000):
            world.send(tag, 1, tag=tag, timeout=2)
            sent.append(tag)

    for error in ranks.run(check, transport="shm", return_exceptions=True):
        assert type(error) is jaccl.PeerTimeoutError
        assert "early messages with tags may take 64 MiB" in str(error)
    assert len(sent) == 8192
