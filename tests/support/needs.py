"""Skipping a test whose tools are missing, unless CI has promised to provide them."""

import importlib
import os
import shutil

import pytest


def missing(reason):
    if os.environ.get("JACCL_TEST_NO_SKIPS"):
        pytest.fail(f"{reason}, and JACCL_TEST_NO_SKIPS is set", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def program(name):
    """The path of a program."""
    return shutil.which(name) or missing(f"{name} is not installed")


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(f"the Python package {name} is not installed")
