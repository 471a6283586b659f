import os
import sys

import pytest
from support import c_programs


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="they need Linux with two cores",
)
def test_a_thread_notices_a_rival_and_changes_core_within_its_affinity(tmp_path):
    program = c_programs.build(tmp_path, "tests/platforms/cores.c", "csrc/base/platform.c")
    assert c_programs.run(program) == "ok\n"
