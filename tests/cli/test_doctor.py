import contextlib
import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import c_programs
from support.macs import cluster
from support.meetings import in_thread, results
from support.rdma_pairs import emulated_links, verbs_library

from jaccl import LinkError, testing
from jaccl._cli import doctor_cable, doctor_host, main
from jaccl._config import costs
from jaccl._discovery import asking
from jaccl._fabric import LIBRARY, Fabric
from jaccl._transports import shared_memory

CABLES = [[None, ["rdma_en2", "rdma_en3"]], [["a", "b"], None]]


@pytest.fixture(autouse=True)
def this_mac(tmp_path, monkeypatch):
    """Hides the machine's own Thunderbolt ports. A test can install a made-up Mac's commands."""
    folder = tmp_path / "mac"
    monkeypatch.setattr(asking, "_local_path", lambda: str(folder))
    return folder


@pytest.fixture
def host_with(monkeypatch):
    """Puts doctor's child process on an emulated host with these faults."""
    with contextlib.ExitStack() as stack:

        def make(*troubles):
            descriptor = shared_memory.create(0)
            stack.callback(os.close, descriptor)
            stack.enter_context(Fabric.create(descriptor, CABLES, faults=troubles))
            stack.enter_context(verbs_library(LIBRARY))
            monkeypatch.setenv("JACCL_FABRIC_FD", str(descriptor))
            monkeypatch.setenv("JACCL_FABRIC_HOST", "0")
            start = functools.partial(subprocess.Popen, pass_fds=[descriptor])
            monkeypatch.setattr(subprocess, "Popen", start)

        yield make


def under_launcher(size, transport, *flags, launcher_flags=(), status=0):
    jaccl = [sys.executable, "-m", "jaccl"]
    launcher = [*jaccl, "run", "-n", str(size), "--transport", transport, *launcher_flags, "--"]
    done = subprocess.run(
        [*launcher, *jaccl, "doctor", *flags], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == status, done.stdout + done.stderr
    return [line.split(maxsplit=1)[1] for line in done.stdout.splitlines()]


def examine_both_ends(ends, patience=10):
    examine = functools.partial(doctor_cable.examine, bulk=True, patience=patience)
    return results(
        [in_thread(functools.partial(examine, end, leads=end is ends[0])) for end in ends]
    )


def test_a_healthy_host_passes(host_with, capsys):
    host_with()
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "rdma_en3  ACTIVE" in output
    assert output.endswith("No problem found.\n")


def test_a_mac_also_hears_what_discover_would_say_of_it(host_with, this_mac, capsys):
    host_with()
    mac, _ = cluster(2, {(0, 1): 1})
    mac.install(this_mac)
    assert main(["doctor"]) == 0
    mac.bridge = "UP"
    next(port for port in mac.ports if port.far).gigabits = 40
    mac.install(this_mac)
    capsys.readouterr()
    assert main(["doctor", "--json"]) == 1
    bridge, slow = json.loads(capsys.readouterr().out)["problems"]
    assert bridge.endswith("\nsudo ifconfig bridge0 destroy")
    assert "links at 40 Gb/s" in slow


def test_queue_pairs_that_are_used_up_are_found(host_with, capsys):
    host_with(testing.BusyQueuePairs(0, 1, 0, count=9), testing.BusyQueuePairs(0, 1, 1))
    assert main(["doctor", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert "Only one queue pair is free" in report["hosts"][0]["devices"][0]["hint"]
    [problem] = report["problems"]
    assert problem.startswith("rdma_en3: ibv_create_qp failed with error 16")


def test_a_library_that_hangs_is_given_up_on(tmp_path, monkeypatch, capsys):
    source = """
        #include <unistd.h>
        __attribute__((constructor)) static void hang(void) { sleep(60); }
    """
    monkeypatch.setattr(doctor_host, "DEADLINE_SECONDS", 0.5)
    with verbs_library(str(c_programs.library(tmp_path, source))):
        assert main(["doctor"]) == 1
    assert "gave no answer in 0.5 s" in capsys.readouterr().err


def test_a_child_that_crashes_is_reported(tmp_path, monkeypatch, capsys):
    crash = tmp_path / "python"
    crash.write_text("#!/bin/sh\necho last words >&2\nexit 3\n")
    crash.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crash))
    assert main(["doctor"]) == 1
    assert "crashed with status 3. last words" in capsys.readouterr().err


def test_under_a_launcher_the_report_has_both_queue_pairs_of_every_cable():
    report = json.loads("\n".join(under_launcher(3, "emulated", "--json")))
    assert (len(report["hosts"]), report["problems"]) == (3, [])
    assert [cable["ranks"] for cable in report["cables"]] == [[0, 1], [0, 2], [1, 2]]
    for cable in report["cables"]:
        assert list(cable["queue_pairs"]) == ["base", "bulk"]
    assert tuple(costs.parse(report["costs"])) == costs.NAMES


@pytest.mark.thorough
def test_a_cluster_that_cannot_connect_still_gets_its_report(tmp_path):
    device_file = tmp_path / "devices.json"
    device_file.write_text('[[null, "absent0"], ["absent1", null]]')
    lines = under_launcher(2, "rdma", "--json", launcher_flags=["--devices", device_file], status=1)
    [problem] = json.loads("\n".join(lines))["problems"]
    assert "rank 0 cannot use absent0" in problem
    assert "rank 1 cannot use absent1" in problem


@pytest.mark.thorough
def test_other_transports_get_the_same_table():
    *_, row, summary = under_launcher(2, "shm")
    assert row.startswith("rank 0 link  rank 1 link  base")
    assert row.endswith("exact")
    assert summary == "No problem found."


def test_figures_never_beat_the_cable(monkeypatch):
    monkeypatch.setattr(doctor_cable, "_ROUND_TRIPS", 5)
    monkeypatch.setattr(doctor_cable, "_STREAM_FRAMES", 32)
    with emulated_links(bandwidth=2e8, latency=0.001) as ends:
        for findings in examine_both_ends(ends):
            for queue_pair in ("base", "bulk"):
                assert findings[queue_pair]["round_trip_us"] >= 2000
                assert 0 < findings[queue_pair]["sent_bytes_per_second"] <= 2e8


@pytest.mark.parametrize("leads", [True, False])
def test_costs_are_worked_out_from_the_timings_of_two_lengths(monkeypatch, leads):
    expected = {"hop": 4000, "block": 440, "message": 275, "frame": 150, "copy": 96, "wake": 7000}
    hop, block, message, frame, copy, wake = expected.values()

    class Ideal:
        def pump(self):
            return True

        def time(self, moves, payload, patience):
            now_ns, sent = 0, []
            for move in moves:
                if move["length"] >= 0:
                    blocks = move["length"] // 4096 + 1
                    sent.append((now_ns, message + blocks * block))
                    move["tried_ns"] = now_ns
                    now_ns += frame + blocks * copy
                else:
                    stream = sent[-256:] if len(sent) >= 256 else []
                    began_ns = (stream or sent or [(now_ns,)])[0][0]
                    trip = 2 * (frame + block + message + hop + frame)
                    now_ns = began_ns + trip + sum(on_cable for _, on_cable in stream)
                    move["tried_ns"], sent = now_ns - frame, []
                move["done_ns"] = now_ns

    monkeypatch.setattr(doctor_cable._End, "check_every_size", lambda self: None)
    monkeypatch.setattr(doctor_cable, "_time_waking", lambda: wake)
    findings = doctor_cable.examine(Ideal(), leads=leads, bulk=True, patience=1)
    assert costs.parse(costs.to_text(doctor_cable.cluster_costs([findings]))) == expected


def test_timing_gives_up_on_a_silent_peer():
    with emulated_links() as (end, _), pytest.raises(LinkError, match=r"nothing moved for 0\.05 s"):
        end.time(np.full(3, -1), b"", 0.05)


def test_a_cable_that_loses_a_message_is_a_problem_at_both_ends():
    with emulated_links(faults=[testing.Drop(0, 1, 50)]) as ends:
        sender, receiver = examine_both_ends(ends, patience=0.5)
    assert "lost" in receiver["problem"]
    assert "nothing moved" in sender["problem"]


def test_a_cable_that_changes_data_is_a_problem():
    class Garbling:
        def __init__(self, link):
            self.try_receive, self.pump, self._send = link.try_receive, link.pump, link.try_send
            self.time = link.time

        def try_send(self, payload):
            return self._send(payload[::-1] if len(payload) == 8192 else payload)

    with emulated_links() as (first, second):
        _, receiver = examine_both_ends([Garbling(first), second], patience=1)
    assert receiver["problem"] == "a frame of 8192 bytes arrived with other contents"
