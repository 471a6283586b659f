import json
import os
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaccl import Config, ConfigError, parse_devices

ROWS = [[None, ["en7", "en3"]], [["en2", "en9"], []]]
MATRIX = (((), ("en7", "en3")), (("en2", "en9"), ()))
TEXT = json.dumps(ROWS, indent=1)
HOSTS = [{"ssh": "a", "ips": ["192.0.2.7"], "rdma": ROWS[0]}, {"ssh": "b", "rdma": ROWS[1]}]

READABLE = {
    "text": TEXT,
    "bytes": TEXT.encode(),
    "mark in text": "\ufeff" + TEXT,
    "mark in bytes": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "spaces round a name": TEXT.replace('"en7"', '" en7\u00a0"'),
    "list of hosts": json.dumps(HOSTS),
    "object of hosts": json.dumps({"backend": "jaccl", "envs": ["A=" + "[" * 50], "hosts": HOSTS}),
}

REFUSED = [
    ('[[null, "a"],\r\n ["b", null],\r\n]', "line 2, column 13: a trailing comma"),
    ('{"hosts": [], }', "line 1, column 13: a trailing comma"),
    ("[\n  // first\n[null]]", "line 2, column 3: a comment"),
    ("[[null]] # one", "column 10: a comment"),
    ("[[null, \u201ca\u201d]]", "column 9: curly quotes"),
    ('[[null, "a\u201d], ["b", null]]', "column 11: curly quotes"),
    ("[[null, 'a']]", "column 9: single quotes"),
    ("[[None]]", "column 3: Python's None"),
    ("[(null)]", "column 2: a parenthesis"),
    ("[\u00a0[null]]", "column 2: a non-breaking"),
    ("```json\n[[null]]\n```", "column 1: a Markdown code fence"),
    ("[[null]\n", "ends too early"),
    ("[[null] [null]]", "column 9: not valid JSON"),
    ("{\\rtf1\\ansi [[null]]}", "rich text"),
    (b"[\n[\x93a\x94]]", "line 2, column 2: byte 0x93 is not UTF-8"),
    (" \n", "empty"),
    ("[]", "0 ranks"),
    ("null", "list of rows"),
    ('["a"]', "row 0 must be a list"),
    ('[[null, "a"], ["b"]]', "row 1 has length 1, but the number of rows is 2"),
    ('[["a"]]', r"cell \[0\]\[0\] names 'a', but the diagonal"),
    ('[[null, "a"], [null, null]]', "between ranks 0 and 1 is listed at one end only"),
    ('[[null, "a"], [["b", "c"], null]]', "one end only"),
    ('[[null, "a", " a"], [], []]', r"lists 'a' twice, in cells \[0\]\[1\] and \[0\]\[2\]"),
    ('[[null, ["a", "a"]], []]', "lists 'a' twice"),
    ("[[null, 0], []]", r"cell \[0\]\[1\] holds 0"),
    ("[[null, [null]], []]", "a cell is null, a device's name or a list"),
    ('[[null, ""], []]', "write null, without quotes"),
    ('[[null, "None"], []]', "write null, without quotes"),
    ('[[null, "a\\u0000b"], []]', "control or invisible"),
    ('[[null, "\\ud800"], []]', "control or invisible"),
    (f'[[null, "{"a" * 64}"], []]', "at most 63 bytes"),
    (f"[[{'9' * 5000}]]", r"cell \[0\]\[0\]"),
    ('{"ranks": 2}', 'no list of "hosts"'),
    ('[{"rdma": [null, "a"]}, {"ssh": "b"}]', 'host 1 has no "rdma"'),
    ('[{"rdma": [null], "rdma": [null]}]', "'rdma' appears twice"),
    ('[{"rdma": [null], "ips": "192.0.2.7"}]', '"ips" of host 0 must be a list'),
    ('{"backend": "jaccl_ring", "hosts": []}', "not 'jaccl_ring'"),
    (json.dumps([[None] * 65] * 65), "65 ranks"),
    ("[" * 100_000, "column 17: brackets are nested too deeply"),
    ("[[null]]" + " " * (1 << 20), "larger than 1 MiB"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cluster.json"


@pytest.mark.parametrize("content", READABLE.values(), ids=READABLE)
def test_every_spelling_gives_the_same_unsorted_matrix(content):
    assert parse_devices(content) == MATRIX


@pytest.mark.parametrize(("content", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_a_wrong_file_is_named_with_the_place_and_the_cause(path, content, words):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError, match=words) as caught:
        Config.from_file(path, 0)
    assert str(caught.value).startswith(f"{path}: ")


def test_a_hostfile_gives_the_ring_and_the_coordinator_unless_overridden(path):
    path.write_text(json.dumps({"backend": "jaccl-ring", "hosts": HOSTS}))
    assert Config.from_file(path, 1) == Config(1, ROWS, ring=True, coordinator="192.0.2.7:32323")
    assert Config.from_file(path, 1, ring=False, coordinator=None) == Config(1, ROWS)


@pytest.mark.parametrize(("ips", "coordinator"), [([], None), ([" ::1 "], "[::1]:32323")])
def test_the_coordinator_is_the_first_address_of_rank_0(path, ips, coordinator):
    path.write_text(json.dumps([{"ips": ips, "rdma": [None]}]))
    assert Config.from_file(path, 0).coordinator == coordinator


def test_a_path_that_is_no_file_is_refused_without_waiting(path):
    with pytest.raises(ConfigError, match="No such file"):
        Config.from_file(path, 0)
    with pytest.raises(ConfigError, match="Is a directory"):
        Config.from_file(path.parent, 0)
    with pytest.raises(ConfigError, match="larger than 1 MiB"):
        Config.from_file("/dev/zero", 0)
    os.mkfifo(path)
    with pytest.raises(ConfigError, match="empty"):
        Config.from_file(path, 0)


def test_parse_devices_points_a_path_to_from_file(path):
    with pytest.raises(TypeError, match="from_file"):
        parse_devices(path)


def test_no_cut_of_a_file_is_taken_for_a_file():
    content = READABLE["object of hosts"].encode("utf-16")
    for length in range(len(content)):
        with pytest.raises(ConfigError):
            parse_devices(content[:length])


@given(st.integers(0, len(TEXT)), st.binary(max_size=3))
def test_damage_gives_a_config_error_or_a_square_matrix(position, damage):
    content = TEXT.encode()
    with suppress(ConfigError):
        matrix = parse_devices(content[:position] + damage + content[position + 1 :])
        assert [len(row) for row in matrix] == [2, 2]
