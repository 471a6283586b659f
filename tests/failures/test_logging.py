import logging

import pytest

import jaccl
from jaccl import testing


def test_connecting_and_closing_are_logged_as_information(caplog, transport):
    caplog.set_level(logging.DEBUG, "jaccl")
    testing.run(jaccl.Group.barrier, transport=transport)
    assert {record.name for record in caplog.records} == {"jaccl"}
    assert max(record.levelno for record in caplog.records) == logging.INFO
    for rank in (0, 1):
        assert f"connected: <jaccl.Group: rank {rank} of 2, mesh on {transport}>" in caplog.messages
        assert caplog.messages.count(f"rank {rank} closed its group") == 1


def test_a_failure_that_was_raised_is_no_warning_too(caplog):
    caplog.set_level(logging.INFO, "jaccl")
    with pytest.raises(jaccl.MismatchError):
        testing.run(lambda world: world.all_sum(bytes(1 + world.rank())))
    levels = [each.levelno for each in caplog.records if "ranks disagree" in each.getMessage()]
    assert levels == [logging.INFO] * 2


def test_a_program_that_sets_up_no_logging_hears_nothing(connected):
    ranks = connected("emulated", 2)
    ranks.start("pass", last=True)
    assert [(rank.exit_status(), rank.stderr()) for rank in ranks] == [(0, "")] * 2
