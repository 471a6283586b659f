"""The RDMA links, on an emulated fabric that the ranks of one machine share."""

import os

from jaccl import _shared_memory
from jaccl._config import Config, Options
from jaccl._fabric import LIBRARY, Fabric
from jaccl._rendezvous import Channel
from jaccl._transports import Links, rdma

__all__ = ["Fabric", "connect"]


def connect(
    channel: Channel, config: Config, options: Options, fabric: Fabric | None, profile: str
) -> Links:
    """This rank's links. Without a `fabric`, rank 0 makes one that is cabled as `config` says."""
    if fabric is not None:
        release = fabric.darwin_release(config.rank)
        return rdma.connect(channel, config, options, library=LIBRARY, darwin_release=release)

    descriptor = _shared_memory.share(channel, options, lambda: _create(config, profile))
    try:
        fabric = Fabric.attach(descriptor)
    finally:
        os.close(descriptor)
    with fabric:
        fabric.keep_for_devices()
        fabric.enter(config.rank)
        try:
            return connect(channel, config, options, fabric, profile)
        finally:
            fabric.leave()


def _create(config: Config, profile: str) -> int:
    descriptor = _shared_memory.create(0)
    try:
        Fabric.create(descriptor, config.devices or (), profile=profile).close()
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
