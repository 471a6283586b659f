import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import ranks
from support.meetings import eventually

import jaccl
from jaccl._cli import main

SAMPLE = Path(__file__).parent / "version_1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JACCL_TRACE", str(tmp_path / "traces"))
    return tmp_path / "traces"


@pytest.fixture
def summarise(capsys):
    def run(folder, *words):
        assert main(["trace", str(folder), "--json", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def counts(summary):
    return {(row["call"], row["bytes"]): row["count"] for row in summary["calls"]}


def test_the_straggler_of_a_ring_is_the_slow_rank_and_not_its_neighbour(folder, summarise):
    def rank(world):
        for _ in range(3):
            time.sleep(0.1 if world.rank() == 3 else 0)
            world.all_sum(np.ones(100, "float32"))

    ranks.run(rank, 5, topology="ring")
    summary = summarise(folder, "-o", folder / "ranks.json")
    assert summary["straggler"] == 3
    assert counts(summary) == {("all_reduce", 400): 15}
    events = json.loads((folder / "ranks.json").read_text())["traceEvents"]
    calls = sorted(event["pid"] for event in events if event["name"] == "all_reduce")
    assert calls == sorted(3 * list(range(1, 6)))
    assert summarise(folder) == summary


def test_only_the_owner_can_read_a_trace(folder, summarise):
    ranks.run(lambda world: world.barrier(), transport="shm")
    summarise(folder, "-o", folder / "ranks.json")
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 3


def test_a_long_wait_is_not_cut_up_each_time_that_python_looks_for_signals(folder):
    def rank(world):
        time.sleep(world.rank())
        world.barrier()

    ranks.run(rank, transport="shm")
    assert 1 <= len(json.loads(min(folder.iterdir()).read_text())["waits"]) <= 8


def test_a_receive_that_was_started_early_does_not_excuse_a_slow_rank(folder, summarise):
    def rank(world):
        x = np.ones(1)
        if world.rank() == 1:
            early = world.recv_like(x, 2, async_op=True)
            time.sleep(0.3)
            world.send(x, 0)
            early.wait()
        elif world.rank() == 0:
            world.send(world.recv_like(x, 1), 2)
        else:
            world.send(world.recv_like(x, 0), 1)

    ranks.run(rank, 3, transport="shm")
    assert summarise(folder)["straggler"] == 1


@pytest.mark.thorough
def test_a_process_that_exits_at_once_on_a_failure_leaves_its_trace(folder, summarise):
    program = """
import os, jaccl
world = jaccl.init()
world.barrier()
world.abort('a "reason"')
try:
    world.barrier()
finally:
    os._exit(3)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 3
    summary = summarise(folder)
    assert counts(summary) == {("barrier", 0): 1}
    assert summary["ranks"][0]["failure"].endswith('a "reason"')


def test_a_rank_that_makes_no_call_writes_its_trace_when_the_world_fails(folder, summarise):
    def failed_traces():
        return [path for path in folder.glob("*.json") if json.loads(path.read_text())["failure"]]

    def rank(world):
        if world.rank() == 0:
            with pytest.raises(jaccl.PeerTimeoutError):
                world.barrier(timeout=0.2)
        eventually(lambda: len(failed_traces()) == 2)

    ranks.run(rank, transport="shm")
    summary = summarise(folder, "-o", folder / "merged")
    assert (summary["straggler"], counts(summary)) == (1, {("barrier", 0): 1})
    events = json.loads((folder / "merged").read_text())["traceEvents"]
    (barrier,) = [event for event in events if event["name"] == "barrier"]
    assert "rank 1" in barrier["args"]["failure"]


SERVER = """
import ctypes, os, signal, sys, jaccl
if sys.argv[1] == "handles":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
world = jaccl.init()
assert sys.argv[1] == "handles" or signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
for _ in range(5000):  # A trace of this length is saved only every 10 s.
    world.barrier()
if sys.argv[1] == "forks":
    if (child := os.fork()) == 0:
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
os.kill(os.getpid(), signal.SIGTERM)
while True:
    ctypes.PyDLL(None).pause()  # This holds the GIL.
"""


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "status"), [("forks", -signal.SIGTERM), ("handles", 7)])
def test_sigterm_leaves_the_whole_trace_and_ends_the_process_as_ever(
    folder, summarise, kind, status
):
    command = [sys.executable, "-Wignore", "-c", SERVER, kind]
    assert subprocess.run(command, timeout=60).returncode == status
    assert counts(summarise(folder)) == {("barrier", 0): 5000}
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600]


def test_the_trace_of_a_running_world_can_be_read(folder, summarise):
    with jaccl.init_with(jaccl.Config(0)) as world:
        world.barrier()
        eventually(lambda: list(folder.glob("*.json")) and counts(summarise(folder)))
        world.barrier()
    assert counts(summarise(folder)) == {("barrier", 0): 2}


def test_a_full_trace_keeps_the_latest_calls(folder):
    with jaccl.init_with(jaccl.Config(0)) as world:
        for _ in range(2**16 + 10):
            world.barrier()
    (path,) = folder.iterdir()
    trace = json.loads(path.read_text())
    assert trace["dropped"] == 10
    assert [call[5] for call in trace["calls"]] == list(range(10, 2**16 + 10))


def test_a_shrunken_world_does_not_overwrite_the_one_that_failed(folder, summarise):
    def rank(world):
        world.abort()
        with world.shrink() as new:
            new.all_sum(np.ones(1))

    ranks.run(rank, transport="shm")
    last, first = summarise(folder), summarise(folder, "--world", 1)
    assert (last["worlds"], last["missing"], counts(last)) == (2, [], {("all_reduce", 8): 2})
    assert "aborted" in first["ranks"][0]["failure"]


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(folder):
    folder.touch()
    with pytest.raises(jaccl.ConfigError, match=r"JACCL_TRACE=.* cannot be a folder"):
        jaccl.init_with(jaccl.Config(0))


def test_a_trace_that_cannot_be_written_is_a_warning(folder, caplog):
    with jaccl.init_with(jaccl.Config(0)):
        folder.rename(folder.with_name("moved"))
    assert "rank 0 could not write its trace: No such file" in caplog.text


# In the sample, rank 2 comes 30 ms late to an all-reduce. Rank 1 waits for it, and rank 0 for
# rank 1. Then rank 0 comes 10 ms late to a barrier. Rank 1's clock is 5 s ahead.
def test_version_1_is_read_and_a_wrong_clock_is_corrected(summarise, tmp_path):
    summary = summarise(SAMPLE, "-o", tmp_path / "merged.json")
    assert summary["straggler"] == 2
    assert summary["delayed_others"] == pytest.approx([0.02, 0, 0.06], abs=1e-4)
    assert counts(summary) == {("all_reduce", 4096): 3, ("barrier", 0): 3}
    events = json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
    ends = [event["ts"] + event["dur"] for event in events if event["name"] == "barrier"]
    assert ends == [52_000] * 3


def test_a_rank_without_a_file_can_be_the_straggler(folder, capsys):
    shutil.copytree(SAMPLE, folder, ignore=shutil.ignore_patterns("rank2*"))
    assert main(["trace", str(folder)]) == 0
    text = capsys.readouterr().out
    assert "Rank 2 has no trace here" in text
    assert "The straggler is rank 2." in text


def change_sample(folder, old, new):
    shutil.copytree(SAMPLE, folder)
    (path,) = folder.glob("rank0*")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "has version 2 of the trace format"),
        ('"jaccl trace"', '"other"', "is not one of jaccl's traces"),
        ("]]}", "]", "is damaged"),
        ('"rank":0', '"rank":3', "'rank' must be a whole number from 0 to 2"),
        ("4096", '"4096"', "entry 1 of 'calls' has the wrong form"),
        ("4096", "9" * 400, "entry 1 of 'calls' has the wrong form"),
        ('"dropped":0', '"dropped":0,"paths":[[0,3,0,"cable"]]', "is not to a rank below 3"),
        ('"dropped":0', '"dropped":0,"running_at_ns":"1"', "'running_at_ns' must be a whole"),
        ("[1]]", "[3]]", "is not for ranks from 0 to 2"),
    ],
)
def test_a_newer_or_damaged_file_is_named(folder, capsys, old, new, message):
    path = change_sample(folder, old, new)
    assert main(["trace", str(folder)]) == 1
    error = capsys.readouterr().err
    assert str(path) in error
    assert message in error


@pytest.mark.parametrize("old", ['"barrier"', "null"])
def test_text_from_a_file_cannot_steer_the_terminal(folder, capsys, old):
    change_sample(folder, old, '"\\u001b[2J"')
    assert main(["trace", str(folder)]) == 0
    assert "\\x1b[2J" in capsys.readouterr().out


def test_a_folder_without_traces_says_how_to_get_some(tmp_path, capsys):
    assert main(["trace", str(tmp_path)]) == 1
    assert "JACCL_TRACE" in capsys.readouterr().err
