"""jaccl's pytest plugin.

pytest loads this in every project where jaccl is installed. So it lives outside the package, and
imports neither jaccl nor NumPy until a test asks for the fixture.
"""

import functools
from collections.abc import Callable
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("jaccl").addoption(
        "--jaccl-seed", type=int, help="shuffle the emulated fabric's timing in jaccl_run"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "jaccl(**keywords): defaults for the jaccl_run fixture")


@pytest.fixture
def jaccl_run(request: pytest.FixtureRequest) -> Callable[..., list[Any]]:
    """`jaccl_run(fn, size=2, ...)` calls `fn(group)` on emulated ranks, and returns the results.

    It is `jaccl.testing.run`, with defaults from `--jaccl-seed` and `@pytest.mark.jaccl(...)`.
    """
    from jaccl import testing

    defaults = {"seed": request.config.getoption("--jaccl-seed")}
    for marker in reversed(list(request.node.iter_markers("jaccl"))):
        if marker.args:
            raise TypeError("pytest.mark.jaccl takes only keywords, such as size=4")
        defaults.update(marker.kwargs)

    @functools.wraps(testing.run)
    def run(fn: Callable[[Any], Any], size: int | None = None, **keywords: Any) -> list[Any]:
        if size is not None:
            keywords["size"] = size
        return testing.run(fn, **defaults | keywords)

    return run
