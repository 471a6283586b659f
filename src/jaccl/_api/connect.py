"""From a `Config` to a running group: meet the ranks, make the links, start the engine."""

import functools
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaccl import _bootstrap, _native
from jaccl._api import lifetime
from jaccl._api.group import Group
from jaccl._api.shrink import Shrinker
from jaccl._bootstrap import Bootstrap, addresses, cross_connections
from jaccl._bootstrap.directory import Directory, Roster
from jaccl._config import costs, environment
from jaccl._config.config import Config, Options
from jaccl._transports import Links, rdma, shared_memory, shm, surviving_cables, tcp
from jaccl._watching import recording, status

if TYPE_CHECKING:
    from jaccl._discovery.connecting import Problems
    from jaccl._fabric import Fabric

_log = logging.getLogger("jaccl")

_TRANSPORT_CODES = {
    "rdma": _native.RDMA,
    "emulated": _native.RDMA,
    "shm": _native.SHM,
    "tcp": _native.TCP,
}


@dataclass(frozen=True)
class Host:
    """What is provided for a rank, in place of what it would find or make itself."""

    listener: socket.socket | None = None
    fabric: "Fabric | None" = None
    profile: str = environment.DEFAULT_PROFILE  # of the fabric that is made if there is none


def connect(config: Config, options: Options, host: Host | None = None) -> Group:
    host = host or Host()
    with _meet(config, options, host) as (bootstrap, config, transport, links, problems):
        for problem, ranks in problems.items():
            if config.rank in ranks:
                _log.warning("%s", problem)
        near = transport in ("shm", "emulated") or config.size == 1
        locate = addresses.on_one_machine if near else addresses.agree_on_hosts(bootstrap)
        directory = Directory.agree(bootstrap, locate, options.key_bytes)
        try:
            roster = Roster(directory, range(config.size))
            return _form(bootstrap, config, options, host, transport, links, roster)
        except BaseException:
            directory.close()
            raise


def _reconnect(
    options: Options,
    host: Host,
    transport: str,
    bootstrap: Bootstrap,
    config: Config,
    roster: Roster,
) -> Group:
    """Connect the survivors of a world, on those of `config`'s cables that still work."""
    if config.size > 1 and host.fabric:
        from jaccl._transports import emulated

        identity = roster.directory.identity
        config, links = emulated.reconnect(bootstrap, config, options, host.fabric, identity)
    elif config.size > 1 and transport == "rdma":
        config, links = surviving_cables.connect(bootstrap, config, options, None)
    else:
        links = _link(bootstrap, config, options, host, transport)
    with ExitStack() as stack:
        for link in links.values():
            stack.callback(link.close)
        return _form(bootstrap, config, options, host, transport, links, roster)


def _form(
    bootstrap: Bootstrap,
    config: Config,
    options: Options,
    host: Host,
    transport: str,
    links: Links,
    roster: Roster,
) -> Group:
    made: list[Group] = []
    name = roster.directory.name_world(roster.identities)

    def assemble() -> str | None:
        made.append(_assemble(config, options, transport, links))
        recording.start(made[0]._world, name)
        return options.costs

    with ExitStack() as stack:
        cabling = config.cabling.links
        control = cross_connections.connect(bootstrap, roster, cabling, transport == "tcp", stack)
        try:
            # As a round, so that if one rank cannot start, every rank hears why.
            given_costs = bootstrap.agree(assemble)
            if _TRANSPORT_CODES[transport] == _native.RDMA:
                made[0]._world.tune(**costs.agree(given_costs, config.rank))
            _start(made[0], bootstrap, control)
        except BaseException as error:
            for group in made:
                group.abort(f"it failed to start: {error!r}")
                group.close()
            raise
    group = made[0]
    reconnect = functools.partial(_reconnect, options, host, transport)
    group._shrinker = Shrinker(group._world, config, roster, reconnect, options.timeout)
    _log.info("connected: %s", repr(group))  # a record that is kept must not keep the group
    return group


@contextmanager
def open_links(
    config: Config, options: Options
) -> Iterator[tuple[Bootstrap, Config, Links, list[str]]]:
    """The bootstrap, the agreed configuration and this rank's links, with no engine on them.

    Last come the problems that the ranks met with cables that they could do without.
    """
    with _meet(config, options, Host()) as (bootstrap, config, _, links, problems):
        yield bootstrap, config, links, list(problems)


@contextmanager
def _meet(
    config: Config, options: Options, host: Host
) -> Iterator[tuple[Bootstrap, Config, str, Links, "Problems"]]:
    with ExitStack() as stack:
        bootstrap = stack.enter_context(_bootstrap.open_bootstrap(config, options, host.listener))
        config = _bootstrap.agree_on_config(bootstrap, config)
        transport = config.transport or ("shm" if shared_memory.same_machine(bootstrap) else "tcp")
        links: Links
        problems: Problems = {}
        if config.size > 1 and config.devices is None and transport in ("rdma", "emulated"):
            from jaccl._discovery import connecting  # Other jobs are spared its imports.

            release = host.fabric.darwin_release(config.rank) if host.fabric else None
            config, links, problems = connecting.connect(bootstrap, config, options, release)
        else:
            left_out: dict[rdma.Cable, str] = {}
            links = _link(bootstrap, config, options, host, transport, left_out)
            if left_out:
                config, links = surviving_cables.leave_out(config, links, left_out)
                problems = {f"{one} is left out: {why}": one.ranks for one, why in left_out.items()}
        for link in links.values():
            stack.callback(link.close)
        yield bootstrap, config, transport, links, problems


def _link(
    bootstrap: Bootstrap,
    config: Config,
    options: Options,
    host: Host,
    transport: str,
    left_out: dict[rdma.Cable, str] | None = None,
) -> Links:
    if config.size == 1:
        return {}
    if transport == "emulated":
        from jaccl._transports import emulated  # Other jobs never load the emulator.

        return emulated.connect(bootstrap, config, options, host.fabric, host.profile, left_out)
    if transport == "rdma":
        return rdma.connect(bootstrap, config, options, left_out=left_out)
    return (shm.connect if transport == "shm" else tcp.connect)(bootstrap, config, options)


def _assemble(config: Config, options: Options, transport: str, links: Links) -> Group:
    # Spinning only delays a peer that needs this core.
    oversubscribed = transport in ("shm", "emulated") and config.size > _cores()
    world = _native.World(
        config.rank,
        config.size,
        _TRANSPORT_CODES[transport],
        b"".join(map(bytes, config.cabling.counts)),
        options.timeout,
        spin=options.spin,
        oversubscribed=oversubscribed,
    )
    for (wire, _), link in links.items():
        world.add_link(wire, link)
    group = Group(world, config, transport)
    group._join(0, range(config.size), [group._number] * config.size, config.cabling)
    return group


def _start(group: Group, bootstrap: Bootstrap, cross: dict[int, socket.socket]) -> None:
    world = group._world
    with ExitStack() as stack:
        control = {
            peer: stack.enter_context(each) for peer, each in bootstrap.take_sockets().items()
        }
        for peer, connection in (control | cross).items():
            name = f"the connection between ranks {world.rank()} and {peer}"
            link = _native.tcp_link(connection.detach(), peer, name)
            world.add_control_link(link)
    lifetime.track(world)
    status.publish(world)
    world.start()


def _cores() -> int:
    # Not the affinity mask: a launcher may have bound each rank to a core of its own.
    return os.cpu_count() or 1
