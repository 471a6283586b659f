"""A cable that fails with a way round it, or that can be rebuilt, fails no call."""

import json
import logging
import re
import threading
import time

import numpy as np
import pytest
from support import ranks
from support.meetings import eventually

from jaccl import testing
from jaccl._cli import main
from jaccl._watching import status

FAULTS = [
    testing.Unplug(0, 1, after=12),
    testing.Drop(0, 1, 6),
    testing.FailCompletion(1, 12),
    testing.BreakQueuePair(0, 1, 6),
    testing.BreakDirection(0, 1, 6),
]


def train(world):
    """The bits of sums whose rounding depends on the order of their terms."""
    x = np.random.default_rng(world.rank()).standard_normal(100_000, np.float32)
    return [world.all_sum(x[step:count]).tobytes() for step, count in enumerate([20, len(x)] * 8)]


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def paths(world, peer):
    return [link["path"] for link in world.stats()["links"] if link["peer"] == peer]


def add_until(world, condition):
    """Make sums until the condition holds on every rank."""
    ramp, size = np.arange(5000), world.size()

    def attempt():
        assert np.array_equal(world.all_sum(ramp + world.rank()), size * ramp + sum(range(size)))
        return bool(world.all_min(int(condition())))

    eventually(attempt)


def pull(world):
    """Pull the cable between ranks 0 and 1, and wait until both have gone round it."""
    if world.rank() == 0:
        testing.unplug(0, 1)
    add_until(world, lambda: world.rank() > 1 or paths(world, 1 - world.rank()) == ["relay"])


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: type(fault).__name__)
def test_results_have_the_bits_of_an_undisturbed_run(fault, caplog):
    assert ranks.run(train, 3, faults=[testing.WORST_CASE, fault]) == ranks.run(train, 3)
    assert any("goes on" in text for text in warnings(caplog))


@pytest.mark.parametrize("fault", FAULTS[1:], ids=lambda fault: type(fault).__name__)
def test_the_only_cable_is_rebuilt(fault, caplog):
    assert ranks.run(train, faults=[testing.WORST_CASE, fault], profile="27") == ranks.run(train)
    assert any("once the cable is rebuilt" in text for text in warnings(caplog))


@pytest.mark.parametrize(
    ("size", "cables", "way"), [(3, 1, "through rank 2"), (2, 2, "over another cable")]
)
def test_each_end_warns_once_of_the_cable_and_the_new_path(caplog, size, cables, way):
    def work(world):
        add_until(world, lambda: len(warnings(caplog)) >= 2)
        train(world)

    ranks.run(work, size, cables=cables, faults=[testing.Unplug(0, 1, after=4, cable=0)])
    first, second = sorted(warnings(caplog), key=lambda text: text.rpartition(". Rank ")[2])
    for rank, text in enumerate([first, second]):
        assert re.match(r"the cable between .*rdma_.* is down", text)
        assert text.endswith(f"Rank {rank} goes on, and reaches rank {1 - rank} {way}")


def test_the_status_and_the_trace_show_a_detour(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(status, "folder", lambda: tmp_path / "status")
    monkeypatch.setenv("JACCL_TRACE", str(tmp_path / "traces"))

    def relayed():
        assert main(["status", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)["ranks"]
        links = [(each["rank"], link) for each in found for link in each["links"]]
        return {(rank, link["peer"]) for rank, link in links if link["path"] == "relay"}

    def work(world):
        assert paths(world, (world.rank() + 1) % 3) == ["cable"]
        pull(world)
        if world.rank() == 0:
            eventually(lambda: relayed() == {(0, 1), (1, 0)})
            assert main(["status"]) == 0
            assert re.search(r"^ +1 +relay ", capsys.readouterr().out, re.MULTILINE)
        world.barrier()

    ranks.run(work, 3)
    assert main(["trace", str(tmp_path / "traces")]) == 0
    printed = capsys.readouterr().out
    assert "A cable between ranks 0 and 1 failed, so its data took other ranks.\n" in printed
    assert printed.count("failed") == 1


def test_a_cable_that_is_plugged_in_again_comes_back():
    def work(world):
        pull(world)
        if world.rank() == 0:
            testing.plug(0, 1)
        add_until(world, lambda: {link["path"] for link in world.stats()["links"]} == {"cable"})
        if world.rank() == 0:
            testing.unplug(0, 2)  # Rank 0 now has nothing but the cable that came back.
        return train(world)

    assert ranks.run(work, 3, profile="26.3") == ranks.run(train, 3)


def test_the_detour_stays_with_a_warning_if_the_device_grants_nothing_new(caplog):
    def work(world):
        pull(world)
        if world.rank() == 0:
            testing.plug(0, 1)
        add_until(world, lambda: any("its detour stays" in text for text in warnings(caplog)))
        return train(world), paths(world, 1)

    results, to_rank_1 = zip(*ranks.run(work, 3, profile="27"), strict=True)
    assert list(results) == ranks.run(train, 3)
    assert to_rank_1 == (["relay"], [], ["cable"])


def test_closing_delivers_round_a_cable_that_is_pulled_meanwhile():
    closing, message = threading.Event(), np.arange(1_000_000)

    def work(world):
        if world.rank() == 0:
            world.send(message, 1, async_op=True)
            closing.set()
        elif world.rank() == 1:
            assert closing.wait(30)
            assert np.array_equal(world.recv_like(message, 0), message)
            assert paths(world, 0) == ["relay"]
        else:
            # A rank that no path needs may go, so this one stays until it is needed.
            world.recv_like(0, 1)
        if world.rank() == 1:
            world.send(0, 2)
        world.close()

    ranks.run(work, 3, faults=[testing.WORST_CASE, testing.Unplug(0, 1, after=30)])


def test_a_rank_that_closes_stays_for_a_pull_that_is_found_just_afterwards():
    def attempt():
        closed_at, found_at = [], []

        def work(world):
            world.barrier()
            if world.rank() == 0:
                closed_at.append(time.monotonic())
            elif world.rank() == 1:
                eventually(lambda: bool(closed_at) and time.monotonic() > closed_at[0] + 0.08)
                testing.unplug(1, 2)
                world.send(7, 2)
                world.recv_like(0, 2)
            else:
                try:
                    world.send(world.recv_like(0, 1), 1)
                finally:
                    found_at.append(time.monotonic())
            world.close()

        errors = testing.run(work, 3, faults=[testing.WORST_CASE], return_exceptions=True)
        # It stays for 0.2 s, so an attempt that a busy machine delays for longer shows nothing.
        return errors if found_at[0] < closed_at[0] + 0.2 else None

    assert eventually(attempt) == [None] * 3


def test_a_world_with_a_detour_shrinks_to_the_cables_that_work():
    def work(world):
        pull(world)
        if world.rank() == 3:
            return None
        new = world.shrink()
        return new.topology.kind, new.all_gather_object(world.rank())

    assert ranks.run(work, 4)[:3] == [("tree", [0, 1, 2])] * 3
