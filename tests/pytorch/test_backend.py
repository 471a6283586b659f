"""The torch.distributed backend, on four ranks under the real torchrun."""

from pathlib import Path

import pytest
from support import launching, needs

needs.module("torch")

pytestmark = pytest.mark.thorough

HERE = Path(__file__).parent
SIZE = 4


def test_every_check_passes_on_every_rank(tmp_path):
    command = [*launching.torchrun(SIZE), HERE / "rank.py", tmp_path]
    launching.launch(command)
    written = "".join(path.read_text() for path in (HERE / "checks").glob("*.py"))
    for rank in range(SIZE):
        passed = (tmp_path / str(rank)).read_text().split()
        assert len({name.split("/")[1] for name in passed}) == written.count("\ndef check_")
        for setting in ("shm", "macos27"):
            assert {f"{setting}/check_ddp", f"{setting}/check_fsdp2"} <= set(passed)
