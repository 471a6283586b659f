"""Running ranks as processes.

They are forked, so that any function will do, and a script needs no main guard. But MLX hangs or
crashes in a forked child, so once it is loaded they are spawned.
"""

import math
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from jaccl._api import default
from jaccl._api.group import Group
from jaccl._errors import ConfigError, PeerLostError, PeerTimeoutError
from jaccl._fabric import Fabric
from jaccl.testing import _shipping
from jaccl.testing._rank import Outcome, Rank
from jaccl.testing._threads import overstayed

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5.0
_LOADING_SECONDS = 600.0
_NO_MAIN_GUARD = (
    "Once MLX is loaded, the ranks are fresh processes that import the file with fn. A script must "
    'define fn outside `if __name__ == "__main__":`, and call jaccl.testing.run inside'
)


def run(
    ranks: Sequence[Rank], function: Callable[[Group], Any], grace: float, fabric: int | None
) -> list[Outcome]:
    """Each rank's outcome. Once one has raised or died, the others have `grace` seconds to end.

    `fabric` is the descriptor of the ranks' fabric, if they have one.
    """
    outcomes: dict[int, Outcome] = {}
    deadline = math.inf
    with ExitStack() as stack:
        variables = _torchruns_variables(len(ranks))
        if _can_fork():
            started = [_start("fork", _work, rank, [variables, function], stack) for rank in ranks]
        else:
            started = _spawn(ranks, variables, function, fabric, stack)
        running = dict(enumerate(started))
        while running and time.monotonic() < deadline:
            wait([pipe for _, pipe in running.values()], _POLL_SECONDS)
            for index, (process, pipe) in list(running.items()):
                # A dead rank's own children may keep its pipe open.
                if not process.is_alive() or pipe.poll():
                    outcomes[index] = _collect(index, *running.pop(index))
                    process.join(_EXIT_SECONDS)  # It may still be flushing what it printed.
                    if outcomes[index].error is not None:
                        deadline = min(deadline, time.monotonic() + grace)
    return [outcomes.get(index) or overstayed(index, grace) for index in range(len(ranks))]


def _can_fork() -> bool:
    return "mlx.core" not in sys.modules


def _torchruns_variables(size: int) -> dict[str, str]:
    """With these and its rank, a process can call PyTorch's `init_process_group` as it stands."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


def _start(
    method: str, target: Callable[..., None], rank: Rank, arguments: list[Any], stack: ExitStack
) -> tuple[BaseProcess, Connection]:
    context: Any = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    stack.enter_context(ours)
    process = context.Process(target=target, args=[theirs, rank, *arguments])
    with theirs, warnings.catch_warnings():
        # A test runner has threads. If warnings are errors, Python 3.15 raises this after the fork.
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        process.start()
    stack.callback(_end, process)
    if rank.listener is not None:
        rank.listener.close()  # so that the later ranks do not inherit it
    return process, ours


def _spawn(
    ranks: Sequence[Rank],
    variables: dict[str, str],
    function: Callable[[Group], Any],
    fabric: int | None,
    stack: ExitStack,
) -> list[tuple[BaseProcess, Connection]]:
    """Returns once all have loaded the function, so that their imports count toward no timeout."""
    # This is the flag by which multiprocessing knows that it is importing the main script.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise ConfigError(_NO_MAIN_GUARD)
    packed, started = _shipping.pack(function), []
    # A connection is the one holder of a descriptor that multiprocessing will pass on.
    memory = None if fabric is None else stack.enter_context(Connection(os.dup(fabric)))
    for rank in ranks:
        started.append(_start("spawn", _load_and_work, rank, [variables, packed, memory], stack))
    deadline = time.monotonic() + _LOADING_SECONDS
    for index, (process, pipe) in enumerate(started):
        while process.is_alive() and not pipe.poll(_POLL_SECONDS):
            if time.monotonic() > deadline:
                message = f"rank {index} did not import the file with fn in {_LOADING_SECONDS:g} s"
                raise PeerTimeoutError(message, [index])
        if error := _collect(index, process, pipe).error:
            error.add_note(f"Rank {index} could not start. {_NO_MAIN_GUARD}.")
            raise error
    for _, pipe in started:
        pipe.send_bytes(b"go")
    return started


def _load_and_work(
    pipe: Connection,
    rank: Rank,
    variables: dict[str, str],
    packed: bytes,
    memory: Connection | None,
) -> None:
    try:
        function = _shipping.unpack(packed)
        rank.fabric = None if memory is None else Fabric.attach(memory.fileno())
    except Exception as error:
        _report(pipe, rank, Outcome(error=error))
        return
    _report(pipe, rank, Outcome())
    pipe.recv_bytes()
    _work(pipe, rank, variables, function)


def _end(process: BaseProcess) -> None:
    process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.001)
    if not process.is_alive():
        process.close()


def _work(
    pipe: Connection, rank: Rank, variables: dict[str, str], function: Callable[[Group], Any]
) -> None:
    os.environ.update(variables, RANK=str(rank.config.rank), LOCAL_RANK=str(rank.config.rank))
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # After a fork, OpenMP would wait for threads that are gone.
    with default.in_process(rank):
        outcome = rank.run(function)
    _report(pipe, rank, outcome)


def _report(pipe: Connection, rank: Rank, outcome: Outcome) -> None:
    if outcome.error is not None:
        frames = "".join(traceback.format_tb(outcome.error.__traceback__))
        outcome.error.add_note(f"Traceback on rank {rank.config.rank}:\n{frames}")
    try:
        data = pickle.dumps(outcome)
        pickle.loads(data)
    except Exception as trouble:
        data = pickle.dumps(_substitute(outcome, trouble))
    pipe.send_bytes(data)


def _substitute(outcome: Outcome, trouble: Exception) -> Outcome:
    if outcome.error is None:
        error = TypeError(f"with processes=True, results must be picklable: {trouble}")
        return Outcome(error=error, raised_at=time.monotonic())
    text = "".join(traceback.format_exception_only(outcome.error))
    return Outcome(error=RuntimeError(text), raised_at=outcome.raised_at)


def _collect(rank: int, process: BaseProcess, pipe: Connection) -> Outcome:
    outcome: Outcome | None = None
    try:
        if pipe.poll():
            outcome = pickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        pass
    if outcome is not None:
        return outcome
    process.join(_EXIT_SECONDS)
    # The death is dated before everything else, since the other ranks' errors only follow from it.
    message = f"rank {rank}'s process died with exit code {process.exitcode}"
    return Outcome(error=PeerLostError(message, [rank]), raised_at=-math.inf)
