"""A driver that blocks, or that breaks a queue pair, holds up no call, deadline or exit."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.meetings import PATIENCE, eventually
from support.rdma_pairs import emulated_pair

from jaccl import LinkError, PeerTimeoutError, UnavailableError, _native, testing
from jaccl._api import default
from jaccl._transports import rdma
from jaccl.testing import WORST_CASE, BlockCall, BreakQueuePair

thorough = pytest.mark.thorough


def test_calls_deadlines_and_closing_go_on_while_the_driver_blocks():
    fault = BlockCall(0)
    timed_out = threading.Event()

    def work(world):
        fabric = default.current().fabric
        eventually(lambda: fabric.fired(fault))
        assert world.all_sum(np.ones(100_000))[-1] == 2
        if world.rank() == 0:
            with pytest.raises(PeerTimeoutError):
                world.barrier(timeout=0.1)
            timed_out.set()
        assert timed_out.wait(PATIENCE)
        return "ended"

    assert testing.run(work, faults=[WORST_CASE, fault]) == ["ended"] * 2


@thorough
@pytest.mark.parametrize(
    "call", ["query_qp", "destroy_qp", "dereg_mr", "dealloc_pd", "close_device"]
)
def test_closing_gives_up_on_a_call_that_blocks(call):
    fault = BlockCall(1, call)

    def work(world):
        fabric = default.current().fabric
        eventually(lambda: call != "query_qp" or fabric.fired(fault))
        world.barrier()
        world.close()
        return eventually(lambda: fabric.fired(fault))

    assert testing.run(work, faults=[WORST_CASE, fault]) == [True] * 2


@thorough
def test_closing_during_a_long_send_asks_the_driver_no_more_than_usual():
    fault = BlockCall(0, "query_port", nth=400, seconds=0.001)  # A second takes about 40.

    def work(world):
        fabric, data = default.current().fabric, np.ones(50_000_000, np.uint8)
        if world.rank() == 0:
            world.send(data, 1, async_op=True)
        else:
            world.recv_like(data, 0)
        world.close()
        return fabric.fired(fault)

    assert testing.run(work, faults=[fault], bandwidth=5e7) == [False] * 2


@thorough
def test_an_abandoned_link_is_released_once_the_driver_answers():
    with emulated_pair(faults=[BlockCall(0, "dereg_mr", seconds=2)]) as (_, first, second):
        second.close()
        held = _native.memory_held()
        first.close()
        eventually(lambda: _native.memory_held() == held - 2)


@thorough
@pytest.mark.parametrize("call", ["get_device_list", "reg_mr", "modify_qp_rtr"])
def test_a_call_that_blocks_while_connecting_is_named_on_every_rank(call, monkeypatch):
    monkeypatch.setattr(rdma._driver, "LONGEST_SECONDS", 1.0)
    fault = BlockCall(1, call, while_connecting=True)
    for error in testing.run(lambda world: None, faults=[fault], return_exceptions=True):
        assert (type(error), error.ranks) == (UnavailableError, [1])
        assert "the RDMA driver has not answered for 1 s" in str(error)


@thorough
def test_ctrl_c_and_exit_do_not_wait_for_the_driver():
    program = """if True:
        import os, jaccl
        from jaccl import testing
        from jaccl._fabric import LIBRARY, Fabric
        from jaccl._transports import devices, shared_memory
        fault = testing.BlockCall(0, "query_port")
        fabric = Fabric.create(shared_memory.create(0), [[None, "a"], ["b", None]], faults=[fault])
        fabric.enter(0)
        devices.library.set(LIBRARY)
        def interrupt():
            while not fabric.fired(fault):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        import signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        jaccl.devices()
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE, check=False)
    assert done.returncode == -signal.SIGINT, done.stderr


def test_the_driver_is_asked_only_about_a_link_that_is_quiet():
    fault = BlockCall(1, seconds=0.001)
    with emulated_pair(faults=[fault]) as (fabric, first, second):
        for _ in range(20):
            assert first.try_send(b"news")
            assert second.try_receive() == b"news"
            second.pump()
            time.sleep(0.005)
        assert not fabric.fired(fault)
        eventually(lambda: second.pump() and fabric.fired(fault))


@thorough
@pytest.mark.parametrize("count", [1, 100_000], ids=["base", "bulk"])
def test_a_queue_pair_in_error_is_found_and_replaced_without_a_timeout(count, caplog):
    def add(world):
        return [world.all_sum(np.full(count, turn))[-1] for turn in range(20)]

    faults = [WORST_CASE, BreakQueuePair(0, 1, nth=3)]
    assert testing.run(add, faults=faults, timeout=600) == [list(range(0, 40, 2))] * 2
    assert "once the cable is rebuilt" in caplog.text


def test_a_queue_pair_in_error_is_named_as_the_cause():
    with emulated_pair(faults=[BreakQueuePair(0, 1)]) as (_, first, _):
        assert first.try_send(b"never arrives")
        with pytest.raises(LinkError, match="the driver has put a queue pair in its error state"):
            eventually(lambda: first.pump() and False)


@thorough
def test_the_bulk_queue_pair_is_kept_alive_while_only_small_calls_run():
    def serve(world):
        for _ in range(10):
            world.barrier()
            time.sleep(0.5)
        return world.all_sum(np.ones(100_000))[-1]

    quirks = testing.Quirks(die_when_idle=True, idle_seconds=4)
    assert testing.run(serve, faults=[quirks]) == [2, 2]
