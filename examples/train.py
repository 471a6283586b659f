"""Data-parallel training in NumPy: each rank learns from its share, and gradients are averaged.

jaccl run -n 4 --transport emulated -- python examples/train.py
"""

import numpy as np

import jaccl

SAMPLES, FEATURES, STEPS, LEARNING_RATE = 4096, 32, 100, 0.1


def train(world: jaccl.Group) -> np.ndarray:
    random = np.random.default_rng(0)
    inputs = random.standard_normal((SAMPLES, FEATURES), np.float32)
    targets = inputs @ random.standard_normal(FEATURES, np.float32)
    mine = slice(world.rank(), None, world.size())
    inputs, targets = inputs[mine], targets[mine]

    weights = np.zeros(FEATURES, np.float32)
    for step in range(STEPS + 1):
        errors = inputs @ weights - targets
        gradient = inputs.T @ errors / SAMPLES
        world.all_sum(gradient, out=gradient)
        weights -= LEARNING_RATE * gradient
        if step % 20 == 0:
            loss = world.all_sum(errors @ errors) / SAMPLES
            if world.rank() == 0:
                print(f"step {step:3}  loss {loss:.3g}")
    return weights


if __name__ == "__main__":
    with jaccl.init() as world:
        everyones = world.all_gather(train(world)[np.newaxis])
        assert (everyones == everyones[0]).all()
        if world.rank() == 0:
            print(f"Every rank has the same weights: {world}")
