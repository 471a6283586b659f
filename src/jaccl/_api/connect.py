"""From a `Config` to a running group: meet the ranks, make the links, start the engine."""

import contextvars
import functools
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING

from jaccl import _bootstrap, _driver, _native
from jaccl._api import lifetime
from jaccl._api.group import Group
from jaccl._api.shrink import Shrinker
from jaccl._bootstrap import Bootstrap, addresses, cross_connections, networks
from jaccl._bootstrap.directory import Directory, Roster
from jaccl._config import costs, environment
from jaccl._config.config import Config, Options
from jaccl._config.topology import MAX_WIRES, Counts, describe_cut, require_connected
from jaccl._transports import Links, cable_proof, devices, network, rdma, shared_memory, shm, tcp
from jaccl._watching import reporting

if TYPE_CHECKING:
    from jaccl._fabric import Fabric

_log = logging.getLogger("jaccl")

NETWORK_WIRE = MAX_WIRES

_TRANSPORT_CODES = {
    "rdma": _native.RDMA,
    "emulated": _native.RDMA,
    "shm": _native.SHM,
    "tcp": _native.TCP,
}


@dataclass
class Host:
    """What is provided for a rank, in place of what it would find or make itself."""

    listener: socket.socket | None = None
    fabric: "Fabric | None" = None  # If an emulated job has to make its own, that is kept here.
    profile: str = environment.DEFAULT_PROFILE  # of the fabric that is made if there is none


def connect(config: Config, options: Options, host: Host | None = None) -> Group:
    with reporting.connecting(config):
        return _connect(config, options, host or Host())


def _connect(config: Config, options: Options, host: Host) -> Group:
    with _meet(config, options, host) as (bootstrap, transport, roster, made):
        for problem, ranks in made.problems.items():
            if config.rank in ranks:
                _log.warning("%s", problem)
        return _form(bootstrap, made.config, options, host, transport, made.links, roster)


def _reconnect(
    context: contextvars.Context,
    options: Options,
    host: Host,
    transport: str,
    bootstrap: Bootstrap,
    config: Config,
    roster: Roster,
) -> Group:
    """Connect the survivors of a world, on those of `config`'s cables that still work."""

    def connect_again() -> Group:
        identity = roster.directory.identity
        made = _connect_cables(bootstrap, config, options, host, identity, all_spare=True)
        try:
            made.links.update(_link_without_cables(bootstrap, config, options, transport, roster))
            return _form(bootstrap, made.config, options, host, transport, made.links, roster)
        finally:
            _close_links(made.links)

    return context.run(connect_again)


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
        reporting.trace_folder()
        made.append(_assemble(config, options, transport, links, on_network))
        return options.costs

    with ExitStack() as stack:
        control, on_network = _connect_control(bootstrap, config, options, transport, roster, stack)
        if config.rank == 0 and on_network:
            if config.cabling.is_mixed:
                _log.warning("%s, so the network joins them", describe_cut(config.cabling))
            if gaps := network.describe_gaps(on_network):
                _log.warning("%s", gaps)
        try:
            # As a round, so that if one rank cannot start, every rank hears why.
            given_costs = bootstrap.agree(assemble)
            if _TRANSPORT_CODES[transport] == _native.RDMA:
                made[0]._world.tune(**costs.agree(given_costs, config.rank))
            _start(made[0], name, bootstrap, control)
        except BaseException as error:
            for group in made:
                group.abort(f"it failed to start: {error!r}")
                group.close()
            raise
    group = made[0]
    reconnect = functools.partial(_reconnect, _devices_context(), options, host, transport)
    group._shrinker = Shrinker(group._world, config, roster, reconnect, options)
    _log.info("connected: %s", repr(group))  # a record that is kept must not keep the group
    return group


def _uses_network(options: Options, transport: str) -> bool:
    return options.network and _TRANSPORT_CODES[transport] == _native.RDMA


def _connect_control(
    bootstrap: Bootstrap,
    config: Config,
    options: Options,
    transport: str,
    roster: Roster,
    stack: ExitStack,
) -> tuple[dict[int, socket.socket], Counts]:
    """The new control connections, and the matrix of the pairs that may send data over theirs."""
    links, met = config.cabling.links, bootstrap.local_hosts().keys()
    uses_network = _uses_network(options, transport)
    pairs, seconds = cross_connections.wanted_pairs(links), cross_connections.DIAL_SECONDS
    if transport == "tcp":  # Its links show a death themselves.
        pairs = {(low, high) for low, high in pairs if not links[low] >> high & 1}
    elif uses_network:
        pairs = set(combinations(range(config.size), 2))
        # The other ranks wait for this one meanwhile, and must not give up first.
        seconds = min(cross_connections.PATIENT_DIAL_SECONDS, options.timeout / 2)
    control = cross_connections.connect(bootstrap, roster, pairs, stack, seconds)
    roster.isolated = bool(roster.unreached) and not (control or met or transport == "tcp")
    if not uses_network:
        return control, []
    return control, network.agree_on_pairs(bootstrap, config, met | control.keys())


@contextmanager
def open_links(
    config: Config, options: Options
) -> Iterator[tuple[Bootstrap, Config, Links, list[str]]]:
    """The bootstrap, the agreed configuration and this rank's links, with no engine on them.

    Last come the problems that the ranks met with cables that they could do without. If the network
    is allowed, each pair that it joins also has a link on the wire `NETWORK_WIRE`.
    """
    with (
        _meet(config, options, Host()) as (bootstrap, transport, roster, made),
        ExitStack() as stack,
    ):
        stack.callback(roster.directory.close)
        problems = list(made.problems)
        if _uses_network(options, transport):
            _, joined = _connect_control(bootstrap, made.config, options, transport, roster, stack)
            problems += filter(None, [network.describe_gaps(joined)])
            pairs = [
                (NETWORK_WIRE, a, b) for a, b in combinations(range(config.size), 2) if joined[a][b]
            ]
            made.links.update(tcp.connect_pairs(bootstrap, pairs, options, roster))
        yield bootstrap, made.config, made.links, problems


@contextmanager
def _meet(
    config: Config, options: Options, host: Host
) -> Iterator[tuple[Bootstrap, str, Roster, rdma.Connected]]:
    """Gives the transport and the links too. The roster stays open unless the block raises."""

    def connect_cables(bootstrap: Bootstrap) -> rdma.Connected:
        agreed = _bootstrap.agree_on_config(bootstrap, config, options.network)
        # A cable may be what ended the last run, and it must not keep the job down.
        all_spare = environment.is_restart()
        made = _connect_cables(bootstrap, agreed, options, host, config.rank, all_spare)
        try:
            if bootstrap.on_probation:
                cable_proof.prove(bootstrap, made, options.timeout)
        except BaseException:
            _close_links(made.links)
            raise
        return made

    require_connected(config.cabling, options.network)
    bootstrap, made = _bootstrap.meet(config, options, host.listener, connect_cables)
    with bootstrap, ExitStack() as stack, ExitStack() as on_failure:
        stack.callback(_close_links, made.links)
        transport = config.transport or ("shm" if shared_memory.same_machine(bootstrap) else "tcp")
        near = transport in ("shm", "emulated") or config.size == 1
        locate = addresses.on_one_machine if near else addresses.agree_on_hosts(bootstrap)
        if transport == "rdma" and not near:
            on_cables = network.cable_addresses(made.links)
            ways = networks.agree_on_ways(bootstrap, locate, on_cables, options.network)
        else:
            ways = addresses.usual_ways(bootstrap, locate)
        directory = on_failure.enter_context(closing(Directory.agree(bootstrap, ways)))
        roster = Roster(directory, range(config.size))
        made.links.update(_link_without_cables(bootstrap, made.config, options, transport, roster))
        yield bootstrap, transport, roster, made
        on_failure.pop_all()


def _connect_cables(
    bootstrap: Bootstrap,
    config: Config,
    options: Options,
    host: Host,
    identity: int,
    all_spare: bool,
) -> rdma.Connected:
    """The links of the transports that have cables, and otherwise none."""
    if config.size == 1 or config.transport not in ("rdma", "emulated"):
        return rdma.Connected(config, {}, {})
    if config.devices is None:
        from jaccl._discovery import connecting  # Other jobs are spared its imports.

        release = host.fabric.darwin_release(identity) if host.fabric else None
        return connecting.connect(bootstrap, config, options, release)
    if config.transport == "emulated":
        from jaccl._transports import emulated  # Other jobs never load the emulator.

        host.fabric = host.fabric or emulated.share(bootstrap, config, options, host.profile)
        return emulated.connect(bootstrap, config, options, host.fabric, identity, all_spare)
    return rdma.connect(bootstrap, config, options, all_spare=all_spare)


def _link_without_cables(
    bootstrap: Bootstrap, config: Config, options: Options, transport: str, roster: Roster
) -> Links:
    if transport == "shm":
        return shm.connect(bootstrap, config, options)
    return tcp.connect(bootstrap, config, options, roster) if transport == "tcp" else {}


def _close_links(links: Links) -> None:
    for link in links.values():
        link.close()


def _devices_context() -> contextvars.Context:
    """A context in which any thread sees the devices that this one sees, as an emulated host."""
    context = contextvars.Context()
    context.run(devices.library.set, devices.library.get())
    context.run(_driver.host.set, _driver.host.get())
    return context


def _assemble(
    config: Config, options: Options, transport: str, links: Links, on_network: Counts
) -> Group:
    # Spinning only delays a peer that needs this core.
    oversubscribed = transport in ("shm", "emulated") and config.size > _cores()
    world = _native.World(
        config.rank,
        config.size,
        _TRANSPORT_CODES[transport],
        b"".join(map(bytes, config.cabling.cables if on_network else config.cabling.counts)),
        options.timeout,
        spin=options.spin,
        oversubscribed=oversubscribed,
        network=b"".join(map(bytes, on_network)),
    )
    for (wire, _), link in links.items():
        world.add_link(wire, link)
    group = Group(world, config, transport)
    group._join(0, range(config.size), [group._number] * config.size, config.cabling)
    return group


def _start(group: Group, name: str, bootstrap: Bootstrap, cross: dict[int, socket.socket]) -> None:
    world = group._world
    with ExitStack() as stack:
        control = {
            peer: stack.enter_context(each) for peer, each in bootstrap.take_sockets().items()
        }
        for peer, connection in (control | cross).items():
            label = f"the connection between ranks {world.rank()} and {peer}"
            link = _native.tcp_link(connection.detach(), peer, label)
            world.add_link(NETWORK_WIRE, link)
    lifetime.track(world)
    reporting.watch(world, name)
    world.start()


def _cores() -> int:
    # Not the affinity mask: a launcher may have bound each rank to a core of its own.
    return os.cpu_count() or 1
