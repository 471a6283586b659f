"""Every collective equals NumPy, on every cabling, with each algorithm and on each transport."""

import functools
import hashlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import model, ranks
from support.calls import COLLECTIVES, PLACEMENTS, REDUCING, ROOTED, Collective
from support.ranks import PROFILES, TRANSPORTS
from support.tuning import Choice, Tuning, crossing_at

SHAPES = [("mesh", size) for size in range(2, 9)] + [("ring", size) for size in range(2, 10)]
CABLES = [1, 2, 3, 4]
SMALL_CHUNK = 256


def sampled(cases, quick):
    """Only `quick` cases run by default."""
    return [
        pytest.param(*case, marks=() if quick(*case) else pytest.mark.thorough) for case in cases
    ]


def around(*lengths):
    return [length + step for length in lengths for step in (-1, 0, 1)]


def mixed(size):
    return [PROFILES[rank % 3] for rank in range(size)]


@functools.lru_cache(maxsize=1)
def boundary_calls(size, cables):
    stride = size * cables * SMALL_CHUNK
    calls = []
    for name in COLLECTIVES:
        # The others have a block for each rank, which makes them that many times as long.
        whole = name in ("all_reduce", "broadcast", "reduce")
        edge = stride if whole else stride // size
        lengths = [0, 1, 3, *around(edge, 2 * edge), *([4095, 4097] if "all_" in name else [])]
        calls += [Collective(name, size, n, np.uint8, root=n % size) for n in lengths]
    return calls


@pytest.mark.parametrize(
    ("topology", "size", "cables", "profile"),
    sampled(
        [
            (*shape, n, profile)
            for shape in SHAPES
            for n in CABLES
            for profile in [*PROFILES, "mixed"]
        ],
        lambda topology, size, cables, profile: (
            cables == 4 - (size + (topology == "ring")) % 4
            and profile == [*PROFILES, "mixed"][size // 2 % 4]
        ),
    ),
)
def test_boundary_lengths_are_exact_in_poisoned_outputs(topology, size, cables, profile):
    found = ranks.check_all(
        boundary_calls(size, cables),
        size,
        topology=topology,
        cables=cables,
        profile=mixed(size) if profile == "mixed" else profile,
        tuning=Tuning(chunk_bytes=SMALL_CHUNK, wire_bytes=64, **crossing_at(512)),
        seed=size,
    )
    assert found.wires == cables
    assert found.kind == topology or size == 2


@pytest.mark.parametrize(
    ("topology", "size", "cables"),
    sampled(
        [
            (*shape, n)
            for shape in SHAPES
            for n in CABLES
            if shape[1] * n <= 8 or sum(shape[1:]) + n == 9
        ],
        lambda *case: case in [("mesh", 2, 3), ("mesh", 3, 2), ("ring", 4, 1)],
    ),
)
def test_lengths_around_multiples_of_whole_frames_are_exact(topology, size, cables):
    block = cables * ranks.MAX_PAYLOAD_BYTES
    calls = [
        Collective("all_reduce", size, n, np.uint8) for n in around(size * block, 2 * size * block)
    ]
    calls += [Collective("all_gather", size, n, np.uint8) for n in around(block, 2 * block)]
    ranks.check_all(calls, size, topology=topology, cables=cables, profile=mixed(size)[::-1])


@st.composite
def collectives(draw, size, is_mesh):
    name = draw(st.sampled_from(COLLECTIVES))
    dtype = draw(st.sampled_from(model.DTYPES))
    op = draw(st.sampled_from(model.ops_of(dtype))) if name in REDUCING else "sum"
    count = draw(st.integers(0, 70) | st.integers(0, 600_000 // size // dtype.itemsize))
    return Collective(name, size, count, dtype, op, draw(st.integers(0, size - 1)), 0, not is_mesh)


@settings(max_examples=25)
@given(st.sampled_from(SHAPES), st.sampled_from(CABLES), st.sampled_from(PLACEMENTS), st.data())
def test_any_calls_equal_numpy(shape, cables, placement, data):
    topology, size = shape
    calls = data.draw(st.lists(collectives(size, topology == "mesh"), min_size=3, max_size=6))
    profile = data.draw(st.lists(st.sampled_from(PROFILES), min_size=size, max_size=size))
    ranks.check_all(calls, size, [placement], topology=topology, cables=cables, profile=profile)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("choice", [Choice.ALWAYS_SMALL, Choice.ALWAYS_LARGE], ids=lambda c: c.name)
@pytest.mark.parametrize(("topology", "size"), [("mesh", 4), ("ring", 4), ("ring", 5), ("tree", 6)])
def test_each_algorithm_is_exact_for_every_root_in_and_out_of_place(
    topology, size, choice, transport
):
    calls = [
        Collective(name, size, count, root=root, any_order=topology != "mesh")
        for name in COLLECTIVES
        for root in range(size if name in ROOTED else 1)
        for count in (2, 1501)
    ]
    tuning = Tuning(chunk_bytes=512, wire_bytes=1024, choice=choice)
    options = {"topology": topology, "cables": 2, "transport": transport, "tuning": tuning}
    found = ranks.check_all(calls, size, ["out", "in place"], **options)
    assert (found.kind, found.wires) == (topology, 2)


@pytest.mark.parametrize("choice", [Choice.ALWAYS_SMALL, Choice.ALWAYS_LARGE], ids=lambda c: c.name)
@pytest.mark.parametrize(
    ("topology", "size"),
    sampled(
        [("mesh", 2), ("mesh", 3), ("ring", 4), ("ring", 5), ("tree", 5)],
        lambda *shape: shape[1] < 5,
    ),
)
def test_frames_that_tcp_reads_straight_into_the_output_spoil_nothing(topology, size, choice):
    count = ranks.MAX_TCP_PAYLOAD_BYTES * 7 // 4 // 4
    calls = [Collective(name, size, count, root=1) for name in COLLECTIVES]
    calls.append(Collective("all_reduce", size, 2 * size * count))
    calls.append(Collective("all_reduce", size, 2 * size * count, np.float16, "mean"))
    options = {"topology": topology, "transport": "tcp", "tuning": Tuning(choice=choice)}
    ranks.check_all(calls, size, ["out", "in place"], **options)


@pytest.mark.parametrize(("topology", "size"), [("mesh", 2), ("mesh", 3), ("ring", 4), ("star", 4)])
def test_sums_that_round_have_the_same_bits_on_every_rank_and_transport(topology, size):
    def digests(world):
        found = []
        for count in (5, 3000, 9000, 40_000, 140_000, 300_000):
            x = model.values(np.float32, count * size, world.rank(), any_order=False)
            results = [world.all_sum(x[:count]), world.all_gather(world.sum_scatter(x))]
            results.append(world.broadcast_object(world.reduce(x[:count], 1), 1))
            found += [hashlib.sha256(result).digest() for result in results]
        return tuple(found)

    runs = [ranks.run(digests, size, topology=topology, cables=2, transport=t) for t in TRANSPORTS]
    assert len(set(itertools.chain(*runs))) == 1


@pytest.mark.parametrize(
    ("cables", "kind", "wires"),
    [
        ({(0, 1): 1, (1, 3): 1, (3, 4): 1, (4, 2): 1, (2, 0): 1}, "ring", 1),
        ({(0, 2): 2, (2, 1): 3, (1, 4): 2, (4, 3): 4, (3, 0): 2}, "ring", 2),
        ({(3, 0): 1, (0, 4): 2, (4, 1): 1, (1, 2): 3}, "tree", 1),
        ({(2, 0): 2, (2, 1): 2, (2, 3): 2, (2, 4): 2, (0, 1): 2}, "tree", 2),
    ],
)
def test_hosts_listed_out_of_cable_order_get_results_in_rank_order(cables, kind, wires):
    calls = [Collective(name, 5, count, root=3) for name in COLLECTIVES for count in (1, 10_000)]
    found = ranks.check_all(calls, 5, devices=ranks.devices(5, cables))
    assert (found.kind, found.wires) == (kind, wires)


def test_a_group_of_one_makes_every_call():
    calls = [Collective(name, 1, count) for name in COLLECTIVES for count in (0, 5, 200_000)]
    assert ranks.check_all(calls, 1, PLACEMENTS).kind == "single"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("topology", "transport"), [("mesh", "shm"), ("ring", "emulated"), ("tree", "emulated")]
)
def test_sixty_four_ranks(topology, transport):
    calls = [Collective(name, 64, n, np.int32, root=63) for name in COLLECTIVES for n in (1, 300)]
    calls.append(Collective("all_reduce", 64, 100_000, np.int32))
    found = ranks.check_all(calls, 64, topology=topology, transport=transport, profile="26.2")
    assert found.kind == topology
