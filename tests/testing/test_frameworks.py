"""MLX and torch.distributed inside a run. Each test is a process of its own, as a user's is."""

import sys

import pytest
from support import launching, needs

pytestmark = pytest.mark.thorough

MLX_TESTS = """
import os, threading
import mlx.core as mx, pytest
import jaccl
from jaccl import testing

def total(world):
    return mx.distributed.all_sum(mx.ones(4).sum()).item()

def test_a_function_after_a_reference():
    assert testing.run(total, processes=True) == [(mx.ones(4).sum() * 2).item()] * 2

def test_a_closure_on_the_runs_fabric():
    import math
    weights = mx.arange(3) + 1

    def power(n, *, base=2):
        return 1 if n == 0 else base * power(n - 1)

    def step(world):
        product = mx.distributed.all_sum(weights * power(3)).tolist()
        assert math.prod(product) == 16 * 32 * 48
        return product, jaccl.devices()[0].name

    results = testing.run(step, devices=[[None, "a"], ["b", None]], processes=True)
    assert results == [([16, 32, 48], "a"), ([16, 32, 48], "b")]

def test_what_cannot_be_pickled_is_explained():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="MLX is loaded.*lock"):
        testing.run(lambda world: lock.locked(), processes=True)
"""


def test_mlx_ranks_run_after_the_test_has_used_mlx(tmp_path):
    needs.module("mlx.core")
    (tmp_path / "conftest.py").write_text("import jaccl.mlx")
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite" / "test_model.py").write_text(MLX_TESTS)
    options = ["--import-mode=importlib", f"--rootdir={tmp_path}", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path]
    assert "3 passed" in launching.launch(command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_a_script_needs_a_main_guard_only_once_mlx_is_loaded(tmp_path):
    needs.module("mlx.core")
    run = "print(testing.run(lambda world: world.rank(), 1, processes=True), flush=True)"
    (tmp_path / "script.py").write_text(f"from jaccl import testing\n{run}\nimport mlx.core\n{run}")
    output = launching.launch([sys.executable, tmp_path / "script.py"], succeeds=False)
    assert output.startswith("[0]")
    assert "__main__" in output.splitlines()[-1]


HANGING_SCRIPT = """
import time
import mlx.core
from jaccl import testing

if __name__ != "__main__":
    time.sleep(600)
testing._processes._LOADING_SECONDS = 0.5
testing.run(print, 1, processes=True)
"""


def test_a_spawned_rank_whose_imports_hang_is_given_up_on(tmp_path):
    needs.module("mlx.core")
    (tmp_path / "script.py").write_text(HANGING_SCRIPT)
    output = launching.launch([sys.executable, tmp_path / "script.py"], succeeds=False)
    assert "PeerTimeoutError: rank 0 did not import the file with fn in 0.5 s" in output


TORCH_SCRIPT = """
import pytest, torch, torch.distributed as dist
import jaccl, jaccl.torch
from jaccl import testing

def total(world):
    dist.init_process_group("jaccl")
    x = (torch.ones(1 << 20) * 2).mean()
    dist.all_reduce(x, group=dist.new_group())
    return x.item(), dist.group.WORLD.group.topology.kind

def with_store(size):
    return lambda world: dist.init_process_group("jaccl", None, None, size, 0, dist.HashStore())

torch.set_num_threads(2)
expected = (torch.ones(1 << 20) * 6).mean().item()
assert testing.run(total, 3, topology="line", processes=True) == [(expected, "tree")] * 3
with pytest.raises(jaccl.LinkError):
    testing.run(total, processes=True, faults=[testing.Unplug(0, 1, after=0)])
with pytest.raises(jaccl.ConfigError, match="rank 0 of 1, but in jaccl.testing.run"):
    testing.run(with_store(1), processes=True)
with pytest.raises(jaccl.ConfigError, match="pass processes=True"):
    testing.run(with_store(1), 1)
"""


def test_torch_distributed_is_on_the_runs_fabric():
    needs.module("torch")
    launching.launch([sys.executable, "-c", TORCH_SCRIPT])
