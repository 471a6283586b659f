"""From a `Config` to a running group: meet the ranks, make the links, start the engine."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from jaccl import _environment, _lifetime, _native, _rendezvous, _shared_memory, _tuning
from jaccl._config import Config, Options
from jaccl._group import Group
from jaccl._rendezvous import Channel
from jaccl._transports import Links, emulated, rdma, shm, tcp

_log = logging.getLogger("jaccl")

# Looks at the links before a waiting rank gives its core up: some microseconds' worth.
_SPINS = 200


@dataclass(frozen=True)
class Host:
    """What is provided for a rank, in place of what it would find or make itself."""

    listener: socket.socket | None = None
    fabric: "emulated.Fabric | None" = None
    profile: str = _environment.DEFAULT_PROFILE  # of the fabric that is made if there is none


def connect(config: Config, options: Options, host: Host | None = None) -> Group:
    with _meet(config, options, host or Host()) as (channel, transport, links):
        made: list[Group] = []
        try:
            # As a round, so that if one rank cannot start, every rank hears why.
            channel.agree(lambda: made.append(_assemble(config, options, transport, links)))
            _start(made[0], channel)
        except BaseException as error:
            for group in made:
                group.abort(f"it failed to start: {error!r}")
                group.close()
            raise
    _log.info("connected: %s", repr(made[0]))  # a record that is kept must not keep the group
    return made[0]


@contextmanager
def open_links(config: Config, options: Options) -> Iterator[tuple[Channel, Links]]:
    """The channel and this rank's links, by wire and peer, with no engine on them."""
    with _meet(config, options, Host()) as (channel, _, links):
        yield channel, links


@contextmanager
def _meet(config: Config, options: Options, host: Host) -> Iterator[tuple[Channel, str, Links]]:
    with ExitStack() as stack:
        channel = stack.enter_context(_rendezvous.open_channel(config, options, host.listener))
        transport = config.transport or ("shm" if _shared_memory.same_machine(channel) else "tcp")
        if config.size == 1:
            links = {}
        elif transport == "emulated":
            links = emulated.connect(channel, config, options, host.fabric, host.profile)
        else:
            module = {"rdma": rdma, "shm": shm, "tcp": tcp}[transport]
            links = module.connect(channel, config, options)
        for link in links.values():
            stack.callback(link.close)
        yield channel, transport, links


def _assemble(config: Config, options: Options, transport: str, links: Links) -> Group:
    # Spinning only delays a peer that needs this core.
    crowded = transport in ("shm", "emulated") and config.size > _cores()
    wires = config.topology.wires
    world = _native.World(
        config.rank, config.size, wires, options.timeout, 0 if crowded else _SPINS
    )
    _tuning.BY_TRANSPORT[transport].apply(world)
    for (wire, _), link in links.items():
        world.add_link(wire, link)
    group = Group(world, config, transport)
    group._join(0, range(config.size), [group._number] * config.size, config.cabling)
    group.timeout = options.timeout
    return group


def _start(group: Group, channel: Channel) -> None:
    world = group._world
    with ExitStack() as stack:
        star = {peer: stack.enter_context(each) for peer, each in channel.take_sockets().items()}
        for peer, connection in star.items():
            name = f"the connection between ranks {world.rank()} and {peer}"
            link = _native.tcp_link(connection.detach(), peer, name)
            world.add_link(group._config.topology.wires, link)
    _lifetime.track(world)
    world.start()


def _cores() -> int:
    # Not the affinity mask: a launcher may have bound each rank to a core of its own.
    return os.cpu_count() or 1
