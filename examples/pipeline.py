"""A pipeline on a ring: each rank holds one layer, and batches flow from neighbour to neighbour.

jaccl run -n 4 --transport emulated --ring -- python examples/pipeline.py
"""

import numpy as np

import jaccl

BATCHES, ROWS, WIDTH = 8, 16, 64


def layer(stage: int) -> np.ndarray:
    return np.random.default_rng(stage).normal(0, WIDTH**-0.5, (WIDTH, WIDTH))


with jaccl.init(strict=True) as world:
    # Stages follow the cables, which need not be in rank order.
    order = world.topology.order
    stage = order.index(world.rank())
    before, after = order[stage - 1], order[(stage + 1) % world.size()]
    weights = layer(stage)

    if stage > 0:
        for _ in range(BATCHES):
            batch = world.recv((ROWS, WIDTH), np.float64, before)
            world.send(np.tanh(batch @ weights), after)
    else:
        batches = np.random.default_rng(100).standard_normal((BATCHES, ROWS, WIDTH))
        # The receives come first, so the last stage never waits for this one to finish sending.
        results = [world.recv_like(batch, before, async_op=True) for batch in batches]
        for batch in batches:
            world.send(np.tanh(batch @ weights), after)

        expected = batches
        for each in range(world.size()):
            expected = np.tanh(expected @ layer(each))
        np.testing.assert_allclose([result.wait() for result in results], expected, atol=1e-9)
        print(f"{BATCHES} batches went through the ranks {order} and match one process's results")
