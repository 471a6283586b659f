"""Programs that know only the system's verbs header, on the emulator."""

import os
import subprocess
import sys

import pytest
from support import c_programs
from support.verbs_header import require_system_header

from jaccl._fabric import LIBRARY

SOURCE = c_programs.ROOT / "tests/emulator/ping_pong.c"


@pytest.fixture(scope="module")
def ping_pong(tmp_path_factory):
    """Built with the emulator's sources, so that a sanitizer sees both."""
    require_system_header()
    folder = tmp_path_factory.mktemp("ping_pong")
    sources = ["csrc/base/*.c", "csrc/emulator/*.c"]
    objects = [c_programs.compile_file(SOURCE)]
    objects += [c_programs.compile_file(c) for each in sources for c in c_programs.ROOT.glob(each)]
    return c_programs.link(folder / "program", objects, ["-rdynamic"])


def launch(options, *command):
    return subprocess.run(
        [sys.executable, "-m", "jaccl._fabric", *options.split(), "--", *map(str, command)],
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )


@pytest.mark.parametrize(
    ("hosts", "options", "size", "rounds", "least_microseconds"),
    [
        ("threads", "", 4096, 2000, 0),
        ("threads", "--worst --seed 1 --profile 27", 70_000, 100, 0),
        ("processes", "--profile 26.2", 4096, 2000, 0),
        ("processes", "--bandwidth 1e8 --latency 350e-6", 100_000, 10, 1350),
    ],
)
def test_a_ping_pong_runs(ping_pong, hosts, options, size, rounds, least_microseconds):
    done = launch(options, ping_pong, hosts, size, rounds)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout) > least_microseconds * 0.99


def test_a_broken_rule_fails_the_command(ping_pong):
    done = launch("--profile 26.2", ping_pong, "processes", 4097, 1)
    assert done.returncode == 1
    assert "violation: rank 0, rdma_en2: a message of 4097 bytes" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="LD_PRELOAD is Linux's")
def test_a_program_linked_with_libibverbs_runs_by_preloading(tmp_path, monkeypatch):
    require_system_header()
    preload = f"LD_PRELOAD={os.environ.get('LD_PRELOAD', '')} {LIBRARY}"
    # Under AddressSanitizer, which otherwise insists on being loaded first.
    monkeypatch.setenv("ASAN_OPTIONS", "verify_asan_link_order=0", prepend=":")
    # Without optimisation, the header calls ibv_reg_mr_iova2.
    objects = [c_programs.compile_file(SOURCE, ["-O0"]), "-libverbs"]
    program = c_programs.link(tmp_path / "program", objects)
    done = launch("", "env", preload, program, "processes", 64, 10)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_commands_status_and_a_bad_option_are_reported():
    assert launch("", "sh", "-c", 'test -f "$JACCL_FABRIC_LIBRARY" && exit 7').returncode == 7
    refused = launch("--bandwidth 0", "true")
    assert refused.returncode == 2
    assert "bandwidth, in bytes a second, must be" in refused.stderr
