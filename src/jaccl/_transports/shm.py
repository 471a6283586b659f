"""Links between the ranks of one machine, each in its own part of one shared file."""

import os

from jaccl import _native, _shared_memory
from jaccl._config import Config, Options
from jaccl._rendezvous import Channel
from jaccl._transports import Links, collect_links, linked_pairs


def connect(channel: Channel, config: Config, options: Options) -> Links:
    pairs = linked_pairs(config)
    if not pairs:
        return {}
    pair_bytes = _native.shm_pair_bytes()

    def map_links() -> None:
        for index, (wire, low, high) in enumerate(pairs):
            if config.rank in (low, high):
                peer = high if config.rank == low else low
                name = f"the shared memory between ranks {low} and {high}"
                links[wire, peer] = _native.shm_link(
                    descriptor, index * pair_bytes, config.rank, peer, name
                )

    descriptor = _shared_memory.share(
        channel, options, lambda: _shared_memory.create(len(pairs) * pair_bytes)
    )
    try:
        with collect_links() as links:
            channel.agree(map_links)
            return links
    finally:
        os.close(descriptor)
