"""The exceptions, and how the engine's failures become them."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The base of jaccl's errors. `ranks` lists the world ranks at fault, where they are known."""

    __module__ = "jaccl"

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = sorted(ranks)


class ConfigError(Error, ValueError):
    """The environment, a file or an option is wrong, or ranks disagree on them."""

    __module__ = "jaccl"


class UnavailableError(Error):
    """There is no RDMA library or no such device, or a port is down or has no address."""

    __module__ = "jaccl"


class AuthError(Error):
    """The ranks' keys differ, or only one side has a key."""

    __module__ = "jaccl"


class PeerTimeoutError(Error, TimeoutError):
    """A peer is late."""

    __module__ = "jaccl"


class PeerLostError(Error):
    """A peer died, or left while a call still needed it."""

    __module__ = "jaccl"


class MismatchError(Error):
    """Ranks disagree on a call's operation, dtype, element count or root."""

    __module__ = "jaccl"


class LinkError(Error):
    """A cable failed, or lost or damaged a frame."""

    __module__ = "jaccl"


class AbortedError(Error):
    """A rank called `abort()`, or was interrupted."""

    __module__ = "jaccl"


# Keyed by `enum jaccl_status` of csrc/base/failure.h.
_BY_STATUS: dict[int, type[Error]] = {
    1: UnavailableError,
    2: PeerTimeoutError,
    3: PeerLostError,
    4: MismatchError,
    5: LinkError,
    6: AbortedError,
}
_NO_MEMORY = 7
_CLOSED = 8

_REMEMBERED_DTYPES = 1024
# By the words of csrc/engine/record.c, which knows only a hash.
_dtype_names: dict[str, str] = {}


def remember_dtype(code: int, name: str) -> None:
    """Let later errors call a dtype by its name."""
    if len(_dtype_names) < _REMEMBERED_DTYPES:
        _dtype_names[f"the dtype with hash {code:08x}"] = f"the dtype {name}"


def from_failure(status: int, rank_mask: int, message: bytes) -> Exception:
    """The exception for a failure that the C code recorded."""
    text = message.decode(errors="replace")
    for words, name in _dtype_names.copy().items():
        text = text.replace(words, name)
    if status == _NO_MEMORY:
        return MemoryError(text)
    if status == _CLOSED:
        return ValueError(text)
    ranks = [rank for rank in range(rank_mask.bit_length()) if rank_mask >> rank & 1]
    return _BY_STATUS[status](text, ranks)
