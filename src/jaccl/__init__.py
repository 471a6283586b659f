"""Collectives between Macs over Thunderbolt 5 RDMA."""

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

__all__ = [
    "AbortedError",
    "AuthError",
    "ConfigError",
    "Error",
    "LinkError",
    "MismatchError",
    "PeerLostError",
    "PeerTimeoutError",
    "UnavailableError",
]
