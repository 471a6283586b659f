"""A failed link is found by at least one end, gives back its frames, and can be renewed."""

import itertools
import random
import time
from dataclasses import replace

import pytest
from support.link_pairs import Attempt, End
from support.meetings import eventually
from support.ranks import MAX_PAYLOAD_BYTES
from support.rdma_pairs import both_ends, connect_emulated, emulated_pair

from jaccl import LinkError
from jaccl._config.topology import synthetic_devices
from jaccl.testing import (
    WORST_CASE,
    BreakDirection,
    BreakQueuePair,
    Drop,
    FailCompletion,
)

NOISE = random.Random(0).randbytes(2 * MAX_PAYLOAD_BYTES)
VERSIONS = itertools.count(1)
thorough = pytest.mark.thorough


def tend(*links):
    """Does for the links what the engine's watchdog does."""
    for link in links:
        while link.try_receive() is not None:
            pass
        link.pump()


def failure(*links):
    with pytest.raises(LinkError) as caught:
        eventually(lambda: tend(*links))
    return caught.value.kind


def finish(end, own, heard):
    """The stage at which an attempt next has to stop."""
    eventually(lambda: end.renew(own, heard) in ("open", "connected", "resting"))
    return end.renew(own, heard)


def new_attempts():
    version = next(VERSIONS)
    return Attempt(version, 1), Attempt(version, 1)


def renew(*links):
    """Whether both ends can be renewed. If so, the link must carry frames again."""
    for link in links:
        End(link).recall()
    return renew_recalled(*links)


def renew_recalled(*links):
    (near, far), (own, peer) = map(End, links), new_attempts()
    if {finish(near, own, Attempt()), finish(far, peer, Attempt())} != {"open"}:
        return False
    assert (finish(near, own, peer), finish(far, peer, own)) == ("connected", "connected")
    for sender, receiver in links, links[::-1]:
        for payload in b"short", NOISE[:MAX_PAYLOAD_BYTES]:
            assert sender.try_send(payload)
            assert eventually(receiver.try_receive) == payload
    return True


def settle(sender, receiver):
    """Gives the sender every credit back."""
    assert sender.try_send(b"released")
    eventually(receiver.try_receive)
    eventually(End(receiver).pump)
    assert receiver.try_receive() is None
    assert receiver.try_send(b"carries the credits")
    eventually(sender.try_receive)


@pytest.mark.parametrize("length", [8, MAX_PAYLOAD_BYTES], ids=["base", "bulk"])
@pytest.mark.parametrize(
    ("fault", "kinds"),
    [
        (Drop(0, 1, 1), ["lost message"]),
        (BreakDirection(0, 1), ["lost message"]),
        (FailCompletion(1, 1), ["failed completion"]),
        # On a slow machine the reports can be quicker than the monitor.
        (BreakQueuePair(0, 1), ["broken queue pair", "lost message"]),
    ],
    ids=repr,
)
def test_a_fault_in_the_last_frame_is_found_and_the_link_is_renewed(fault, kinds, length):
    with emulated_pair(faults=[WORST_CASE, fault], profile="27") as (_, first, second):
        assert first.try_send(bytes(length))
        assert failure(first, second) in kinds
        assert renew(first, second)


def test_a_dead_direction_is_found_even_if_the_other_end_has_no_room_for_data():
    with emulated_pair(faults=[BreakDirection(0, 1)]) as (_, first, second):
        while second.try_send(b"fills the link"):
            pass
        assert failure(first, second) == "lost message"


def run_for(seconds, *links):
    deadline = time.monotonic() + seconds
    eventually(lambda: tend(*links) or time.monotonic() > deadline)


@thorough
def test_a_peer_that_stands_still_is_no_failure():
    with emulated_pair(faults=[WORST_CASE]) as (_, first, second):
        for runner in first, second, first:
            assert runner.try_send(bytes(MAX_PAYLOAD_BYTES))
            run_for(0.3, runner)
        run_for(0.2, first, second)
        assert first.try_send(b"still there")
        assert eventually(second.try_receive) == b"still there"


@thorough
def test_a_slow_cable_is_no_failure():
    with emulated_pair(faults=[WORST_CASE], latency=0.15) as (_, first, second):
        for _ in range(10):
            assert first.try_send(b"slow")
            run_for(0.15, first, second)


@pytest.mark.parametrize(
    ("profile", "refuses", "renewals"), [("26.3", False, 4), ("26.3", True, 0), ("27", False, 0)]
)
def test_a_replugged_device_grants_only_what_the_old_links_left(profile, refuses, renewals):
    quirks = replace(WORST_CASE, replug_refuses=refuses)
    with emulated_pair(faults=[quirks], profile=profile) as (fabric, *links):
        for turn in range(renewals + 1):
            fabric.unplug(0, 1)
            for link in links:
                assert link.try_send(b"faults")
                assert failure(link) == "port down"
                End(link).recall()
                eventually(lambda link=link: not End(link).is_plugged())
            assert not renew(*links)
            fabric.plug(0, 1)
            eventually(lambda: all(End(link).is_plugged() for link in links))
            assert renew(*links) == (turn < renewals)


def test_a_link_stays_dead_after_a_pull_that_nobody_saw_and_can_be_renewed():
    with emulated_pair(profile="27") as (fabric, first, second):
        fabric.unplug(0, 1)
        fabric.plug(0, 1)
        assert first.try_send(b"never arrives")
        assert failure(first, second) == "broken queue pair"
        assert renew(first, second)


def test_a_closed_link_leaves_room_for_a_new_one():
    with emulated_pair(faults=[WORST_CASE, Drop(0, 1, 1)], profile="27") as (fabric, *links):
        assert failure(*links) == "lost message"
        for link in links:
            link.close()
        with connect_emulated(fabric, synthetic_devices(2)) as outcomes:
            first, second = both_ends(outcomes)
            assert first.try_send(b"anew")
            assert eventually(second.try_receive) == b"anew"


@pytest.mark.parametrize("seed", range(6))
def test_every_frame_that_the_peer_has_not_released_is_recalled_in_order(seed):
    chance = random.Random(seed)
    with emulated_pair(faults=[WORST_CASE], seed=seed, profile="27") as (_, first, second):
        for _ in range(3):
            sent, released = [], 0
            settle(first, second)
            for _ in range(chance.randrange(400)):
                length = chance.choice([8, 8, 9000, 70_000, MAX_PAYLOAD_BYTES])
                if first.try_send(payload := NOISE[len(sent) :][:length]):
                    sent.append(payload)
                if chance.random() < 0.6 and second.try_receive() is not None:
                    released += 1
            recalled = End(first).recall()
            assert len(sent) - released <= len(recalled) <= len(sent)
            assert recalled == sent[len(sent) - len(recalled) :]
            assert renew(first, second)


def test_a_frame_whose_post_faulted_is_recalled_but_one_that_was_released_is_not():
    with emulated_pair(faults=[WORST_CASE]) as (fabric, first, second):
        settle(first, second)
        fabric.unplug(0, 1)
        assert first.try_send(b"faults")
        assert End(first).recall() == [b"faults"]


def test_renewing_can_start_afresh_or_end_at_any_stage():
    with emulated_pair(faults=[WORST_CASE], profile="27") as (_, first, second):
        near, far, (own, peer) = End(first), End(second), new_attempts()
        assert finish(near, own, Attempt()) == "open"
        assert finish(near, own, Attempt(own.version)) == "resting"  # Its address is no address.
        own, peer = new_attempts()
        assert finish(near, own, Attempt()) == finish(far, peer, Attempt()) == "open"
        assert near.renew(own, peer) == "connecting"
        assert (near.reserve(8), near.peek(), near.pump(True)) == (None, None, True)
        assert renew_recalled(first, second)
        assert near.renew(*new_attempts()) == "opening"
