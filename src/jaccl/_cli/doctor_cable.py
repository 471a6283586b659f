"""Checking and measuring one link. Both its ends run the same steps at once."""

import hashlib
import os
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaccl import _native
from jaccl._config.costs import NAMES
from jaccl._errors import Error, LinkError

_BLOCK_BYTES = 4096
# A frame's head and seal take up to this much of its blocks.
_ENVELOPE_BYTES = 72
_ROUND_TRIPS = 100
_STREAM_FRAMES = 256
_WAKINGS = 21
_PUMP_SECONDS = 0.001

# `struct jaccl_move` of csrc/links/timing.h, and the length that makes one a receive.
_MOVE = np.dtype([("length", np.int64), ("tried_ns", np.int64), ("done_ns", np.int64)])
_RECEIVE = -1

_BLOCK_PAYLOAD_BYTES = _BLOCK_BYTES - _ENVELOPE_BYTES
_BLOCKS_IN_A_FRAME = -(-_native.MAX_PAYLOAD_BYTES // _BLOCK_BYTES)

# The payloads that time a round trip and a stream. The first pair takes one block, as every message
# of the base queue pair does. The second fills a frame, which goes on the bulk one if there is one.
_PAYLOAD_BYTES = {
    "base": (8, _BLOCK_PAYLOAD_BYTES),
    "bulk": (_native.MAX_PAYLOAD_BYTES, _native.MAX_PAYLOAD_BYTES),
}


class _Timing(NamedTuple):
    round_trip_ns: float  # This is the median.
    stream_ns: float  # From this end's first frame until the other confirmed the last.
    sending_ns: float  # How much of that time this end was handing frames to the link.
    receiving_ns: float  # How long it spent on taking the frames of the other's stream.


def examine(link: _native.Link, *, leads: bool, bulk: bool, patience: float) -> dict[str, Any]:
    """This end's findings: the figures by queue pair, its costs, and the problem if there was one.

    Exactly one end `leads`. `patience` is how long nothing may move, in seconds.
    """
    end = _End(link, leads, patience)
    try:
        end.check_every_size()
        timings = {name: end.time(*lengths) for name, lengths in _PAYLOAD_BYTES.items()}
        end.flush()
        costs = _derive_costs(timings["base"], timings["bulk"], _time_waking())
    except Error as error:
        return {"problem": str(error)}
    findings: dict[str, Any] = {"problem": None, "costs": costs}
    for name in ("base", "bulk") if bulk else ("base",):
        streamed_bytes = _PAYLOAD_BYTES[name][1] * _STREAM_FRAMES
        findings[name] = {
            "round_trip_us": timings[name].round_trip_ns / 1e3,
            "sent_bytes_per_second": streamed_bytes / timings[name].stream_ns * 1e9,
        }
    return findings


def cluster_costs(findings: Sequence[dict[str, Any]]) -> dict[str, float]:
    """The median of each cost over the ends of all cables."""
    measured = [end["costs"] for end in findings]
    return {name: statistics.median(costs[name] for costs in measured) for name in measured[0]}


def _time_waking() -> float:
    """The median time from waking a thread on this host until it runs, in nanoseconds."""
    wake, woken = threading.Lock(), threading.Lock()
    ran_ns: list[int] = []
    woke_ns: list[int] = []

    def sleep_and_note() -> None:
        while len(ran_ns) < _WAKINGS and wake.acquire(timeout=10):
            ran_ns.append(time.perf_counter_ns())
            woken.release()

    wake.acquire()
    woken.acquire()
    threading.Thread(target=sleep_and_note, daemon=True).start()
    for _ in range(_WAKINGS):
        time.sleep(0.0002)
        woke_ns.append(time.perf_counter_ns())
        wake.release()
        # Waiting here frees the interpreter before the other thread needs it.
        if not woken.acquire(timeout=10):
            raise Error("a thread of this process did not run for 10 s")
    return float(np.median(np.subtract(ran_ns, woke_ns)))


def _derive_costs(short: _Timing, full: _Timing, wake: float) -> dict[str, float]:
    """What grows from a frame of one block to a full one is per block, and the rest per frame."""
    # A stream's time includes one round trip, for its last frame and the confirmation.
    short_ns, full_ns = (
        (timing.stream_ns - short.round_trip_ns) / _STREAM_FRAMES for timing in (short, full)
    )
    block = max((full_ns - short_ns) / (_BLOCKS_IN_A_FRAME - 1), 1)
    message = max(short_ns - block, 0)
    copy = max(full.sending_ns - short.sending_ns, 0) / _STREAM_FRAMES / (_BLOCKS_IN_A_FRAME - 1)
    frame = max((short.sending_ns + short.receiving_ns) / _STREAM_FRAMES - copy, 0) / 2
    hop = max(short.round_trip_ns / 2 - block - message - 2 * frame, 0)
    return dict(zip(NAMES, (hop, block, message, frame, copy, wake), strict=True))


def _lengths() -> list[int]:
    """Every length of run, with the payloads on each side of where it needs one more block."""
    offsets = (-_ENVELOPE_BYTES, 1 - _ENVELOPE_BYTES, -64, -63, -1, 0, 1)
    blocks = range(0, _native.MAX_PAYLOAD_BYTES + _BLOCK_BYTES, _BLOCK_BYTES)
    lengths = {block + offset for block in blocks for offset in offsets}
    return sorted({min(max(length, 0), _native.MAX_PAYLOAD_BYTES) for length in lengths})


class _End:
    def __init__(self, link: _native.Link, leads: bool, patience: float) -> None:
        self._link = link
        self._leads = leads
        self._patience = patience

    def check_every_size(self) -> None:
        mine, theirs = _test_frames(self._leads), _test_frames(not self._leads)
        for sent, received in zip(theirs, self._exchange(mine, len(theirs)), strict=True):
            if received != sent:
                raise LinkError(f"a frame of {len(sent)} bytes arrived with other contents")

    def time(self, trip_bytes: int, stream_bytes: int) -> _Timing:
        """The ends send one frame back and forth, and then each streams frames to the other."""
        # The follower starts by receiving, so the leader ends with one more frame.
        trips = [trip_bytes, _RECEIVE] * _ROUND_TRIPS
        trips = [*trips, trip_bytes] if self._leads else [_RECEIVE, *trips]
        # The receiver confirms a stream's last frame with an empty one.
        sending = [stream_bytes] * _STREAM_FRAMES + [_RECEIVE]
        receiving = [_RECEIVE] * _STREAM_FRAMES + [0]
        lengths = trips + (sending + receiving if self._leads else receiving + sending)
        # One call makes all the moves, as an end that came back to Python would hold up the other.
        moves = np.array([(length, 0, 0) for length in lengths], _MOVE)
        self._link.time(moves, bytes(max(lengths)), self._patience)

        tripped, first, second = np.split(moves, [len(trips), len(trips) + len(sending)])
        sent, received = (first, second) if self._leads else (second, first)
        return _Timing(
            float(np.median(np.diff(tripped["done_ns"][tripped["length"] == _RECEIVE]))),
            float(sent["done_ns"][-1] - sent["tried_ns"][0]),
            float((sent["done_ns"] - sent["tried_ns"])[:-1].sum()),
            float((received["done_ns"] - received["tried_ns"])[:-1].sum()),
        )

    def flush(self) -> None:
        self._wait_for(self._link.pump)

    def _exchange(self, outgoing: Sequence[bytes], expected: int) -> list[bytes]:
        incoming: list[bytes] = []
        sent = 0

        def move() -> bool:
            nonlocal sent
            if sent < len(outgoing) and self._link.try_send(outgoing[sent]):
                sent += 1
                return True
            if len(incoming) < expected and (payload := self._link.try_receive()) is not None:
                incoming.append(payload)
                return True
            return False

        for _ in range(len(outgoing) + expected):
            self._wait_for(move)
        return incoming

    def _wait_for(self, progress: Callable[[], bool]) -> None:
        started = pumped = time.monotonic()
        while not progress():
            now = time.monotonic()
            if now - started > self._patience:
                raise LinkError(f"nothing moved for {self._patience:g} s")
            if now - pumped > _PUMP_SECONDS:
                self._link.pump()
                pumped = now
            os.sched_yield()


def _test_frames(of_leader: bool) -> list[bytes]:
    lengths = _lengths()
    noise = hashlib.shake_128(bytes([of_leader])).digest(max(lengths) + len(lengths))
    return [noise[index : index + length] for index, length in enumerate(lengths)]
