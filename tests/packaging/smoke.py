"""Shows that an installed jaccl works. It needs only NumPy."""

import numpy as np

from jaccl import testing


def exchange(world):
    values = np.arange(5000, dtype=np.float32) * (world.rank() + 1)
    return world.all_sum(values), world.all_max(values.astype(np.float16)[::2])


for total, largest in testing.run(exchange, size=2, transport="emulated"):
    np.testing.assert_array_equal(total, np.arange(5000, dtype=np.float32) * 3, strict=True)
    expected = (np.arange(0, 5000, 2) * 2).astype(np.float16)
    np.testing.assert_array_equal(largest, expected, strict=True)
