"""Collectives between Macs over Thunderbolt 5 RDMA."""

from jaccl._config import Config, Options
from jaccl._device_file import parse_devices
from jaccl._devices import PortState, RdmaDevice, devices, is_available
from jaccl._errors import (
    AbortedError,
    AuthError,
    ConfigError,
    Error,
    LinkError,
    MismatchError,
    PeerLostError,
    PeerTimeoutError,
    UnavailableError,
)
from jaccl._topology import Topology

__all__ = [
    "AbortedError",
    "AuthError",
    "Config",
    "ConfigError",
    "Error",
    "LinkError",
    "MismatchError",
    "Options",
    "PeerLostError",
    "PeerTimeoutError",
    "PortState",
    "RdmaDevice",
    "Topology",
    "UnavailableError",
    "devices",
    "is_available",
    "parse_devices",
]
