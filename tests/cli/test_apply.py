"""`jaccl discover --apply`, on made-up Macs whose sudo only records what it is asked."""

import io
import os
import shlex
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from support.macs import cluster, install_ssh, write_script
from support.sshd import Network

from jaccl._cli import discover, main
from jaccl._discovery import applying

LINE = {(0, 1): 1, (1, 2): 1}
# It writes one word a line, and then the Mac becomes its later self if there is one.
SUDO = """cd "$(dirname "$0")"; printf '%s\\n' "$@" >> asked; [ ! -d later ] || cp later/* ."""


@pytest.fixture
def apply(monkeypatch, capfd):
    def run(macs, folder, answer):
        for mac in macs:
            write_script(folder / mac.name / "sudo", SUDO)
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        status = main(["discover", *(mac.name for mac in macs), "--apply"])
        logs = [folder / mac.name / "asked" for mac in macs]
        asked = [log.read_text().splitlines() if log.exists() else [] for log in logs]
        return status, capfd.readouterr().out, asked

    return run


def new_macs(counts):
    macs = cluster(1 + max(map(max, counts)), counts, addressed=False, spare=0)
    for mac in macs:
        mac.bridge = "UP"
    return macs


def commands_under(heading, output):
    """The words of the commands after `heading`, without sudo."""
    lines = output.partition(heading)[2].splitlines()[1:]
    end = next(at for at, line in enumerate(lines) if not line.startswith("    sudo"))
    return [word for line in lines[:end] for word in shlex.split(line)[1:]]


def come_in_at(address):
    return f"export SSH_CONNECTION='192.0.2.99 50000 {address} 22'"


@pytest.mark.parametrize("ssh", ["stand-in", pytest.param("real", marks=pytest.mark.thorough)])
def test_it_runs_what_it_showed_and_checks_the_result(ssh, apply, tmp_path, monkeypatch):
    macs = new_macs({(0, 1): 1})
    macs[1].services = [("*", "Bob's $(link)", macs[1].ports[0].interface)]
    with Network(tmp_path, macs) if ssh == "real" else nullcontext() as network:
        monkeypatch.setenv("PATH", network.path if network else install_ssh(tmp_path, macs))
        folder = tmp_path if network else tmp_path / "hosts"
        for last, mac in enumerate(macs, 1):
            mac.bridge, mac.ports[0].address = None, f"10.77.1.{last} netmask 0xfffffffc"
            mac.install(folder / mac.name / "later")
        status, output, asked = apply(macs, folder, "y\n")
    assert (status, output.count("[y/N]"), output.endswith("No problem found.\n")) == (0, 1, True)
    assert asked == [commands_under(f"To run on {mac.name}", output) for mac in macs]
    assert asked[1][-3:] == ["Bob's $(link)", "10.77.1.2", "255.255.255.252"]
    first, second = (commands_under(f"To undo this on {mac.name}", output) for mac in macs)
    assert "-removenetworkservice" in first
    assert second[:3] == ["networksetup", "-setdhcp", "Bob's $(link)"]
    assert first[-2:] == second[-2:] == ["Thunderbolt Bridge", "on"]


@pytest.mark.parametrize("answer", ["", "no\n"])
def test_only_yes_changes_anything(answer, apply, tmp_path, monkeypatch):
    macs = new_macs(LINE)
    monkeypatch.setenv("PATH", install_ssh(tmp_path, macs))
    status, output, asked = apply(macs, tmp_path / "hosts", answer)
    assert (status, asked, "Nothing was changed" in output) == (1, [[], [], []], True)


def test_nothing_changes_that_bridges_join_to_the_way_in(apply, tmp_path, monkeypatch):
    macs = new_macs(LINE)
    monkeypatch.setenv("PATH", install_ssh(tmp_path, macs))
    (tmp_path / "hosts/mac2/login").write_text(come_in_at("fe80::1%bridge0"))
    status, output, asked = apply(macs, tmp_path / "hosts", "y\n")
    assert (status, asked) == (1, [[], [], []])
    assert "Commands for mac0, mac1, mac2 are held back" in output


@pytest.mark.thorough
def test_only_the_cable_that_ssh_came_in_by_is_held_back(apply, tmp_path, monkeypatch):
    macs = cluster(3, LINE, addressed=False, spare=0)
    port = macs[0].ports[0]
    port.address, port.far.address = (f"192.0.2.{last} netmask 0xffffff00" for last in (201, 202))
    monkeypatch.setenv("PATH", install_ssh(tmp_path, macs))
    (tmp_path / "hosts/mac0/login").write_text(come_in_at("192.0.2.201"))
    # The last Mac's name leads to the ordinary network the first time, and then to its cable.
    second_time = come_in_at(f"fe80::1%{macs[2].ports[0].interface}")
    (tmp_path / "hosts/mac2/login").write_text(f'case "$*" in *sudo*) {second_time};; esac')
    monkeypatch.setattr(discover, "_look_again", discover._look)  # These Macs never change.
    status, output, asked = apply(macs, tmp_path / "hosts", "y\n")
    assert (status, asked[0], asked[2]) == (1, [], [])
    assert {word for word in asked[1] if word.startswith("jaccl ")} == {
        f"jaccl {macs[2].ports[0].far.interface}"
    }
    assert "mac2: nothing was run" in output


def test_an_ssh_that_will_not_end_is_killed(tmp_path, monkeypatch):
    stubborn = ["sh", "-c", 'trap "" TERM; echo $$ > "$0"; exec sleep 600', tmp_path / "id"]
    monkeypatch.setattr(applying.asking, "ssh_command", lambda *_, terminal: stubborn)
    monkeypatch.setattr(applying, "_SECONDS", 1)
    monkeypatch.setattr(applying, "_EXIT_SECONDS", 0.1)
    mac = SimpleNamespace(name="left", bridges=dict, interfaces={})
    assert applying.run(mac, []) == "its commands did not end in 1 s"
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "id").read_text()), 0)
