import os
import subprocess
import sys

import pytest
from support import model
from support.c_programs import ROOT

from jaccl import _native
from simulation import runner


def seeds(count):
    """`make test` runs the first third."""
    later = range(count // 3, count)
    return [*range(later.start), *(pytest.param(n, marks=pytest.mark.thorough) for n in later)]


@pytest.mark.parametrize("seed", seeds(50))
def test_a_random_program_gives_what_numpy_gives(seed):
    assert runner.run("programs", seed) == ("healthy", "exact")


@pytest.mark.parametrize("seed", seeds(60))
def test_a_fault_gives_the_exact_result_or_the_right_error(seed):
    runner.run("faults", seed)


def test_a_wrong_result_is_caught_with_the_command_that_replays_it(monkeypatch):
    right = model.reduce
    monkeypatch.setattr(model, "reduce", lambda op, arrays: right(op, arrays[1:] or arrays))
    with pytest.raises(AssertionError, match=r"(?s)is wrong in.*-m simulation programs 1$"):
        runner.run("programs", 1)


def test_a_leak_is_caught(monkeypatch):
    kept = []
    monkeypatch.setattr(
        runner, "_judge", lambda *_: kept.append(_native.World(0, 1, _native.SHM, bytes(1), 1.0))
    )
    monkeypatch.setattr(runner, "RELEASE_SECONDS", 0.1)
    with pytest.raises(AssertionError, match=r"a leak: .* became \{'allocations'"):
        runner.run("programs", 1)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["programs", "faults"])
def test_the_command_runs_a_range_of_seeds(mode):
    command = [sys.executable, "-m", "simulation", mode, "100:200", "--workers", "4"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "100 of 100 seeds passed" in done.stdout
