from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, final

import numpy as np
from typing_extensions import disjoint_base

MAX_PAYLOAD_BYTES: int

def fail_exit() -> None: ...
def memory_held() -> int: ...
def fail_allocation(nth: int, /) -> int: ...

@final
class Link:
    def try_send(self, payload: bytes, urgent: bool = False) -> bool: ...
    def try_receive(self) -> bytes | None: ...
    def pump(self) -> bool: ...
    def address(self) -> int: ...
    def time(self, moves: np.ndarray[Any, Any], payload: bytes, patience: float, /) -> None: ...
    def close(self) -> None: ...

# csrc/bindings/python/rdma.c

RDMA_BULK_SLOTS: int

def rdma_names(library: bytes, /) -> list[bytes]: ...
def rdma_port(library: bytes, device: bytes, /) -> tuple[int, bytes | None]: ...
def rdma_since_pull() -> float: ...
def rdma_pool() -> object: ...
def rdma_open(
    library: bytes,
    device: bytes,
    rank: int,
    peer: int,
    nonce: int,
    bulk: bool,
    unreliable: bool,
    pool: object = None,
    fixed_bulk: bool = False,
    /,
) -> Link: ...
def rdma_last_slot_blocks(link: Link, /) -> int: ...
def rdma_address(link: Link, /) -> tuple[bytes, int, int, int, int, int, bool]: ...
def rdma_is_thunderbolt(link: Link, /) -> bool: ...
def rdma_connect(
    link: Link,
    name: str,
    gid: bytes,
    lid: int,
    mtu: int,
    nonce: int,
    base_number: int,
    bulk_number: int,
    bulk: bool,
    /,
) -> None: ...

# csrc/bindings/python/host_links.c

def shm_pair_bytes() -> int: ...
def shm_link(descriptor: int, offset: int, rank: int, peer: int, name: str, /) -> Link: ...
def tcp_link(descriptor: int, peer: int, name: str, /) -> Link: ...
def host_addresses() -> list[tuple[str, str, bytes, bool]]: ...

# The engine

BFLOAT16_CODE: int
PICKLE_CODE: int
MAX_RANKS: int
MAX_WIRES: int
MAX_TAG: int
DEFAULT_SPIN_NS: int
NUMPY: int
TORCH: int
MLX: int
MESH: int
RING: int
TREE: int
RDMA: int
SHM: int
TCP: int
BY_SIZE: int
ALWAYS_SMALL: int
ALWAYS_LARGE: int
INTERFACE: object
FUNCTIONS: dict[str, Callable[..., Any]]

_T_co = TypeVar("_T_co", covariant=True)
_Op: TypeAlias = Literal["sum", "prod", "max", "min", "mean"]
_Counts: TypeAlias = Sequence[int] | Any | None  # or any library's array of integers

def find_default_with(
    get_keeper: Callable[[Any], object] | None, keepers: list[Any], init: Callable[[], object], /
) -> None: ...
def kernel_instructions() -> str: ...
def shortcut(
    name: str,
    call: Callable[..., Any],
    pairs: dict[Any, tuple[Any, Any]],
    obstacles: list[None],
    otherwise: Callable[..., Any],
    /,
) -> Callable[..., Any]: ...
def remember_dtype(code: int, name: str, /) -> None: ...

@final
class World:
    def __new__(
        cls,
        rank: int,
        size: int,
        transport: int,
        links: bytes,
        timeout: float,
        *,
        spin: float = ...,
        oversubscribed: bool = False,
        network: bytes = ...,
    ) -> Self: ...
    def tune(self, **changes: int) -> dict[str, int]: ...
    def add_link(self, wire: int, link: Link, /) -> None: ...
    def start(self) -> None: ...
    def rank(self) -> int: ...
    def abort(self, message: bytes, /) -> None: ...
    def leave(self) -> None: ...
    def released(self) -> bool: ...
    def after_fork(self) -> None: ...
    def inherited(self) -> bool: ...
    def silent_ranks(self) -> int: ...
    def failure(self) -> bytes | None: ...
    def check(self) -> None: ...
    def failure_shown(self) -> bool: ...
    def failure_owed(self) -> bool: ...
    def take_notice(self) -> tuple[bool, bytes] | None: ...
    def status(self) -> bytes: ...

@final
class Reporter:
    def __new__(cls, descriptor: int, path: bytes) -> Self: ...
    def note(self, line: bytes, /) -> None: ...
    def watch(self, world: World, name: str, trace_path: bytes, /) -> None: ...
    def stop(self) -> int: ...
    def after_fork(self) -> None: ...

@final
class Work(Generic[_T_co]):
    def wait(self, timeout: float | None = None) -> _T_co: ...
    def done(self) -> bool: ...
    @property
    def source(self) -> int | None: ...
    @classmethod
    def __class_getitem__(cls, item: Any, /) -> GenericAlias: ...

# A result is an array of x's library, `out`, or with `async_op` a Work.
@disjoint_base
class Group:
    timeout: float
    def __new__(cls, world: World, /, *arguments: object) -> Self: ...
    @property
    def closed(self) -> bool: ...
    @property
    def _number(self) -> int: ...
    @property
    def _calls(self) -> int: ...
    @property
    def _handle(self) -> object: ...
    def _form(
        self,
        name: int,
        topology: int,
        wires: int,
        members: bytes,
        order: bytes,
        parents: bytes,
        numbers: bytes,
        /,
    ) -> None: ...
    def _close(self) -> None: ...
    def rank(self) -> int: ...
    def size(self) -> int: ...
    def all_sum(
        self, x: Any, *, out: Any = None, timeout: float | None = None, async_op: bool = False
    ) -> Any: ...
    def all_max(
        self, x: Any, *, out: Any = None, timeout: float | None = None, async_op: bool = False
    ) -> Any: ...
    def all_min(
        self, x: Any, *, out: Any = None, timeout: float | None = None, async_op: bool = False
    ) -> Any: ...
    def all_reduce(
        self,
        x: Any,
        op: _Op = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def all_gather(
        self,
        x: Any,
        *,
        counts: _Counts = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def sum_scatter(
        self,
        x: Any,
        *,
        counts: _Counts = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def reduce_scatter(
        self,
        x: Any,
        op: _Op = "sum",
        *,
        counts: _Counts = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def broadcast(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def reduce(
        self,
        x: Any,
        root: int = 0,
        op: _Op = "sum",
        *,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        counts: _Counts = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def scatter(
        self,
        x: Any,
        root: int = 0,
        *,
        counts: _Counts = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def all_to_all(
        self,
        x: Any,
        *,
        counts: _Counts = None,
        recv_counts: _Counts = None,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def send(
        self,
        x: Any,
        dst: int,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def recv(
        self,
        shape: int | Sequence[int],
        dtype: Any,
        src: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def recv_like(
        self,
        x: Any,
        src: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def sendrecv(
        self,
        x: Any,
        dst: int,
        src: int,
        *,
        tag: int = 0,
        out: Any = None,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def probe(
        self,
        src: int | None = None,
        *,
        tag: int = 0,
        timeout: float | None = None,
        async_op: bool = False,
    ) -> Any: ...
    def barrier(self, *, timeout: float | None = None, async_op: bool = False) -> Any: ...
