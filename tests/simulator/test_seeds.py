import re

import pytest

pytestmark = pytest.mark.thorough


def digest(output):
    return int(
        re.fullmatch(r"\d+ seeds, \d+ failed, digest (\w{16})", output.splitlines()[-1])[1], 16
    )


def test_thousands_of_seeds_pass_and_meet_every_error(make):
    done = make("simulate", "SEEDS=0:3000")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("3000 seeds, 0 failed, digest ")
    for error in ("PeerTimeout", "PeerLost", "Mismatch", "Link", "Aborted"):
        assert f" {error}Error" in done.stdout


def test_a_relay_that_freezes_after_its_report_is_blamed_for_the_reports_behind_it(simulate):
    """The judge accepts only errors that name a rank at fault. This seed has such a relay."""
    assert "1 seeds, 0 failed" in simulate("81692:81693")


def test_the_digest_depends_on_the_seeds_and_not_on_who_ran_them(simulate):
    whole = digest(simulate("0:200", "--workers=1"))
    assert digest(simulate("0:200", "--workers=5")) == whole
    halves = [digest(simulate(seeds)) for seeds in ("0:100", "100:200")]
    assert sum(halves) % 2**64 == whole
    assert halves[0] != halves[1]


def test_printing_the_events_does_not_change_them(make, simulate):
    events = make("simulate", "SEEDS=7:8", "EVENTS=1").stdout
    assert re.search(r"us  rank 1 thread \d+ +starts step \d", events)
    assert digest(events) == digest(simulate("7:8"))


@pytest.mark.parametrize("seeds", ["5", "5:5", "-1:3", "a:b"])
def test_seeds_that_are_no_range_are_refused(make, seeds):
    done = make("simulate", f"SEEDS={seeds}")
    assert done.returncode != 0
    assert "Give the seeds as FIRST:END" in done.stderr
