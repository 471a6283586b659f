"""The simulator can fail: it finds bugs that are put in on purpose, and a seed replays each."""

import re

import pytest
from support.c_programs import ROOT

pytestmark = pytest.mark.thorough

# Each has a file, some of its text, what takes the place of that, and what the simulator must say.
BUGS = {
    "missing lock": (
        "engine/core/call.c",
        "jaccl_wire_lock(wire);\n        queue_part(wire, call);\n"
        "        jaccl_call_unlock_wire(call, wire);",
        "queue_part(wire, call);",
        r"jaccl_wire_is_locked\(wire\) is false",
    ),
    "lost wake-up": (
        "engine/progress/threads.c",
        "jaccl_wire_hand_over(wire);\n    }\n    return status;",
        "jaccl_wire_unlock(wire);\n    }\n    return status;",
        "all ranks stood still",
    ),
    "lost message goes unnoticed": (
        "links/rdma/receiving.c",
        "(seal ^ rdma->peer_nonce) - rdma->frames_accepted",
        "0",
        "wrong result|wrong error",
    ),
    "send without a credit": (
        "links/rdma/sending.c",
        "pair->credits >= messages",
        "true",
        "messages_credited|with no receive posted",
    ),
    "short write resumed at the wrong place": (
        "links/tcp/tcp.c",
        "payload + taken,",
        "payload,",
        "wrong result",
    ),
    "leak on an error": (
        "api/request.c",
        "jaccl_free(inside->uneven);\n        return false;",
        "return false;",
        r"leaked [1-9]\d* allocations",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found_and_replayed(make, simulate, tmp_path, bug):
    name, right, wrong, symptom = BUGS[bug]
    text = (ROOT / "csrc" / name).read_text()
    assert text.count(right) == 1, f"{name} has changed, so plant the bug anew"
    (tmp_path / "planted.c").write_text(text.replace(right, wrong))
    program = tmp_path / "planted"
    built = make(program, f"INSTEAD_OF=csrc/{name}")
    assert built.returncode == 0, built.stderr

    found = simulate("0:1000", "--workers=1", "--first-failure", program=program)
    assert re.search(symptom, found), found
    report, seeds = re.search(
        r"(?s)(Seed \d+ failed.*Replay: make simulate SEEDS=(\S+))", found
    ).groups()
    assert report in simulate(seeds, program=program)
