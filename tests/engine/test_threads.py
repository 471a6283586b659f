from support import c_programs

pytestmark = c_programs.THOROUGH_BY_DEFAULT

SOURCES = [
    *("tests/engine/threads.c", "tests/support/shared_mappings.c", "csrc/engine/**/*.c"),
    *("csrc/api/*.c", "csrc/kernels/*.c"),
    *("csrc/links/shm/*.c", "csrc/base/failure.c", "csrc/base/platform.c"),
]
SCENARIOS = [
    *("mix calls", "call in a crowd", "abort in mid-transfer", "skip a call", "disagree"),
    *("close with calls running", "need a leaver", "tags and probes", "uneven calls"),
    "ask for too much",
]


def test_ranks_as_threads_get_exact_results_or_the_right_error(tmp_path):
    program = c_programs.build(tmp_path, *SOURCES)
    for scenario in SCENARIOS:
        assert c_programs.run(program, scenario) == f"played {scenario}\n"
