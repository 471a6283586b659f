"""The project's verbs declarations against the system's header: Apple's on a Mac."""

import re
import sys

import pytest
from support import c_programs
from support.verbs_header import require_system_header

HEADER = (c_programs.ROOT / "csrc/verbs/abi.h").read_text()
# The system's go on beyond what the project declares.
OPEN_ENDED = {"ibv_device", "ibv_context", "ibv_cq", "ibv_qp"}
# These gain fields from release to release, and are given room to.
GROWING = {"ibv_device_attr", "ibv_port_attr"}
LINUX_ONLY = {"ibv_gid_entry", "IBV_GID_TYPE_ROCE_V2"} if sys.platform == "darwin" else set()
ROOM_TO_GROW_BYTES = 64


def fields(body):
    for declaration in body.split(";")[:-1]:
        name = re.search(r"\(\*(\w+)\)|(\w+)(?:\[\d+\])?$", declaration)
        if not name[name.lastindex].startswith("unused_"):
            yield name[name.lastindex]


def claims(header):
    """A C expression for each constant, size and offset of `header`, true if the system agrees."""
    code = re.sub(r"//.*", "", header)
    for constant in re.findall(r"JACCL_(IBV_\w+) =", code):
        if constant not in LINUX_ONLY:
            yield f"(int)JACCL_{constant} == (int){constant}"
    for kind, name, body in re.findall(r"(struct|union) jaccl_(\w+) \{(.*?)\};", code, re.DOTALL):
        if name in LINUX_ONLY:
            continue
        ours, theirs = f"{kind} jaccl_{name}", f"{kind} {name}"
        yield f"_Alignof({ours}) == _Alignof({theirs})"
        if name in GROWING:
            yield f"sizeof({theirs}) - sizeof({ours}) <= {ROOM_TO_GROW_BYTES}"
        else:
            yield f"sizeof({ours}) {'<=' if name in OPEN_ENDED else '=='} sizeof({theirs})"
        for field in fields(body):
            yield f"offsetof({ours}, {field}) == offsetof({theirs}, {field})"
            yield f"sizeof((({ours} *)0)->{field}) == sizeof((({theirs} *)0)->{field})"


def compile_beside_the_system(header, folder):
    require_system_header()
    checks = [f'_Static_assert({claim}, "{claim}");' for claim in claims(header)]
    source = folder / "abi.c"
    source.write_text(
        "\n".join(["#include <infiniband/verbs.h>", header, *checks, "int main(void) {}\n"])
    )
    c_programs.build(folder, flags=[str(source)])
    return checks


def test_every_size_offset_and_constant_is_the_systems(tmp_path):
    checks = "\n".join(compile_beside_the_system(HEADER, tmp_path))
    for expected in ["IBV_QP_DEST_QPN", "ibv_context_ops, post_recv", "ibv_gid, raw", "ibv_wc)"]:
        assert expected in checks


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("WR_SEND = 2", "WR_SEND = 0", "IBV_WR_SEND"),
        ("unused_before_post[13]", "unused_before_post[12]", "post_send"),
        ("unused_operands[11]", "unused_operands[10]", r"sizeof\(struct ibv_send_wr\)"),
    ],
)
def test_a_wrong_declaration_is_caught(tmp_path, right, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        compile_beside_the_system(HEADER.replace(right, wrong), tmp_path)
