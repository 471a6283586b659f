"""Checking and measuring one link. Both its ends run the same steps at once."""

import hashlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from jaccl import _native
from jaccl._errors import Error, LinkError

_BLOCK_BYTES = 4096
# A frame's head and seal take up to this much of its blocks.
_ENVELOPE_BYTES = 72
_ROUND_TRIPS = 100
_STREAM_FRAMES = 256
_PUMP_SECONDS = 0.001

# The payloads that time a round trip and a stream, for each kind of queue pair.
_PAYLOAD_BYTES = {
    "base": (8, 16 * _BLOCK_BYTES - _ENVELOPE_BYTES),
    "bulk": (_native.MAX_PAYLOAD_BYTES, _native.MAX_PAYLOAD_BYTES),
}


def examine(link: _native.Link, *, leads: bool, bulk: bool, patience: float) -> dict[str, Any]:
    """This end's findings: the figures by queue pair, and the problem if there was one.

    Exactly one end `leads`. `patience` is how long nothing may move, in seconds.
    """
    end = _End(link, leads, patience)
    findings: dict[str, Any] = {"problem": None}
    try:
        end.check_every_size()
        for lane in ("base", "bulk") if bulk else ("base",):
            ping_bytes, stream_bytes = _PAYLOAD_BYTES[lane]
            findings[lane] = {
                "round_trip_us": end.time_round_trip(ping_bytes) * 1e6,
                "sent_bytes_per_second": end.time_streams(stream_bytes),
            }
        end.flush()
    except Error as error:
        findings["problem"] = str(error)
    return findings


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

    def time_round_trip(self, length: int) -> float:
        ping = [bytes(length)]
        if not self._leads:
            self._exchange([], 1)
        times = []
        for trip in range(_ROUND_TRIPS):
            # The follower's last answer gets none in turn.
            answers = 1 if self._leads or trip < _ROUND_TRIPS - 1 else 0
            started = time.perf_counter()
            self._exchange(ping, answers)
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def time_streams(self, length: int) -> float:
        """Each end streams in turn, until the other confirms the last. Gives this end's rate."""
        if not self._leads:
            self._take_stream()
        started = time.perf_counter()
        self._exchange([bytes(length)] * _STREAM_FRAMES, 1)
        elapsed = time.perf_counter() - started
        if self._leads:
            self._take_stream()
        return length * _STREAM_FRAMES / elapsed

    def flush(self) -> None:
        self._wait_for(self._link.pump)

    def _take_stream(self) -> None:
        for _ in range(_STREAM_FRAMES):
            self._exchange([], 1)
        self._exchange([b""], 0)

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
