"""Data-parallel training in PyTorch. Only the import and the backend's name are jaccl's.

JACCL_TRANSPORT=emulated torchrun --nproc-per-node 4 examples/train_torch.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import jaccl.torch  # noqa: F401 (registers the backend)

SAMPLES, FEATURES, STEPS = 1200, 16, 120


def train(rank: int, size: int) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, FEATURES)
    targets = torch.tanh(inputs @ torch.randn(FEATURES, 1) / 4)
    inputs, targets = inputs[rank::size], targets[rank::size]

    layers = nn.Sequential(nn.Linear(FEATURES, 32), nn.Tanh(), nn.Linear(32, 1))
    model = DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS + 1):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()  # averages the gradients while it computes them
        optimizer.step()
        if step % 30 == 0:
            dist.all_reduce(loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step:3}  loss {loss.item():.5f}")


if __name__ == "__main__":
    dist.init_process_group("jaccl")
    train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
