import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import jaccl


def await_failure(rank, error, message):
    """Waits for a message that never comes, until the group's failure arrives."""
    with pytest.raises(error, match=message):
        dist.recv(torch.ones(1), rank ^ 1)


def check_a_groups_timeout_names_the_late_rank(rank, size):
    pair = dist.new_group([0, 2], timedelta(seconds=30))
    if rank == 0:
        assert pair.group.timeout == 30
        pair.set_timeout(timedelta(seconds=0.5))
        with pytest.raises(jaccl.PeerTimeoutError) as caught:
            dist.all_reduce(torch.ones(1), group=pair)
        assert 2 in caught.value.ranks
    else:
        with pytest.raises(jaccl.PeerTimeoutError):
            dist.barrier()


def check_a_mismatch_reaches_wait_and_the_future(rank, size):
    work = dist.all_reduce(torch.ones(3 if rank == 2 else 2), async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    with pytest.raises(jaccl.MismatchError):
        work.wait()
    assert not work.is_success()


def check_tags_out_of_order_are_an_error(rank, size):
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=5)
    if rank == 1:
        with pytest.raises(jaccl.MismatchError, match=r"tag 6.* has tag 5"):
            dist.recv(torch.ones(1), 0, tag=6)
    await_failure(rank, jaccl.AbortedError, "has tag 5")


def check_a_dead_rank_is_named_in_ddps_backward_pass(rank, size):
    """Last, since a rank ends. It does so with status 0, or torchrun would end the others."""
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 3:
        for peer in range(3):
            dist.recv(torch.ones(1), peer)
        os._exit(0)
    dist.isend(torch.ones(1), 3)
    with pytest.raises(RuntimeError, match=r"PeerLostError: .*rank 3"):
        loss.backward()
