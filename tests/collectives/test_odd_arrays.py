"""Arrays that are more, or less, than the bytes that they span."""

import numpy as np
import pytest
from support import ranks


@pytest.mark.parametrize("role", ["x", "out"])
def test_a_masked_array_is_refused(role):
    def check(world):
        arrays = {"x": np.ones(2), role: np.ma.array([1.0, 99.0], mask=[False, True])}
        with pytest.raises(TypeError, match=r"mask.*filled"):
            world.all_sum(**arrays)
        assert world.all_sum(np.ones(2).view(np.recarray)).tolist() == [2, 2]

    ranks.run(check, transport="shm")
