import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests marked thorough")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: too slow for `make test`; CI runs it")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        return
    for item in items:
        if item.get_closest_marker("thorough"):
            item.add_marker(pytest.mark.skip(reason="slow: run pytest with --thorough"))


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """Keeps the variables of whatever started pytest from configuring a group."""
    for name in list(os.environ):
        if name.startswith(("JACCL_", "MLX_", "NUVEC_")) and not name.startswith("JACCL_TEST_"):
            monkeypatch.delenv(name)
