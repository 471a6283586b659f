"""The worlds that this process has open, and what happens to them at exit and on a fork."""

import atexit
import logging
import os
import sys
import time

from jaccl import _native

_log = logging.getLogger("jaccl")

# A world stays here until its links are released, which its own thread does.
_open: set[_native.World] = set()


def track(world: _native.World) -> None:
    _open.difference_update([old for old in tuple(_open) if old.released()])
    _open.add(world)


def abort(world: _native.World, message: str) -> None:
    world.abort(message.replace("\0", " ").encode(errors="backslashreplace"))


def close(world: _native.World) -> None:
    """Let what was sent arrive, and release everything. The world bounds how long that takes."""
    world.leave()
    pause = 0.0001
    try:
        while not world.released():
            time.sleep(pause)
            pause = min(1.25 * pause, 0.02)
    except BaseException:
        abort(world, f"rank {world.rank()} was interrupted while closing its group")
        raise
    if world in _open:
        _open.discard(world)
        failure = world.failure()
        _log.info("closed%s", f" after: {failure.decode(errors='replace')}" if failure else "")


def _ending_exception() -> BaseException | None:
    """The uncaught exception that is ending the program, if that is why it ends."""
    # A prompt, a notebook and pytest also leave their last exception here, and then go on.
    if hasattr(sys, "ps1") or "IPython" in sys.modules or "pytest" in sys.modules:
        return None
    return getattr(sys, "last_value", None)


@atexit.register
def _close_all() -> None:
    worlds = tuple(_open)
    error = _ending_exception()
    for world in worlds:
        if error is not None:
            abort(world, f"rank {world.rank()} exited with {type(error).__name__}: {error}")
        world.leave()
    for world in worlds:
        close(world)


def _forsake_all() -> None:
    while _open:
        _open.pop().forsake()


os.register_at_fork(after_in_child=_forsake_all)
