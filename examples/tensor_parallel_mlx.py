"""A tensor-parallel MLP in MLX: each rank has a slice of the hidden layer, and one sum joins them.

jaccl run -n 4 --transport emulated -- python examples/tensor_parallel_mlx.py
"""

import mlx.core as mx

import jaccl

TOKENS, WIDTH, HIDDEN = 4, 64, 256


def mlp(x: mx.array, up: mx.array, down: mx.array) -> mx.array:
    return mx.maximum(x @ up, 0) @ down


def random_matrix(rows: int, columns: int) -> mx.array:
    return (mx.random.normal((rows, columns)) / rows**0.5).astype(mx.bfloat16)


if __name__ == "__main__":
    with jaccl.init() as world:
        mx.random.seed(0)  # stands for loading the same checkpoint on every rank
        x = random_matrix(TOKENS, WIDTH)
        up, down = random_matrix(WIDTH, HIDDEN), random_matrix(HIDDEN, WIDTH)

        rank, size = world.rank(), world.size()
        mine = slice(HIDDEN * rank // size, HIDDEN * (rank + 1) // size)
        y = world.all_sum(mlp(x, up[:, mine], down[mine]))

        whole = mlp(*(each.astype(mx.float32) for each in (x, up, down)))
        error = mx.abs(y - whole).max() / mx.abs(whole).max()
        print(f"{y.dtype} {y.shape}, off the whole layer in float32 by {error.item():.4f}")
