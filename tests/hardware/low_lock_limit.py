"""For the Soft-RoCE guest only: it gives up root, whom no limit on locked memory binds."""

import os
import resource

from support.rdma_pairs import connect_real

from jaccl import UnavailableError

NOBODY = 65534


def test_real_devices_explain_a_low_limit_on_locked_memory():
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 20, limits[1]))
    os.seteuid(NOBODY)
    try:
        with connect_real("UC") as errors:
            assert all(isinstance(error, UnavailableError) for error in errors), errors
            assert "may lock only 1024 KiB" in str(errors[0])
            assert "ulimit -l" in str(errors[0])
    finally:
        os.seteuid(0)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
