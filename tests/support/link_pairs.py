"""Every kind of link, as two connected ends, and their six operations as the engine calls them."""

import contextlib
import ctypes
import functools
import os
import socket
import tempfile
from ctypes import c_bool, c_uint32, c_void_p
from pathlib import Path

from jaccl import _native
from jaccl._transports import shared_memory
from support import c_programs, rdma_pairs

HEADER_BYTES = 40
MAX_URGENT_BYTES = 2048
URGENT_FRAMES = 2
_LENGTH = slice(24, 28)
_STAGES = ("resting", "opening", "open", "connecting", "connected")


class Attempt(ctypes.Structure):
    _fields_ = (("version", c_uint32), ("stage", c_uint32), ("address", ctypes.c_uint8 * 128))


def socket_pair(host="127.0.0.1", buffer_bytes=None):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        caller = socket.socket(family)
        for each in (listener, caller) if buffer_bytes else ():
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer_bytes)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 509)  # macOS allows up to 512.
        caller.connect(listener.getsockname())
        return listener.accept()[0], caller


@contextlib.contextmanager
def closing_all(*links):
    try:
        yield links
    finally:
        for link in links:
            link.close()


def tcp_pair(**settings):
    first, second = socket_pair(**settings)
    return closing_all(
        _native.tcp_link(first.detach(), 1, "the socket"),
        _native.tcp_link(second.detach(), 0, "the socket"),
    )


def shm_pair():
    descriptor = shared_memory.create(_native.shm_pair_bytes())
    try:
        return closing_all(
            *(_native.shm_link(descriptor, 0, rank, 1 - rank, "the memory") for rank in (0, 1))
        )
    finally:
        os.close(descriptor)


# Each gives a context manager for the Links of ranks 0 and 1, which one thread then drives.
FACTORIES = {
    "shm": shm_pair,
    "tcp": tcp_pair,
    "tcp with tiny buffers": lambda: tcp_pair(buffer_bytes=16384),
}
FACTORIES |= rdma_pairs.FACTORIES

# The kinds that can tell that the other end was closed.
NOTICE_CLOSING = ["shm", "tcp", "tcp with tiny buffers"]


@functools.cache
def _library():
    compiled = c_programs.compile_file(Path(__file__).with_name("link_end.c"), ["-fPIC"])
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(str(c_programs.link(Path(folder, "end.so"), [compiled], ["-shared"])))
    library.end_reserve.restype = library.end_peek.restype = library.end_share.restype = c_void_p
    library.end_peek_expecting.restype = library.end_recall.restype = c_void_p
    library.end_is_plugged.restype = c_bool
    library.end_pump.restype = library.end_needs_pump.restype = c_bool
    return library


def make_header(length, filler=bytes(HEADER_BYTES)):
    header = bytearray(filler)
    header[_LENGTH] = length.to_bytes(4, "little")
    return bytes(header)


class End:
    """The C link inside a Link, whose own methods reach only part of the contract."""

    def __init__(self, link):
        self.link = link
        self._address = c_void_p(link.address())
        self._library = _library()

    @property
    def peer(self):
        return self._library.end_peer(self._address)

    @property
    def needs_pump(self):
        return self._library.end_needs_pump(self._address)

    def reserve(self, length, urgent=False):
        return self._library.end_reserve(self._address, length, urgent)

    def commit(self, header, payload):
        """The payload is bytes, or an address."""
        self._library.end_commit(self._address, header, ctypes.cast(payload, c_void_p))

    def peek(self):
        """The header and the payload's address, or None."""
        header = ctypes.create_string_buffer(HEADER_BYTES)
        address = self._library.end_peek(self._address, header)
        return None if address is None else (header.raw, address)

    def peek_expecting(self, header, place):
        """Like `peek`, but the payload of a frame with this header may go to the buffer `place`."""
        header = ctypes.create_string_buffer(header, HEADER_BYTES)
        address = self._library.end_peek_expecting(self._address, header, place)
        return None if address is None else (header.raw, address)

    def release(self):
        self._library.end_release(self._address)

    def recall(self):
        """The payloads of all the frames that the link takes back."""
        header, payloads = ctypes.create_string_buffer(HEADER_BYTES), []
        while (address := self._library.end_recall(self._address, header)) is not None:
            payloads.append(read_payload(header.raw, address))
        return payloads

    def renew(self, own, heard):
        """Takes the Attempt `own` further, and gives the name of its stage."""
        self._library.end_renew(self._address, ctypes.byref(own), ctypes.byref(heard))
        return _STAGES[own.stage]

    def is_plugged(self):
        return self._library.end_is_plugged(self._address)

    def pump(self, thorough=False):
        return self._library.end_pump(self._address, thorough)


def share(ends, length):
    """One room for all of `ends`, which have each reserved `length`, or None."""
    links = (c_void_p * len(ends))(*(end._address for end in ends))
    return _library().end_share(links, len(ends), length)


def read_payload(header, address):
    return ctypes.string_at(address, int.from_bytes(header[_LENGTH], "little"))
