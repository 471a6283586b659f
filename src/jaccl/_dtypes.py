"""The codes by which ranks compare the dtypes that NumPy does not build in."""

import zlib
from typing import Any

import numpy as np

from jaccl import _native

# Stands for PyTorch's and MLX's bfloat16, so that they work without ml_dtypes.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
# The bytes of the object calls, which no array call can match.
PICKLE = np.dtype([("pickle", np.uint8)])

_HASHED = 1 << 31


def code_of(dtype: np.dtype[Any]) -> int:
    """The engine's code for a dtype. The extension remembers the answers."""
    if dtype.hasobject:
        raise TypeError(
            f"arrays of dtype {dtype} hold Python objects, which cannot be sent as bytes: "
            "use the object calls, such as all_gather_object"
        )
    if dtype.name == "bfloat16" or dtype == BFLOAT16:
        return _native.BFLOAT16_CODE
    if dtype == PICKLE:
        return _native.PICKLE_CODE
    # The extension puts simple dtypes into this machine's byte order, but not the fields of others.
    sent_as = dtype if dtype.names or dtype.isnative else dtype.newbyteorder("=")
    return _HASHED | zlib.crc32(str(sent_as).encode())
