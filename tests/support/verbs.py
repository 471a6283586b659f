"""Verbs from Python, one call at a time, so that a test can break any rule of the emulator.

Structs are written by their offsets, independently of the project's own declarations.
"""

import ctypes
import mmap
import struct
import time
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from typing import NamedTuple

from jaccl._fabric import LIBRARY

BLOCK = 4096
RESET, INIT, RTR, RTS, ERROR = 0, 1, 2, 3, 6
MASKS = {INIT: 0x39, RTR: 0x101181, RTS: 0x10001}
ALL_ACCESS = 7
ACTIVE, DOWN = 4, 1
SEND_OPCODE, RECEIVE_OPCODE = 0, 128

_SIGNATURES = {
    "get_device_list": (ctypes.POINTER(c_void_p), c_void_p),
    "free_device_list": (None, c_void_p),
    "get_device_name": (ctypes.c_char_p, c_void_p),
    "open_device": (c_void_p, c_void_p),
    "query_device": (c_int, c_void_p, c_void_p),
    "query_port": (c_int, c_void_p, c_int, c_void_p),
    "query_gid": (c_int, c_void_p, c_int, c_int, c_void_p),
    "alloc_pd": (c_void_p, c_void_p),
    "reg_mr": (c_void_p, c_void_p, c_void_p, c_size_t, c_int),
    "create_cq": (c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int),
    "create_qp": (c_void_p, c_void_p, c_void_p),
    "modify_qp": (c_int, c_void_p, c_void_p, c_int),
    "query_qp": (c_int, c_void_p, c_void_p, c_int, c_void_p),
    **dict.fromkeys(
        ["destroy_qp", "dereg_mr", "destroy_cq", "dealloc_pd", "close_device"], (c_int, c_void_p)
    ),
}
_POST = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_POLL = CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)
_library = ctypes.CDLL(LIBRARY, use_errno=True)
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(_library, f"ibv_{_name}").restype = _result
    getattr(_library, f"ibv_{_name}").argtypes = _arguments


class Refused(Exception):
    """A call failed. Its text is the call's name and the errno."""


class Completion(NamedTuple):
    id: int
    status: int
    opcode: int
    bytes: int


def call(name, *arguments):
    result = getattr(_library, f"ibv_{name}")(*arguments)
    if _SIGNATURES[name][0] is c_int:
        if result != 0:
            raise Refused(f"{name} {ctypes.get_errno() if result == -1 else result}")
    elif _SIGNATURES[name][0] is not None and not result:
        raise Refused(f"{name} {ctypes.get_errno()}")
    return result


def read(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))[0]


def record(size, *fields):
    """A zeroed struct, with each (offset, format, values...) filled in."""
    memory = ctypes.create_string_buffer(size)
    for offset, layout, *values in fields:
        struct.pack_into(layout, memory, offset, *values)
    return memory


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def open_devices(fabric, rank, action):
    """What `action` gives for the list of a rank's devices."""
    fabric.enter(rank)
    try:
        devices = call("get_device_list", None)
        count = 0
        while devices[count]:
            count += 1
        try:
            return action(devices[:count])
        finally:
            call("free_device_list", devices)
    finally:
        fabric.leave()


class Device:
    """An open device with a domain, a completion queue and a region, in `memory`."""

    def __init__(self, fabric, rank, index=0, *, completions=4096, memory_bytes=1 << 20):
        self.context = open_devices(fabric, rank, lambda found: call("open_device", found[index]))
        self.pd = call("alloc_pd", self.context)
        self.cq = call("create_cq", self.context, completions, None, None, 0)
        # Aligned to its size, a region cannot cross a 4 GiB boundary.
        mapping = mmap.mmap(-1, 2 * memory_bytes)
        start = -address_of(mapping) % memory_bytes
        self.memory = memoryview(mapping)[start : start + memory_bytes]
        self.address = address_of(self.memory)
        self.mr = self.register(0, memory_bytes)
        self._poll = _POLL(read(self.context + 96, "P"))

    def register(self, offset, size, access=ALL_ACCESS):
        return call("reg_mr", self.pd, self.address + offset, size, access)

    def port_state(self):
        attributes = record(128)
        call("query_port", self.context, 1, attributes)
        return read(attributes, "I")

    def gid(self, index=1):
        gid = record(16)
        call("query_gid", self.context, 1, index, gid)
        return gid.raw

    def poll(self, capacity=256):
        found = record(48 * capacity)
        count = self._poll(self.cq, capacity, found)
        if count < 0:
            raise Refused(f"poll_cq {count}")
        return [Completion(*struct.unpack_from("QII4xI", found, 48 * i)) for i in range(count)]

    def wait(self, count):
        deadline = time.monotonic() + 30
        completions = []
        while len(completions) < count:
            assert time.monotonic() < deadline, f"only {completions}"
            completions += self.poll(count - len(completions))
        return completions

    def close(self):
        call("dereg_mr", self.mr)
        call("destroy_cq", self.cq)
        call("dealloc_pd", self.pd)
        call("close_device", self.context)


class QueuePair:
    def __init__(self, device, *, depth=1023, kind=3, entries=1, inline=0, cq=None):
        self.device = device
        cq = cq or device.cq
        wanted = record(64, (8, "PP", cq, cq), (32, "6I", depth, depth, entries, 1, inline, kind))
        self.qp = call("create_qp", device.pd, wanted)
        self.depth = struct.unpack_from("I", wanted, 32)[0]
        self.number = read(self.qp + 52, "I")

    def move(self, state, *, to=(bytes(16), 0), mask=None, gid_index=1, hops=1, access=ALL_ACCESS):
        gid, number = to
        attributes = record(
            144,
            *[(0, "I", state), (8, "I", 5), (28, "II", number, access), (56, "16s", gid)],
            *[(76, "BB", gid_index, hops), (85, "BB", 1, 1), (129, "B", 1)],
        )
        call("modify_qp", self.qp, attributes, mask or MASKS.get(state, 1))

    def address(self, gid_index=1):
        return self.device.gid(gid_index), self.number

    def connect(self, address, gid_index=1):
        self.move(INIT)
        self.move(RTR, to=address, gid_index=gid_index)
        self.move(RTS)

    def _post(self, name, buffers, *, key=None, entries=1, opcode=2, flags=0):
        """Posts a chain of (offset, size). A request's id is its offset."""
        key = read(self.device.mr + 36, "I") if key is None else key
        alive = []
        following = 0
        for offset, size in reversed(buffers):
            entry = record(32, (0, "QII", self.device.address + offset, size, key))
            fields = offset % 2**64, following, ctypes.addressof(entry), entries, opcode, flags
            alive += [entry, record(128, (0, "QPPiII", *fields))]
            following = ctypes.addressof(alive[-1])
        post = _POST(read(self.device.context + {"post_send": 208, "post_recv": 216}[name], "P"))
        refused = c_void_p()
        if error := post(self.qp, following, ctypes.byref(refused)):
            raise Refused(f"{name} {error} at {read(refused.value, 'q')}")

    def send(self, size=BLOCK, offset=0, *, count=1, **details):
        self._post("post_send", [(offset + i * size, size) for i in range(count)], **details)

    def receive(self, size=BLOCK, offset=0, *, count=1, **details):
        self._post("post_recv", [(offset + i * size, size) for i in range(count)], **details)

    def destroy(self):
        call("destroy_qp", self.qp)


def connect(near, far, **details):
    """A connected queue pair on each of two devices."""
    a, b = QueuePair(near, **details), QueuePair(far, **details)
    a.connect(b.address())
    b.connect(a.address())
    return a, b


def cable(fabric, *, depth=1023, **details):
    """Connected queue pairs on the first devices of ranks 0 and 1."""
    return connect(Device(fabric, 0, **details), Device(fabric, 1, **details), depth=depth)


def delivers(sender, receiver, size=BLOCK):
    """Whether one more message gets across, on a fabric that is not timed."""
    receiver.receive(size)
    sender.send(size)
    sender.device.poll()
    return any(done.opcode == RECEIVE_OPCODE for done in receiver.device.poll())


def assert_violations(fabric, *parts):
    """The fabric has recorded exactly one violation for each of `parts`, which it contains."""
    found = fabric.violations()
    assert len(found) == len(parts), found
    assert all(part in text for part, text in zip(parts, found, strict=True)), found
