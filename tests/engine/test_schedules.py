import pytest
from support import c_programs


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("schedules")
    return c_programs.build(folder, "tests/engine/schedules.c", "csrc/engine/schedules/*.c")


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(range(1, 10), id="small"),
        pytest.param([16, 33, 64], id="large", marks=c_programs.THOROUGH_BY_DEFAULT),
        pytest.param(range(10, 64), id="the others", marks=pytest.mark.thorough),
    ],
)
def test_every_element_gets_each_contribution_exactly_once(checker, sizes):
    trials = int(c_programs.run(checker, *sizes))
    assert trials >= len(sizes) * 3 * (9 + 5 + 3) * 2  # Five can be uneven, and three can be wide.
