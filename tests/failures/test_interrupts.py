"""Ctrl-C, `abort` and signal handlers end the call on every rank."""

import time
from signal import SIGINT, SIGTERM

import pytest

from jaccl import AbortedError, PeerLostError

WAITS = {
    "blocking": "world.recv((), 'int8', (rank + 1) % 3)",
    "async": "world.recv((), 'int8', (rank + 1) % 3, async_op=True).wait()",
}


def interrupt(rank):
    time.sleep(0.1)  # for it to reach its call
    sent_at = rank.signal(SIGINT)
    outcome = rank.outcome()
    assert type(outcome.error) is KeyboardInterrupt
    assert outcome.at - sent_at < 0.2
    return sent_at


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_in_a_call_aborts_the_others(connected, transport, side_channel, wait):
    ranks = connected(transport, side_channel=side_channel)
    ranks.start(WAITS[wait])
    messages = ranks.without(1).errors(AbortedError, [1], by=interrupt(ranks[1]) + 1)
    assert all("rank 1 was interrupted" in message for message in messages)
    ranks.run("world.close(); world = connect(); check_sum(world)")


def test_ctrl_c_that_ends_a_busy_program_aborts_the_others(connected, transport, side_channel):
    ranks = connected(transport, side_channel=side_channel)
    ranks.without(0).start("while True: check_sum(world, 300_000)")
    ranks[0].start("while True: check_sum(world, 300_000)", last=True)
    time.sleep(0.05)
    ranks.without(0).errors(AbortedError, [0], by=ranks[0].signal(SIGINT) + 1)
    assert ranks[0].exit_status() == -SIGINT


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_in_init_aborts_the_others(unconnected, transport, victim):
    ranks = unconnected(transport)
    ranks[2].run("jaccl._connect._assemble = lambda *_: signal.raise_signal(signal.SIGSTOP)")
    ranks.without(2).run("""
        assemble = jaccl._connect._assemble
        def assemble_and_tell(*arguments):
            print("assembling", file=sys.stderr, flush=True)
            return assemble(*arguments)
        jaccl._connect._assemble = assemble_and_tell
    """)
    ranks.start("connect()")
    deadline = time.monotonic() + 20
    while not all("assembling" in rank.stderr() for rank in ranks.without(2)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    ranks.without(victim, 2).errors(AbortedError, [victim], by=interrupt(ranks[victim]) + 1)


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_after_the_last_round_of_init_aborts_the_others(
    unconnected, transport, side_channel, victim
):
    ranks = unconnected(transport, side_channel=side_channel)
    ranks[victim].run("jaccl._lifetime.track = lambda world: time.sleep(30)")
    ranks.start("world = connect()")
    others = ranks.without(victim)
    others.results()
    others.start("world.barrier()")
    others.errors(AbortedError, [victim], by=interrupt(ranks[victim]) + 1)


def test_abort_from_another_thread_ends_every_call(connected, transport, side_channel):
    ranks = connected(transport, 5, topology="line", side_channel=side_channel)
    ranks.without(4).start("world.barrier()")
    ranks[4].start("""
        threading.Timer(0.05, world.abort, ["the loss is 100% NaN"]).start()
        world.recv((), "int8", 3)
    """)
    for message in ranks.errors(AbortedError, [4], by=time.monotonic() + 0.05 + 1):
        assert "rank 4 aborted the group: the loss is 100% NaN" in message


def test_what_a_signal_handler_raises_reaches_the_caller(connected, transport):
    ranks = connected(transport)
    ranks[2].run("signal.signal(signal.SIGTERM, lambda *_: {}['preempted'])")
    ranks.start(WAITS["blocking"])
    time.sleep(0.1)
    ranks.without(2).errors(AbortedError, [2], by=ranks[2].signal(SIGTERM) + 1)
    with pytest.raises(KeyError, match="preempted"):
        ranks[2].result()


def test_a_signal_handler_that_returns_leaves_the_call_alone(connected, transport):
    ranks = connected(transport, 2)
    ranks[0].run("seen = []; signal.signal(signal.SIGTERM, lambda *_: seen.append(world.stats()))")
    ranks[0].start("check_sum(world)")
    ranks[0].signal(SIGTERM)
    time.sleep(0.1)
    ranks[1].start("check_sum(world)")
    ranks.results()
    assert ranks[0].run("len(seen)") == 1


def test_a_signal_handler_can_close_the_group_of_the_call_it_interrupts(connected, transport):
    ranks = connected(transport, 2)
    ranks[1].run("signal.signal(signal.SIGTERM, lambda *_: world.close())")
    ranks.start("world.recv((), 'int8', 1 - rank)")
    time.sleep(0.1)
    ranks.without(1).errors(PeerLostError, [1], by=ranks[1].signal(SIGTERM) + 1)
    with pytest.raises(ValueError, match="closed"):
        ranks[1].result()


def test_ctrl_c_ends_a_close_that_waits(connected, transport):
    ranks = connected(transport, 2)
    ranks[0].start("world.barrier(async_op=True); world.close()")
    ranks[1].start("world.recv((), 'int8', 0)")
    ranks.without(0).errors(AbortedError, [0], by=interrupt(ranks[0]) + 1)
