"""Running the remedies' commands on the Macs, without cutting the way by which ssh came in."""

import shlex
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from jaccl._discovery import asking
from jaccl._discovery.macs import Mac
from jaccl._discovery.survey import Change, Problem

# A rank, and the name of one of its interfaces.
_Place = tuple[int, str]

# This is mostly time for the user to type a password.
_SECONDS = 600.0
_EXIT_SECONDS = 5.0
_CAME_IN_BY_A_CHANGE = 93


def choose(macs: Sequence[Mac], problems: Sequence[Problem]) -> tuple[list[list[Change]], set[int]]:
    """Each Mac's changes, and the ranks of the Macs for which some are held back."""
    in_use = _in_use(macs)
    chosen: list[list[Change]] = [[] for _ in macs]
    held_back = set()
    for problem in problems:
        rank = problem.ranks[0]
        for change in problem.changes:
            if (rank, change.interface) in in_use:
                held_back.add(rank)
            else:
                chosen[rank].append(change)
    return chosen, held_back


def run(mac: Mac, changes: Sequence[Change]) -> str | None:
    """Run the commands in the user's terminal. Gives what went wrong, if anything did."""
    process = subprocess.Popen(asking.ssh_command(mac.name, _script(mac, changes), terminal=True))
    try:
        status = process.wait(_SECONDS)
    except subprocess.TimeoutExpired:
        return f"its commands did not end in {_SECONDS:g} s"
    finally:
        # Unlike SIGKILL, this lets ssh put the terminal right.
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
        process.wait()
    if status == _CAME_IN_BY_A_CHANGE:
        return "nothing was run, since this time ssh came in by an interface that was to change"
    return f"ssh or a command failed, with status {status}" if status else None


def _in_use(macs: Sequence[Mac]) -> set[_Place]:
    """The interfaces that ssh came in by, and all that cables and bridges join to those."""
    ports = [(rank, port) for rank, mac in enumerate(macs) for port in mac.ports]
    places = {port.uuid: (rank, port.interface or "") for rank, port in ports if port.uuid}
    joints = [
        {(rank, port.interface or ""), places[peer.uuid]}
        for rank, port in ports
        for peer in port.peers
        if peer.uuid in places
    ]
    for rank, mac in enumerate(macs):
        for name, bridge in mac.bridges().items():
            joints.append({(rank, each) for each in (name, *bridge.members)})
    in_use = {(rank, name) for rank, mac in enumerate(macs) for name in mac.entered_by()}
    while joined := [joint for joint in joints if joint & in_use and joint - in_use]:
        in_use.update(*joined)
    return in_use


def _script(mac: Mac, changes: Sequence[Change]) -> str:
    """A name such as left.local may lead to another interface each time, so this looks again."""
    names = {change.interface for change in changes}
    names.update(*(bridge.members for name, bridge in mac.bridges().items() if name in names))
    patterns = [f"*%{shlex.quote(name)}" for name in sorted(names)]
    for name in sorted(names & mac.interfaces.keys()):
        patterns += map(shlex.quote, mac.interfaces[name].hosts)
    guard = f"case $3 in {'|'.join(patterns)}) exit {_CAME_IN_BY_A_CHANGE};; esac"
    # One failure does not stop the rest: macOS may have destroyed a bridge that was just deleted.
    commands = [f"{change.command} || status=1" for change in changes]
    start = [asking.SET_PATH, "set -- $SSH_CONNECTION", guard, "status=0"]
    return "; ".join([*start, *commands, "exit $status"])
